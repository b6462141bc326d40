"""Runs the workloads against Hearthgate and its peers, interleaved, and prints a table.

python -m benchmarks.compare --llama-server /path/to/llama-server
"""

import argparse
import asyncio
import os
import random
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from openai import APIStatusError

from benchmarks import peers
from benchmarks.agent_models import for_agents
from benchmarks.chart import draw_chart
from benchmarks.client import Result, measure
from benchmarks.in_process import InProcessEmbedder
from benchmarks.peers import OURS
from benchmarks.servers import Server, running
from benchmarks.workloads import WORKLOADS

Contender = Server | InProcessEmbedder
_GGUF = {"HEARTHGATE_BACKEND": "llama"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--chat-template", type=Path, metavar="FILE", help="for `agent`, one that shows tools"
    )
    parser.add_argument("--llama-server", metavar="PATH", help="adds it as a peer, in two settings")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="any other server; {model} and {port} in the command are filled in",
    )
    parser.add_argument("--torch", action="store_true", help="the torch backend and its peers")
    parser.add_argument("--no-lookup", action="store_true", help="adds ourselves without it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plain", action="store_true", help="do not stream")
    parser.add_argument("--both", action="store_true", help="streamed, and then plain")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draws the speed-ups")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    return arguments


def start_all(name: str, arguments: argparse.Namespace, stack: ExitStack) -> list[Contender]:
    embeds = WORKLOADS[name].embeds
    model = arguments.embedding_model if embeds else arguments.chat_model
    home = Path(stack.enter_context(TemporaryDirectory()))
    if arguments.torch:
        chosen = peers.for_torch(model, home, embeds)
    else:
        # Every server loads the very same file.
        pull = [peers.program(OURS), "pull", model]
        model = subprocess.check_output(pull, text=True, env=os.environ | _GGUF).strip()
        if WORKLOADS[name].kind == "agent":
            model = str(for_agents(Path(model), arguments.chat_template, home))
            chosen = peers.for_an_agent(arguments.llama_server, home)
        else:
            chosen = peers.for_gguf(arguments.llama_server, embeds, home)
    if WORKLOADS[name].kind == "interruption":
        # With its default of four slots, it cannot hold the streams.
        chosen.pop("llama-server", None)
    if arguments.no_lookup:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        settings = {"source": model, "lookup": False}
        settings |= {"backend": "torch", "dtype": "float32"} if arguments.torch else {}
        chosen["no lookup"] = peers.ours_with(folder, model=settings)
    for given in arguments.peer:
        label, command = given.split("=", 1)
        chosen[label] = peers.Peer(command)
    servers = [stack.enter_context(running(label, peer, model)) for label, peer in chosen.items()]
    return [*servers, InProcessEmbedder(model)] if arguments.torch and embeds else [*servers]


def run_workload(
    name: str, servers: list[Contender], arguments: argparse.Namespace, stream: bool
) -> dict[str, list[Result]]:
    warming = WORKLOADS[name if name in ("embeddings", "json-schema") else "concurrent"]
    results: dict[str, list[Result]] = {server.name: [] for server in servers}
    for number in range(arguments.rounds + 1):
        # Round 0 warms the servers and the client, and is not counted.
        workload = WORKLOADS[name] if number else warming
        bodies = workload.requests(random.Random(f"{arguments.seed} {name} {number} {stream}"))
        bodies, turn = bodies if number else bodies[:1], number % len(servers)
        for server in servers[turn:] + servers[:turn]:
            try:
                if isinstance(server, Server):
                    result = asyncio.run(measure(server, workload, bodies, stream))
                else:
                    result = server.measure(bodies)
            except APIStatusError as error:
                print(f"{name}: {server.name} refuses: {error.message}", file=sys.stderr)
                continue
            if number:
                results[server.name].append(result)
                print(f"{name} {number} {server.name}: {result.seconds:.2f} s", file=sys.stderr)
    return results


def speed_up(theirs: list[Result], ours: list[Result]) -> float:
    """Paired by round, which cancels the machine's drift."""
    return statistics.median(a.seconds / b.seconds for a, b in zip(theirs, ours, strict=False))


def row(workload: str, server: Contender, results: list[Result], ours: list[Result]) -> str:
    if not results:
        return f"| {workload} | {server.name} | refuses | | | | |"
    seconds = [result.seconds for result in results]
    cells = [
        workload,
        server.name,
        f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
        f"{speed_up(results, ours):.2f}" if ours and server.name != OURS else "",
        f"{statistics.median(result.first_token_seconds for result in results):.2f}",
        f"{statistics.median(result.tokens for result in results):.0f}",
        " + ".join(f"{megabytes:.0f}" for megabytes in server.peak_megabytes()),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    arguments = parse_arguments()
    print("| Workload | Server | Seconds | Our speed-up | First token, s | Tokens | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    gains: dict[str, float] = {}
    for name in arguments.workloads or WORKLOADS:
        has_both = arguments.both and WORKLOADS[name].kind == "chats"
        with ExitStack() as stack:
            servers = start_all(name, arguments, stack)
            for stream in (True, False) if has_both else (not arguments.plain,):
                results = run_workload(name, servers, arguments, stream)
                label, ours = name if stream else f"{name}, plain", results[OURS]
                for server in servers:
                    print(row(label, server, results[server.name], ours), flush=True)
                if others := [each for each in results.values() if each and each is not ours]:
                    gains[label] = min(speed_up(each, ours) for each in others)
    if arguments.chart:
        arguments.chart.write_text(draw_chart(gains))


if __name__ == "__main__":
    main()
