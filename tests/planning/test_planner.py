import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import pytest

from backends.errors import LoadError
from backends.llamacpp.measuring import shape_of
from backends.llamacpp.model import GGUFModel
from backends.planning.memory import Memory
from backends.planning.planner import plan
from backends.spec import ModelSpec
from tests.support.popular import POPULAR, write_hollow

GB = 10**9
# What each has free, with a desktop running.
MACHINES = {
    "8 GB laptop": Memory(5 * GB),
    "32 GB laptop": Memory(26 * GB),
    "32 GB Mac": Memory(24 * GB, (22 * GB,), is_unified=True),
    "8 GB card": Memory(28 * GB, (8 * GB,)),
    "24 GB card": Memory(60 * GB, (25 * GB,)),
    "two 24 GB cards": Memory(60 * GB, (25 * GB, 24 * GB)),
    "80 GB card": Memory(200 * GB, (84 * GB,)),
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("hollow"), ModelSpec(source="a", checkpoint_memory=0)

    @cache
    def of(name):
        model = GGUFModel(write_hollow(folder / f"{name}.gguf", POPULAR[name]), dry=True)
        return cache(partial(shape_of, model, spec, None))

    return of


@pytest.fixture
def planned(shapes):
    def on(model, machine, **settings):
        return plan(
            shapes(model), MACHINES.get(machine, machine), ModelSpec(source="a", **settings)
        )

    return on


@pytest.mark.parametrize(
    ("model", "billions", "per_token", "per_reply"),
    [
        # Layers x (keys and values) x heads x size x 2 bytes.
        ("Llama-3.1-8B", 8.0, 32 * 2 * 8 * 128 * 2, 0),
        # One layer in six sees everything, and the others see 1,024 tokens.
        ("Gemma-3-27B", 27.0, 10 * 2 * 16 * 128 * 2, 52 * 2 * 16 * 128 * 2 * 1024),
        ("GLM-4.7-Flash", 30.5, 47 * 576 * 2, 0),
        ("Qwen3.5-27B", 26.9, 16 * 2 * 4 * 256 * 2, 48 * (48 * 128 * 128 + 3 * 10_240) * 4),
        ("Falcon-Mamba-7B", 7.3, 0, 64 * 8192 * (16 + 3) * 4),
    ],
)
def test_each_kind_of_cache_is_sized_as_its_design_says(
    shapes, model, billions, per_token, per_reply
):
    shape, larger = shapes(model)(48), shapes(model)(56)
    assert shape.parameters / 1e9 == pytest.approx(billions, abs=0.05)
    growth = (shape.cache_size(120_000) - shape.cache_size(100_000)) / 20_000
    assert growth == pytest.approx(per_token, rel=0.001)
    added = (larger.cache_size(100_000) - shape.cache_size(100_000)) / 8
    assert added == pytest.approx(per_reply, rel=0.001)


@pytest.mark.parametrize(
    ("model", "machine", "least", "most", "on_gpus", "spills_experts"),
    [
        ("Gemma-3-4B", "8 GB laptop", 32_768, 65_536, [], False),
        ("Llama-3.1-8B", "32 GB laptop", 100_000, 131_072, [], False),
        ("gpt-oss-20b", "32 GB laptop", 131_072, 131_072, [], False),
        ("Falcon-Mamba-7B", "32 GB laptop", 2**20, 2**20, [], False),
        ("Llama-3.1-8B", "32 GB Mac", 49_152, 81_920, [33], False),
        ("Qwen3.5-27B", "32 GB Mac", 32_768, 40_960, [65], False),
        ("Llama-3.1-8B", "8 GB card", 32_768, 32_768, [27], False),
        ("gpt-oss-20b", "8 GB card", 32_768, 49_152, [25], True),
        ("Qwen3-Coder-30B-A3B", "8 GB card", 32_768, 40_960, [49], True),
        ("Gemma-3-27B", "24 GB card", 32_768, 65_536, [63], False),
        ("GLM-4.7-Flash", "24 GB card", 100_000, 131_072, [48], False),
        ("gpt-oss-120b", "24 GB card", 32_768, 81_920, [37], True),
        ("Llama-3.3-70B", "24 GB card", 32_768, 32_768, [38], False),
        ("Qwen3.5-27B", "two 24 GB cards", 262_144, 262_144, [34, 31], False),
        ("gpt-oss-120b", "two 24 GB cards", 32_768, 65_536, [25, 12], True),
        ("Llama-3.3-70B", "80 GB card", 131_072, 131_072, [81], False),
        ("gpt-oss-120b", "80 GB card", 131_072, 131_072, [37], False),
    ],
)
def test_popular_models_on_usual_machines(
    planned, model, machine, least, most, on_gpus, spills_experts
):
    chosen = planned(model, machine)
    assert least <= chosen.context <= most
    assert (list(chosen.gpu_layers), chosen.cpu_experts > 0) == (on_gpus, spills_experts)


@pytest.mark.parametrize("model", POPULAR)
def test_every_plan_fits_and_accounts_for_the_whole_model(planned, shapes, model):
    planned(model, "80 GB card")
    for memory in MACHINES.values():
        with suppress(LoadError):
            chosen = planned(model, memory)
            shape = shapes(model)(chosen.max_running)
            assert chosen.context <= min(chosen.cache_tokens, POPULAR[model].context)
            assert chosen.host_bytes < memory.host
            assert all(map(int.__lt__, chosen.gpu_bytes, memory.gpus))
            whole = shape.weights + shape.cache_size(chosen.cache_tokens)
            assert whole < chosen.host_bytes + sum(chosen.gpu_bytes) < whole + 6 * GB
            # No layer leaves the GPU while an expert is still on it.
            if shape.experts and 0 < sum(chosen.gpu_layers) <= len(shape.layers):
                assert chosen.cpu_experts == len(shape.layers)


def test_states_do_not_crowd_out_the_context(planned):
    tight, roomy = (planned("Qwen3.5-27B", each) for each in ("24 GB card", "80 GB card"))
    assert (tight.max_running, roomy.max_running) == (16, 64)
    assert "Replies at once: 16 and not 64" in tight.reasons[2]
    assert planned("Qwen3.5-27B", "24 GB card", max_running=64).gpu_layers < tight.gpu_layers


def test_a_plan_says_what_it_chose_and_why(planned):
    context, layers, memory = planned("Qwen3-Coder-30B-A3B", "8 GB card").reasons
    assert re.search("32,768 tokens, what fits in the 8.0 GB of GPU .* for 262,144", context)
    assert re.search(r"all 49 on the GPU, with the experts of 40 in main memory, since", layers)
    assert re.search(r"7\.\d GB of GPU memory and 14\.\d GB of main memory", memory)


def test_settings_beat_the_planner(planned):
    short = planned("Llama-3.1-8B", "8 GB card", context=8192)
    assert (short.context, short.gpu_layers) == (8192, (33,))
    assert planned("Llama-3.1-8B", "80 GB card", max_context=50_000).context == 50_000
    assert planned("Llama-3.1-8B", "80 GB card", cache_tokens=300_000).cache_tokens == 300_000
    some = planned("gpt-oss-20b", "80 GB card", gpu_layers=20, cpu_experts=9)
    assert (some.gpu_layers, some.cpu_experts) == ((20,), 9)
    assert some.reasons[1].endswith("as its settings say")
    assert planned("gpt-oss-20b", "two 24 GB cards", tensor_split=[4, 1]).gpu_layers == (20, 5)


@pytest.mark.parametrize(
    ("model", "machine", "settings", "advice"),
    [
        ("Llama-3.1-8B", "8 GB laptop", {}, r"needs 5\.\d GB.* such as this model in Q2_K"),
        ("gpt-oss-120b", "8 GB card", {}, "beyond what the GPU takes. A smaller model would fit"),
        ("Llama-3.3-70B", "32 GB Mac", {}, "24.0 GB of main memory that is free.*`host_memory`"),
        ("Llama-3.1-8B", "8 GB card", {"gpu_layers": 99, "context": 32_768}, "no `gpu_layers`"),
        ("GLM-4.7-Flash", "32 GB laptop", {"context": 202_752}, '`kv_cache = "int8"`'),
    ],
)
def test_a_refusal_says_what_would_fit(planned, model, machine, settings, advice):
    with pytest.raises(LoadError, match=f"it does not fit in .*{advice}"):
        planned(model, machine, **settings)


def test_the_context_that_a_refusal_offers_does_fit(planned):
    with pytest.raises(LoadError) as refusal:
        planned("Qwen3-Coder-30B-A3B", "32 GB laptop", context=262_144)
    offered = int(re.search(r"`context = (\d+)`", str(refusal.value))[1])
    assert planned("Qwen3-Coder-30B-A3B", "32 GB laptop", context=offered).context >= 32_768


@pytest.mark.parametrize("machine", ["32 GB laptop", "24 GB card"])
def test_a_model_leaves_room_for_another_of_its_size(planned, shapes, machine):
    memory, weights = MACHINES[machine], shapes("Llama-3.1-8B")(None).weights
    first = planned("Llama-3.1-8B", replace(memory, neighbours=weights))
    assert "beside other models" in first.reasons[0]
    gpus = tuple(map(int.__sub__, memory.gpus, first.gpu_bytes))
    second = planned("Llama-3.1-8B", replace(memory, gpus=gpus, promised=first.host_bytes))
    assert min(first.context, second.context) >= 32_768
    assert first.gpu_layers == second.gpu_layers
    assert first.host_bytes + second.host_bytes < memory.host


def test_a_cache_that_another_model_has_not_filled_yet_shortens_but_does_not_refuse(planned):
    assert planned("Llama-3.1-8B", Memory(26 * GB, promised=25 * GB)).context == 8192


def test_replicas_divide_the_memory(planned):
    assert 2 * planned("Llama-3.1-8B", Memory(26 * GB, copies=2)).host_bytes < 26 * GB
    on_one_card = planned("Llama-3.1-8B", Memory(60 * GB, (16 * GB,), copies=2, gpu_copies=2))
    assert (2 * on_one_card.gpu_bytes[0] < 16 * GB, on_one_card.gpu_layers) == (True, (33,))
