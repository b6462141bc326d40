"""What a coding agent's 30 tools cost in grammar work, with arguments in schema order and in any.

python -m benchmarks.tool_grammars
"""

import argparse
import json
import statistics
import time
from typing import Any

from backends.base import Grammar
from backends.engine.grammar import Compiler
from backends.engine.runtime import Tokenizer
from backends.registry import loader_named
from backends.spec import ModelSpec, default_home
from gateway.constraints.builder import GrammarBuilder, literal

TOOLS, ROUNDS = 30, 15
CALL = {
    "path7": "src/server/routes.py",
    "offset": 120,
    "mode": "content7",
    "edits": [{"old7": "return None", "new": "return self.routes[name]", "all": False}] * 3,
}


def parameters(tool: int, round_: int) -> dict[str, Any]:
    """Each round's differ, so that no cache has them."""
    text = {"type": "string", "description": "Some words about it. " * 8}
    edit = {f"old{tool}": text, "new": text, "all": {"type": "boolean"}}
    edits = {"type": "object", "properties": edit, "required": [f"old{tool}", "new"]}
    properties = {
        f"path{tool}": text,
        "offset": {"type": "integer", "minimum": 0, "maximum": 10**6 + round_},
        "limit": {"type": "integer"},
        "mode": {"type": "string", "enum": [f"content{tool}", "files", f"count{round_}"]},
        "glob": {"anyOf": [text, {"type": "null"}]},
        "edits": {"type": "array", "items": edits},
    }
    return {"type": "object", "properties": properties, "required": [f"path{tool}"]}


def build(round_: int, any_order: bool) -> str:
    builder, calls = GrammarBuilder(), []
    write = builder.json if any_order else builder.ordered_json
    for tool in range(TOOLS):
        schema = builder.read_parameters(parameters(tool, round_), "tools", strict=False)
        calls.append(f"{literal(f'tool{tool} ')} {write(schema)}")
    return builder.build(" | ".join(calls), "tools").source


def seconds(compiler: Compiler, tokenizer: Tokenizer, round_: int, any_order: bool) -> list[float]:
    clock = [time.perf_counter()]
    for _ in ("new", "seen before"):
        source = build(round_, any_order)
        clock.append(time.perf_counter())
    compiled = compiler.compile(Grammar(source))
    clock.append(time.perf_counter())
    guide, text = compiled.guide(), f"tool7 {json.dumps(CALL)}".encode()
    written, masks = b"".join(map(tokenizer.piece, compiled.opening)), 0
    while not guide.is_finished:
        guide.mask()
        token = tokenizer.encode(text[len(written) :].decode(), False)[0]
        written += b"".join(map(tokenizer.piece, [token, *guide.advance(token)]))
        masks += 1
    return [*(clock[at + 1] - clock[at] for at in range(3)), guide.seconds / masks, masks / 1000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="llama")
    arguments = parser.parse_args()
    spec = ModelSpec(source=arguments.model)
    tokenizer = loader_named(arguments.backend).load(spec, default_home()).tokenizer
    compiler = Compiler(tokenizer)
    print("| Order | Gateway, new, ms | Gateway, again, ms | Worker, ms | A mask, ms | Passes |")
    print("|---|---|---|---|---|---|")
    for any_order, name in enumerate(("The schema's", "Any")):
        rounds = range(any_order * ROUNDS, (any_order + 1) * ROUNDS)
        rows = [seconds(compiler, tokenizer, each, bool(any_order)) for each in rounds]
        medians = (statistics.median(column) for column in zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(f'{1000 * each:.3g}' for each in medians)} |")


if __name__ == "__main__":
    main()
