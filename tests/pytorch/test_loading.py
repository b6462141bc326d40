import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from backends import auto
from backends.artifacts.hub import locate
from backends.artifacts.sources import Source
from backends.base import Embed
from backends.engine.runtime import Chunk, OutOfMemoryError
from backends.errors import LoadError
from backends.pytorch import loader, preparation, sizing
from backends.pytorch.devices import choose_dtype
from backends.pytorch.packed_encoder import PackedEncoder
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.driving import greedy, run
from tests.support.server import CHAT_MODEL, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.torch_models import ARCHITECTURES, runtime_of, worst_error
from tests.support.wire import chat, complete

GPT2 = "openai-community/gpt2"


def load(folder, **settings):
    return loader.load(ModelSpec(source=str(folder), **settings), folder)


@pytest.mark.parametrize("name", [CHAT_MODEL, GPT2])
@pytest.mark.heavy
def test_real_models_match_eager_attention(name, home):
    folder = locate(Source(name), home)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    runtime = load(folder, dtype="float32", context=256, threads=1).runtime
    assert worst_error(runtime, partial(tiny.reference_logits, reference), 180) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("mamba", {}, "MambaMixer layers"),
        ("bloom", {}, "bloom has no attention layer"),
        ("gemma3_text", {"head_dim": 16, "use_bidirectional_attention": True}, "both ways"),
    ],
)
def test_what_cannot_be_served_is_refused_at_load(model_type, config, cause):
    with pytest.raises(LoadError, match=cause):
        runtime_of(tiny.random_model(model_type, **config))


def test_a_layer_that_mixes_tokens_is_caught_even_if_the_config_hides_it():
    model = tiny.random_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, outputs: outputs.cumsum(1))
    with pytest.raises(LoadError, match="logits change"):
        preparation.prepare(model, 256)


def test_a_long_request_does_not_change_the_rope_of_its_neighbour(tmp_path):
    tiny.save_model(tmp_path, "phi3", **ARCHITECTURES["phi3"])
    assert load(tmp_path).info.context == 300
    runtime = load(tmp_path, context=512).runtime
    alone = runtime.forward([Chunk(0, 0, [5, 6, 7], 1)])
    beside = runtime.forward([Chunk(1, 0, [5, 6, 7], 1), Chunk(2, 0, [9] * 400, 0)])
    assert torch.allclose(alone, beside, atol=1e-4)


def test_a_fork_takes_no_cells():
    runtime = runtime_of(tiny.random_model("llama"))
    runtime.forward([Chunk(0, 0, [5] * 40, 0)])
    runtime.fork(0, 1, 30)
    assert runtime.cells.free == 256 - 40
    runtime.truncate(0, 0)
    assert runtime.cells.free == 256 - 30


def test_running_out_of_memory_changes_nothing():
    model = tiny.random_model("llama")
    runtime = runtime_of(model)
    expected = runtime.forward([Chunk(0, 0, [5, 6, 7], 1)])
    runtime.truncate(0, 2)
    hook = model.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutOfMemoryError):
        runtime.forward([Chunk(0, 2, [9], 1), Chunk(1, 0, [9] * 9, 1)])
    hook.remove()
    assert runtime.cells.free == 256 - 2
    assert torch.allclose(runtime.forward([Chunk(0, 2, [7], 1)]), expected, atol=1e-4)


def test_the_pool_is_sized_from_free_memory(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, "llama")
    token_bytes = 2 * 2 * 32 * 4
    monkeypatch.setattr(sizing, "available_memory", lambda: 600 * token_bytes)
    engine = load(tmp_path, device="cpu")
    assert (engine.runtime.cells.free, engine.info.context) == (300, 300)
    assert load(tmp_path, device="cpu", memory_fraction=0.9).runtime.cells.free == 540
    with pytest.raises(LoadError, match="lower that"):
        load(tmp_path, device="cpu", context=400)
    with pytest.raises(LoadError, match="are free"):
        load(tmp_path, device="cpu", cache_tokens=601)


def test_device_and_dtype_can_be_set(tmp_path):
    tiny.save_model(tmp_path, "gemma2", head_dim=16)
    engine = load(tmp_path, device="CPU", dtype="bfloat16")
    assert (engine.info.device, engine.info.quantization) == ("cpu", "BF16")
    assert run(engine, greedy([5, 6]))[0].usage.completion_tokens == 8
    with pytest.raises(LoadError, match=r"sees only .*cpu"):
        load(tmp_path, device="cuda:99")


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_bfloat16_only_with_instructions_for_it(native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert choose_dtype("auto", torch.device("cpu"), torch.bfloat16) == expected


def test_pickles_load_only_when_allowed(tmp_path):
    tiny.save_model(tmp_path, "llama")
    weights = {k: v for path in tmp_path.glob("*.safetensors") for k, v in load_file(path).items()}
    for path in tmp_path.glob("model*"):
        path.unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="allow_pickle"):
        load(tmp_path)
    assert load(tmp_path, allow_pickle=True).info.backend == "torch"


@pytest.mark.heavy
def test_remote_code_runs_only_when_trusted(tmp_path):
    folder, witness = tmp_path / "model", tmp_path / "ran"
    tiny.save_model(folder, "llama")
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(LoadError, match="trust_remote_code"):
        load(folder)
    assert not witness.exists()
    settings = '[models.chat]\nsource = "model"\ntrust_remote_code = true'
    with serving(tmp_path, settings, HF_MODULES_CACHE=str(tmp_path / "modules")) as server:
        assert chat(server, max_tokens=1).usage.completion_tokens == 1
    assert witness.exists()


def test_missing_and_damaged_weights_are_refused(tmp_path):
    tiny.save_model(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(LoadError, match=r"lack model\.layers\.2"):
        load(tmp_path)
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(LoadError, match="truncated"):
        load(tmp_path)


def test_gguf_is_not_for_torch(tmp_path):
    with pytest.raises(LoadError, match="llama backend"):
        load(write_gguf(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("model_type", "settings", "cuda", "expected"),
    [
        ("llama", {}, False, "llama"),
        ("llama", {}, True, "torch"),
        ("llama", {"quantize": "q4_0"}, True, "llama"),
        ("llama", {"dtype": "float32"}, False, "torch"),
        ("gemma2", {}, False, "llama"),
        ("gemma2", {"peft_adapters": True}, False, "torch"),
        ("llama", {"peft_adapters": True}, False, "llama"),
        ("helium", {}, False, "torch"),
        ("lfm2", {}, True, "torch"),
        ("mamba", {}, True, "llama"),
    ],
)
def test_auto_chooses(tmp_path, monkeypatch, model_type, settings, cuda, expected):
    layers = {"layer_types": ["conv", "full_attention"]} if model_type == "lfm2" else {}
    tiny.save_model(tmp_path, model_type, head_dim=16, **layers)
    monkeypatch.setattr(auto, "_torch_has_cuda", lambda: cuda)
    spec = ModelSpec(source=str(tmp_path), **settings)
    assert auto.choose(spec, tmp_path, tmp_path)[0] == expected


@pytest.mark.heavy
def test_a_peft_adapter_in_the_folder_keeps_gpt2_on_torch(tmp_path):
    (adapter := tmp_path / "adapters" / "team" / "poet").mkdir(parents=True)
    (adapter / "adapter_config.json").write_text("{}")
    with serving(tmp_path, "", GPT2) as server:
        assert server.client.models.retrieve("gpt2").backend == "torch"


@pytest.mark.heavy
def test_auto_serves_gpt2_on_torch_and_logs_why_it_was_not_converted(tmp_path, home):
    with serving(tmp_path, "", GPT2, home=home, HEARTHGATE_ADAPTER_DIR=str(tmp_path)) as server:
        reply = complete(server, "One, two, three,", model="gpt2", temperature=0, max_tokens=1)
        assert reply.choices[0].text == " four"
        # llama.cpp's converter trips over the attention masks that this checkpoint stores.
        assert "Can not map tensor 'h.0.attn.bias'" in server.log
        assert "torch on cpu" in server.log
        assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"


@pytest.mark.parametrize(("model_type", "pooling"), [("roberta", "mean"), ("bert", "lasttoken")])
@pytest.mark.parametrize("fast_path", [True, False])
def test_packed_and_padded_embedding_both_match(tmp_path, model_type, pooling, fast_path):
    reference = tiny.save_embedder(tmp_path / "model", model_type, pooling, False)
    engine = load(tmp_path / "model", fast_path=fast_path, device="cpu")
    texts = [*tiny.SAMPLES, "b", "two <unk> words"]
    [outcome] = run(engine, Embed([engine.tokenizer.encode(text, True) for text in texts]))
    vectors = np.array([np.frombuffer(each, "<f4") for each in outcome.vectors])
    assert isinstance(engine.runtime, PackedEncoder) == fast_path
    assert vectors == pytest.approx(reference.encode(texts), abs=1e-4)
