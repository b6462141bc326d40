"""The settings of a `config.json` that our converter knows. It takes no model with another."""

import re
from typing import Any

_CONVERTED = {
    *("architectures", "model_type", "vocab_size", "hidden_size", "intermediate_size", "head_dim"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "type_vocab_size"),
    *("max_position_embeddings", "rms_norm_eps", "layer_norm_eps", "tie_word_embeddings"),
    *("rope_parameters", "rope_scaling", "rope_theta", "attention_bias", "mlp_bias"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    *("id2label", "label2id", "num_labels", "problem_type"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
    # `check_graph` holds these to the values that libllama assumes.
    *("hidden_act", "partial_rotary_factor", "position_embedding_type", "is_decoder"),
}
# These concern training, sampling or other programs, and change no logit.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*(dropout(_prob)?|_token_ids?|_version|dtype)|unsloth_.*|output_.*|pooler_.*"
    r"|initializer_range|use_cache|gradient_checkpointing|pretraining_tp|attn_implementation"
    r"|return_dict|tokenizer_class|finetuning_task|directionality|is_llama_config"
    r"|do_sample|temperature|top_[kp]|max_length|transformers\.js_config"
    # Older releases of transformers could save all of these with any model.
    r"|(min|max_sequence|model_max)_length|num_(beams|beam_groups|return_sequences)|typical_p"
    r"|(diversity|length|repetition)_penalty|(encoder_)?no_repeat_ngram_size|early_stopping"
    r"|return_dict_in_generate|remove_invalid_values|task_specific_params|torchscript"
    r"|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward|tie_encoder_decoder"
)
# Known at this value only.
_USUAL: dict[str, Any] = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "pruned_heads": {},
}


def unknown_setting(config: dict[str, Any]) -> str | None:
    for key, value in config.items():
        is_known = key in _CONVERTED or _WITHOUT_EFFECT.fullmatch(key) or value == _USUAL.get(key)
        if not (is_known or value is None):
            return key
    return None
