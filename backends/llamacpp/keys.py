"""GGUF metadata keys that the converter writes and the loader reads."""

TOKENIZER_KEY = "tokenizer.huggingface.json"
# A `Conventions` object as JSON: what a checkpoint says that GGUF has no key for.
CONVENTIONS_KEY = "hearthgate.conventions"
# The layers that follow the pooling: see backends/artifacts/head.py.
HEAD_KEY = "hearthgate.head"
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
# The values of libllama's `llama_pooling_type`, stored under "<architecture>.pooling_type".
POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3, "rank": 4}
