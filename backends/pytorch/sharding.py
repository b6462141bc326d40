"""One model and its KV pool over several ranks, by transformers' tensor-parallel plan.

Every rank has a whole TorchRuntime over its share of the heads. Rank 0 runs the engine, and the
others make the same calls in the same order, so their tables of cells stay equal.
"""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor, distributed

from backends.engine.generation import GenerationEngine
from backends.engine.runtime import CacheFullError, Chunk, Engine, OutOfMemoryError
from backends.errors import LoadError
from backends.pytorch import ranks
from backends.pytorch.building import build
from backends.pytorch.devices import choose_device
from backends.pytorch.memory import lean_loading
from backends.pytorch.runtime import TorchRuntime
from backends.pytorch.screening import check_division
from backends.pytorch.weights import load_config
from backends.spec import ModelSpec
from backends.system import ipc
from backends.system.hardware import usable_cores

# Ranks can be far apart in loading a large model. `step_timeout` bounds a step.
_PATIENCE = timedelta(hours=1)
_TCPStore = distributed.TCPStore  # type: ignore[attr-defined]
# The forks and truncations since the last pass, then the pass.
_steps = msgspec.msgpack.Decoder(tuple[list[tuple[str, list[int]]], list[Chunk]])


class Leader:
    """The Runtime of rank 0."""

    rewinds = True

    def __init__(self, own: TorchRuntime, others: list[socket.socket]) -> None:
        self.slots, self.capacity, self.max_running = own.slots, own.capacity, own.max_running
        self.batch_tokens, self.batch_rows = own.batch_tokens, own.batch_rows
        self.draw, self.can_resume = own.draw, own.can_resume
        self._own, self._others = own, others
        self._calls: list[tuple[str, list[int]]] = []

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        calls, self._calls = self._calls, []
        try:
            _send(
                self._others, (calls, [replace(each, tokens=list(each.tokens)) for each in chunks])
            )
            return self._own.forward(chunks)
        except (OSError, RuntimeError, OutOfMemoryError) as error:
            # The others are somewhere in the pass, and cannot be brought back in step.
            ranks.give_up(error)

    def fork(self, source: int, target: int, length: int) -> None:
        self._calls.append(("fork", [source, target, length]))
        self._own.fork(source, target, length)

    def truncate(self, slot: int, length: int) -> None:
        self._calls.append(("truncate", [slot, length]))
        self._own.truncate(slot, length)


def lead(spec: ModelSpec, folder: Path, home: Path) -> Engine:
    _check(spec, load_config(spec, folder))
    others = ranks.gather(spec, home)
    # Left to itself, the store would listen on every address.
    listener = socket.create_server((others[0].getsockname()[0], 0))
    host, port = listener.getsockname()
    store = _TCPStore(
        host,
        port,
        None,
        True,
        _PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    _send(others, port)
    share = _build_share(spec, folder, store, 0)
    on_hosts = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    memory, on_gpus = share.info.memory_bytes * on_hosts, share.info.gpu_bytes * on_hosts
    info = replace(share.info, memory_bytes=memory, gpu_bytes=on_gpus)
    return GenerationEngine(info, Leader(share.runtime, others), share.tokenizer)


def follow(spec: ModelSpec, folder: Path, host: str, receive: Callable[[], bytes]) -> None:
    store = _TCPStore(host, msgspec.msgpack.decode(receive()), None, False, _PATIENCE)
    with lean_loading():
        runtime = _build_share(spec, folder, store, int(os.environ["RANK"])).runtime
    while True:
        calls, chunks = _steps.decode(receive())
        for name, arguments in calls:
            (runtime.fork if name == "fork" else runtime.truncate)(*arguments)
        with suppress(CacheFullError):
            runtime.forward(chunks)


def _send(others: list[socket.socket], message: object) -> None:
    body = msgspec.msgpack.encode(message)
    for other in others:
        other.sendall(ipc.HEADER.pack(len(body)) + body)


def _check(spec: ModelSpec, config: Any) -> None:
    size, text = spec.tensor_parallel, config.get_text_config()
    check_division(config, size)
    if not text.base_model_tp_plan or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise LoadError(
            f"transformers has no tensor-parallel plan for generating with {text.model_type}"
        )
    heads = text.num_attention_heads
    counts = {"attention": heads, "KV": getattr(text, "num_key_value_heads", None) or heads}
    if any(count % size for count in counts.values()):
        has = " and ".join(f"{count} {kind} heads" for kind, count in counts.items())
        raise LoadError(f"`tensor_parallel` is {size}, which must divide its {has}")
    if spec.device not in ("auto", "cuda", "cpu"):
        raise LoadError("with `tensor_parallel`, choose the GPUs with CUDA_VISIBLE_DEVICES")
    kind, built_for = choose_device(spec.device).type, torch.accelerator.current_accelerator()
    if kind != (built_for.type if built_for else "cpu") or kind == "mps":
        raise LoadError("`tensor_parallel` needs CUDA GPUs, or a build of torch for the CPU alone")
    if kind == "cuda" and ranks.launched_rank() is None and torch.cuda.device_count() < size:
        raise LoadError(
            f"`tensor_parallel` is {size}, but there are {torch.cuda.device_count()} GPUs"
        )


def _build_share(spec: ModelSpec, folder: Path, store: Any, rank: int) -> Engine:
    on_gpu, neighbours = torch.cuda.is_available(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu"
    choose_device(device)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        timeout=_PATIENCE,
        world_size=spec.tensor_parallel,
        rank=rank,
        store=store,
    )
    threads = spec.threads or max(1, usable_cores() // neighbours)
    engine = build(spec.model_copy(update={"device": device, "threads": threads}), folder)
    if "generate" not in engine.info.capabilities:
        raise LoadError("`tensor_parallel` is for models that generate; use `replicas`")
    return engine
