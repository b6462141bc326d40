"""Recurrent layers, sinks, experts, windows with a pool of their own, and wrapped models."""

import copy
from contextlib import nullcontext
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from backends.engine.runtime import CacheFullError, Chunk, OutOfMemoryError, PlacedTile, Tile
from backends.errors import BackendError
from backends.pytorch import preparation, recurrence
from backends.pytorch.limits import WINDOW_SLACK
from tests.support import tiny
from tests.support.torch_models import (
    DEVICE,
    RECURRENT,
    SPARSE,
    WRAPPED,
    logprob_error,
    model_of,
    runtime_of,
    worst_error,
)

pytestmark = pytest.mark.heavy

# One of each kind of layer, since Triton's interpreter is slow.
KINDS = ["qwen3_5_moe_text", "lfm2", "nemotron_h", "mamba2", "gpt_oss"]
TEXT = list(range(10, 400))


@pytest.fixture
def kernels(monkeypatch):
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        monkeypatch.setattr("backends.pytorch.triton_method._ENOUGH_PROGRAMS", 1)


def pair(name, **options):
    """A runtime, and transformers' logits for the same weights."""
    model = model_of(name)
    runtime = runtime_of(copy.deepcopy(model).to(DEVICE), capacity=300, windows=290, **options)
    return runtime, partial(tiny.reference_logits, model)


@pytest.mark.parametrize("name", [*RECURRENT, *SPARSE, *WRAPPED])
def test_logprobs_match_transformers(name):
    assert worst_error(*pair(name), 150, logprob_error) < 1e-3


@pytest.mark.parametrize("name", KINDS)
def test_logprobs_match_on_the_fast_path(name, kernels, monkeypatch):
    # So that one pass has chunks for the kernel and chunks that are read in blocks.
    monkeypatch.setattr(recurrence, "_LONGEST_KERNEL_LOOP", 6)
    assert worst_error(*pair(name, path="graphs"), 20, logprob_error) < 1e-3


def test_a_graph_takes_several_tokens_of_one_sequence(kernels):
    runtime, reference = pair("qwen3_5_text", path="graphs")
    runtime.forward([Chunk(0, 0, TEXT[:2], 0), Chunk(1, 0, TEXT[5:6], 0)])
    logits = runtime.forward([Chunk(1, 1, TEXT[6:7], 0), Chunk(0, 2, TEXT[2:5], 3)])
    assert logprob_error(logits.cpu().numpy(), reference(TEXT[:5])[2:]) < 1e-3


@pytest.mark.parametrize("name", [*RECURRENT, "gpt_oss"])
def test_half_precision_stays_close(name):
    model, path = model_of(name).bfloat16(), "graphs" if DEVICE.type == "cuda" else "sdpa"
    runtime = runtime_of(copy.deepcopy(model).to(DEVICE), path, windows=200)
    expected = tiny.reference_logits(model.float(), TEXT[:30])
    rows = [runtime.forward([Chunk(0, 0, TEXT[:20], 20)]).clone()]
    rows += [runtime.forward([Chunk(0, at, [TEXT[at]], 1)]).clone() for at in range(20, 30)]
    errors = (torch.cat(rows).float().cpu() - torch.from_numpy(expected)).std(-1)
    # Rounding sends a few tokens to other experts.
    assert errors.median() < 0.1 * expected.std()


class HostReads(TorchFunctionMode):
    """The calls for which a GPU would be waited for."""

    NAMES = ("item", "tolist", "nonzero", "unique", "bincount", "__bool__", "__int__", "__index__")

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if (name := getattr(function, "__name__", "")) in self.NAMES:
            self.found.append(name)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", [*KINDS, "granitemoehybrid", "lfm2_moe", "qwen3_vl", "gemma3"])
def test_a_step_of_a_graph_reads_nothing_on_the_host(name, kernels):
    runtime, _ = pair(name, path="graphs")
    with HostReads() as reads:
        runtime.forward([Chunk(0, 0, [5], 1)])
    assert reads.found == []


def test_experts_without_the_kernel_do_read_on_the_host():
    runtime, _ = pair("gpt_oss")
    with HostReads() as reads:
        runtime.forward([Chunk(0, 0, [5], 1)])
    assert "tolist" in reads.found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("counts", [[0, 1, 0, 17, 0], [70, 0, 64, 130, 1]], ids=["few", "many"])
def test_the_grouped_product_multiplies_each_row_by_its_expert(counts, dtype, kernels):
    from backends.pytorch.expert_kernels import launch

    torch.manual_seed(0)
    counts = torch.tensor(counts, device=DEVICE)
    rows = torch.randn(int(counts.sum()), 72, device=DEVICE).to(dtype)
    matrices = torch.randn(5, 70, 72, device=DEVICE).to(dtype).mT
    expected = rows[:, None].float() @ matrices.float().repeat_interleave(counts, 0)
    actual = launch(rows, matrices, counts.cumsum(0).int()).float()
    torch.testing.assert_close(actual, expected[:, 0], atol=0.02, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "kernel"), [("mamba2", "recurrence_kernels"), ("qwen3_moe", "expert_kernels")]
)
def test_the_check_at_load_catches_a_wrong_kernel(name, kernel, kernels, monkeypatch):
    module, model = pytest.importorskip(f"backends.pytorch.{kernel}"), model_of(name).to(DEVICE)
    runtime, right = runtime_of(model), module.constants
    assert preparation.choose_path(runtime, model, 10) == "graphs"
    runtime.use("sdpa")
    wrong = {"IS_DELTA": True} if name == "mamba2" else {"INPUTS": 16}
    monkeypatch.setattr(module, "constants", lambda *given: right(*given) | wrong)
    assert preparation.choose_path(runtime, model, 10) == "sdpa"


@pytest.mark.parametrize(
    ("name", "function"),
    [("mamba2", "mamba2_chunk_scan"), ("qwen3_5_text", "torch_chunk_gated_delta_rule")],
)
def test_a_wrong_library_for_long_chunks_is_caught_and_left(
    name, function, kernels, monkeypatch, caplog
):
    model = model_of(name)
    runtime, expected = (
        runtime_of(copy.deepcopy(model).to(DEVICE)),
        partial(tiny.reference_logits, model),
    )
    family = "mamba2" if name == "mamba2" else "qwen3_next"
    module = import_module(f"transformers.models.{family}.modeling_{family}")
    right = getattr(module, function)

    @wraps(right)
    def library(*given, **options):
        outputs, state = right(*given, **options)
        return outputs, None if state is None else -state

    monkeypatch.setattr(module, function, library)
    monkeypatch.setattr(recurrence, "_LONGEST_KERNEL_LOOP", 8)
    monkeypatch.setattr(preparation, "_CHECK_TOKENS", 8)
    lengths = preparation.check_lengths(runtime, 64)
    assert preparation.choose_path(runtime, runtime._model, *lengths, graphs=False) == "sdpa"
    assert "logits differ" in caplog.text
    assert worst_error(runtime, expected, 40, logprob_error) < 1e-3


def test_a_window_holds_only_its_last_tokens():
    model, tokens = model_of("gemma2"), TEXT[:250]
    size = 8 + WINDOW_SLACK + 25
    runtime = runtime_of(copy.deepcopy(model).to(DEVICE), capacity=600, windows=size)
    for at in range(0, 250, 25):
        logits = runtime.forward([Chunk(0, at, tokens[at : at + 25], 1)])
    assert logprob_error(logits.cpu().numpy(), tiny.reference_logits(model, tokens)[-1:]) < 1e-3
    assert runtime.can_resume(0, 225 - WINDOW_SLACK)
    assert not runtime.can_resume(0, 224 - WINDOW_SLACK)
    with pytest.raises(CacheFullError):
        runtime.forward([Chunk(1, 0, tokens[:26], 1)])
    runtime.forward([Chunk(1, 0, tokens[:25], 1)])
    checkpoint = runtime.checkpoint(0)
    with pytest.raises(CacheFullError):
        runtime.resume(0, 2, 250, checkpoint)
    for slot in (0, 1):
        runtime.truncate(slot, 0)
    assert [group.cells.free for group in runtime.cache.groups] == [600, size]


@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_a_checkpoint_of_another_size_is_refused(name):
    runtime, _ = pair(name)
    runtime.forward([Chunk(0, 0, TEXT[:20], 0)])
    with pytest.raises(BackendError, match="does not fit"):
        runtime.resume(0, 0, 20, runtime.checkpoint(0)[:-4])
    assert runtime.cells.free == runtime.capacity


def test_a_pass_that_may_have_changed_states_is_not_offered_another_try():
    model = model_of("lfm2").to(DEVICE)
    runtime = runtime_of(model)
    model.lm_head.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(BackendError, match="out of memory") as raised:
        runtime.forward([Chunk(0, 0, [5, 6], 1)])
    assert not isinstance(raised.value, OutOfMemoryError)


@pytest.mark.parametrize("path", ["sdpa", "triton"])
def test_the_tokens_of_a_tile_see_each_other(path, request):
    if path != "sdpa":
        request.getfixturevalue("kernels")
    model, tokens = model_of("gemma3"), torch.tensor([TEXT[:16]])
    is_image = (torch.arange(16) >= 5) & (torch.arange(16) < 11)
    expected = model(input_ids=tokens, token_type_ids=is_image[None].long()).logits[0, 3:].numpy()
    runtime = runtime_of(model.to(DEVICE), path)
    runtime.tower = SimpleNamespace(
        inputs=lambda _, ids, positions: nullcontext({"input_ids": ids, "position_ids": positions})
    )
    runtime.forward([Chunk(0, 0, TEXT[:3], 0)])
    tiles = [PlacedTile(5, Tile(6, 6, is_causal=False), None)]
    logits = runtime.forward([Chunk(1, 0, TEXT[:2], 0), Chunk(0, 3, TEXT[3:16], 13, tiles=tiles)])
    assert logprob_error(logits.cpu().numpy(), expected) < 1e-3
