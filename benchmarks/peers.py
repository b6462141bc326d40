"""The command that starts each server. In each, {model} and {port} are filled in."""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.system.hardware import usable_cores

OURS = "hearthgate"


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


@dataclass(frozen=True)
class Peer:
    command: str
    # What makes it write exactly `max_tokens`, so that every server does the same work.
    full_length: dict[str, Any] = field(default_factory=lambda: {"ignore_eos": True})
    key: str = "any"
    # How many of llama-server's slots are saved before a restart and restored after it.
    saved_slots: int = 0


def ours_with(folder: Path, **models: dict[str, Any]) -> Peer:
    # The home is the user's own, where a second run would find the first one's prompts.
    lines = ["[server]", "disk_cache = false"]
    for name, settings in models.items():
        lines += [f"[models.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in settings.items())]
    (config := folder / "config.toml").write_text("\n".join(lines))
    return Peer(shlex.join([program(OURS), "serve", "--config", str(config), "--port", "{port}"]))


def _ours_with_a_key(home: Path) -> Peer:
    """The key has all four limits, too high to bind."""
    command = ["env", f"HEARTHGATE_HOME={home}", program(OURS)]
    limits = [f"--{name}=1000000000" for name in ("rpm", "tpm", "concurrency", "budget")]
    key = subprocess.run(
        [*command, "keys", "create", "benchmark", *limits], capture_output=True, check=True
    )
    serve = shlex.join([*command, "serve", "{model}", "--port", "{port}"])
    return Peer(serve, key=key.stdout.decode().strip())


def for_gguf(llama_server: str | None, embeds: bool, home: Path) -> dict[str, Peer]:
    peers = {OURS: _ours_with_a_key(home)}
    if llama_server:
        command = f"{shlex.quote(llama_server)} -m {{model}} --host 127.0.0.1 --port {{port}}"
        command += f" -t {usable_cores()}" + (" --embeddings" if embeds else "")
        slots = 32 if embeds else 16
        peers["llama-server"] = Peer(command)
        peers[f"llama-server -np {slots}"] = Peer(f"{command} -np {slots}")
    return peers


def for_an_agent(llama_server: str | None, home: Path) -> dict[str, Peer]:
    """llama-server's defaults already keep idle prompts in host memory, and make checkpoints."""
    peers = for_gguf(llama_server, False, home)
    if llama_server:
        del peers["llama-server -np 16"]
        # With one slot, the conversation that was served last would replace the other on disk.
        by_hand = f"-np 4 -kvu --no-cache-idle-slots --slot-save-path {shlex.quote(str(home))}"
        command = peers["llama-server"].command
        peers["llama-server, saved by hand"] = Peer(f"{command} {by_hand}", saved_slots=4)
    return peers


def for_torch(model: str, folder: Path, embeds: bool) -> dict[str, Peer]:
    """Both sides at float32 on the CPU. The embedding peer is no server: see `in_process`."""
    settings = {"source": model, "backend": "torch", "device": "cpu", "dtype": "float32"}
    ours = ours_with(folder, model=settings)
    if embeds:
        return {OURS: ours}
    theirs = (
        f"env HF_HUB_DISABLE_TELEMETRY=1 {shlex.quote(program('transformers'))} serve {{model}} "
        "--continuous-batching --device cpu --dtype float32 --host 127.0.0.1 --port {port}"
    )
    # It refuses `ignore_eos`, so it is told that a token which it never writes is the end.
    never_ends = {"generation_config": json.dumps({"eos_token_id": 16, "do_sample": True})}
    return {OURS: ours, "transformers serve": Peer(theirs, never_ends)}
