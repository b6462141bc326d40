"""Loading, planning, adapting and refusing models that have more than dense attention."""

import json
from functools import partial

import pytest
import torch
import transformers

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hub import locate
from backends.artifacts.sources import Source
from backends.base import Adapter
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.planning.layer_kinds import layer_kinds
from backends.planning.memory import Memory
from backends.planning.offer import check_download
from backends.pytorch import fitting, loader
from backends.pytorch.footprint import Footprint
from backends.spec import ModelSpec
from tests.support import lora, tiny
from tests.support.hub import REPO, hub_in_process
from tests.support.pictures import SEEING_MODEL
from tests.support.torch_models import (
    RECURRENT,
    WRAPPED,
    logprob_error,
    model_of,
    runtime_of,
    worst_error,
)

pytestmark = pytest.mark.heavy


def save(folder, name, **settings):
    model = model_of(name, **settings)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder, "qwen2")
    return model


def spec_of(source, **settings):
    return ModelSpec(source=str(source), device="cpu", threads=1, **settings)


def cache_bytes(runtime):
    cache = runtime.cache
    pools = sum(pool.size_bytes for _, pool, _ in cache.layers)
    return pools + (cache.states.rows.nbytes if cache.states else 0)


@pytest.mark.parametrize("name", [*RECURRENT, "gpt_oss", *WRAPPED])
def test_a_checkpoint_loads_with_the_cache_that_was_planned(name, tmp_path):
    model = save(tmp_path, name)
    spec = spec_of(tmp_path, context=512, cache_tokens=8192, batch_tokens=64, max_running=8)
    engine, checkpoint = loader.load(spec, tmp_path), Checkpoint(tmp_path)
    reference = partial(tiny.reference_logits, model)
    assert worst_error(engine.runtime, reference, 30, logprob_error) < 1e-3
    assert engine.scheduler.cache.checkpoints.budget or not engine.runtime.needs_checkpoints
    shape = fitting.shape_of(checkpoint, spec, 4, on_cuda=False, generates=True)
    config = checkpoint.config.get("text_config", checkpoint.config)
    planned = Footprint(shape, config, spec, 4, False)(None).cache_size(8192)
    assert planned == pytest.approx(cache_bytes(engine.runtime), rel=0.01)


def test_a_real_wrapped_model_matches_transformers(home):
    folder = locate(Source(SEEING_MODEL), home)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    runtime = loader.load(spec_of(folder, dtype="float32", context=256), home).runtime
    assert worst_error(runtime, partial(tiny.reference_logits, model), 24, logprob_error) < 1e-3


def test_windowed_layers_get_a_small_pool_only_beside_a_large_one(tmp_path):
    save(tmp_path, "gpt_oss")
    large, small = (
        loader.load(spec_of(tmp_path, context=512, cache_tokens=size, max_running=8), tmp_path)
        for size in (65536, 512)
    )
    assert [group.capacity for group in large.runtime.cache.groups] == [65536, 1888]
    assert not small.runtime.needs_checkpoints
    assert large.runtime.cache_format != small.runtime.cache_format


def test_large_states_cost_places_and_the_plan_says_so(tmp_path):
    save(tmp_path, "qwen3_5_text", linear_key_head_dim=1024, linear_value_head_dim=1024)
    engine = loader.load(spec_of(tmp_path, host_memory="2GB"), tmp_path)
    assert engine.runtime.max_running == engine.info.max_running < 64
    assert any("Replies at once" in line for line in engine.info.plan.reasons)
    assert cache_bytes(engine.runtime) < 1e9


@pytest.mark.parametrize(
    ("model_type", "given"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M-*EM", "num_hidden_layers": 5}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2}),
        ("lfm2", {"full_attn_idxs": [1, 3], "num_hidden_layers": 5}),
        ("qwen3_next", {"full_attention_interval": 3, "num_hidden_layers": 7}),
        ("gemma2", {"num_hidden_layers": 3}),
        ("gemma3_text", {"num_hidden_layers": 13}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "num_hidden_layers": 2}),
    ],
)
def test_the_planner_reads_older_configs_as_transformers_does(model_type, given):
    types = transformers.AutoConfig.for_model(model_type, **given).layer_types
    assert layer_kinds(given | {"model_type": model_type}) == layer_kinds({"layer_types": types})


@pytest.mark.parametrize("name", ["qwen3_next", "lfm2", "nemotron_h"])
def test_an_adapter_on_recurrent_layers_matches_peft(name, tmp_path):
    model, tokens = model_of(name), list(range(10, 30))
    targets = r".*\.(in_proj\w*|q_proj)"
    adapted = lora.train(model, tmp_path / "a", tokens, steps=2, target_modules=targets)
    expected = [tiny.reference_logits(each, tokens) for each in (adapted, model)]
    assert logprob_error(*expected) > 0.1
    runtime = runtime_of(model)
    runtime.load_adapter(Adapter("a", folder=str(tmp_path), path="a"))
    logits = runtime.forward([Chunk(0, 0, tokens, 20, "a"), Chunk(1, 0, tokens, 20)]).numpy()
    assert max(map(logprob_error, (logits[:20], logits[20:]), expected)) < 1e-3


def test_an_adapter_on_experts_is_refused_by_name(tmp_path):
    model = model_of("qwen3_moe")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    lora.train(model, tmp_path / "a", [5, 6], steps=0, **targets)
    with pytest.raises(LoadError, match=r"target_parameters|experts"):
        runtime_of(model).load_adapter(Adapter("a", folder=str(tmp_path), path="a"))


def publish(folder, config, size=10):
    """A repository whose weights are not a model's."""
    config.save_pretrained(repo := folder / "repo")
    (repo / "model.safetensors").write_bytes(bytes(size))
    return hub_in_process(repo, folder / "cache")


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("jamba", {}, "JambaMambaMixer layers"),
        ("mamba", {}, "MambaMixer layers"),
        ("minimax", {}, "linear attention of minimax"),
        ("deepseek_v3", {}, "latent attention"),
        ("llama4", {}, "chunked_attention layers"),
        ("bloom", {}, "bloom has no attention layer"),
        ("rwkv", {}, "rwkv has no attention layer"),
        ("lfm2", {"tensor_parallel": 2}, "cannot divide lfm2's recurrent layers"),
        ("llama", {"host_memory": "1MB"}, "not downloaded: its 2 MB of weights"),
    ],
)
def test_a_refusal_names_its_cause_before_the_download(model_type, settings, cause, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, dtype=torch.bfloat16)
    if model_type == "lfm2":
        config.layer_types[0] = "conv"
    with publish(tmp_path, config, 2 * 10**6) as asked, pytest.raises(LoadError, match=cause):
        loader.load(spec_of(REPO, **settings), tmp_path)
    assert any("config.json" in path for path in asked)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize("model_type", ["qwen3_5", "gpt_oss", "mistral3", "mamba2"])
def test_what_is_served_passes_that_check_at_full_size(model_type, tmp_path):
    with publish(tmp_path, transformers.AutoConfig.for_model(model_type)):
        folder = loader.fetch(spec_of(REPO), tmp_path)
    assert json.loads((folder / "config.json").read_text())["model_type"] == model_type
    assert (folder / "model.safetensors").exists()


def test_main_memory_does_not_count_for_a_model_that_must_fit_on_its_gpu(tmp_path):
    config, memory = transformers.LlamaConfig(dtype=torch.bfloat16), Memory(10**9, (10**6,))
    with publish(tmp_path, config, 2 * 10**6):
        check_download(spec_of(REPO), tmp_path, memory)
        with pytest.raises(LoadError, match="do not fit in the 1 MB of GPU memory"):
            check_download(spec_of(REPO), tmp_path, memory, is_divisible=False)
