"""What a grammar adds to a step of 16 streams, with constrained and free steps interleaved.

python -m benchmarks.masking
"""

import argparse
import statistics
import time
from dataclasses import replace

from backends.base import Generate, Grammar, Sampling
from backends.engine.grammar import Compiler
from backends.engine.runtime import Engine
from backends.escaping import Escaper
from backends.registry import loader_named
from backends.spec import ModelSpec, default_home
from gateway.apis.openai.chat.decode import decode_prompt
from gateway.chat.plan import plan_chat
from gateway.chat.prompt import ChatFormat
from schemas.openai.chat import ChatPrompt

STREAMS, STEPS = 16, 100

# None of these ends within the run.
CONSTRAINTS: dict[str, dict[str, object]] = {
    "a JSON string": {"guided_json": {"type": "string", "minLength": 2000}},
    "a list of numbers": {
        "guided_json": {"type": "array", "items": {"type": "integer"}, "minItems": 200}
    },
    "text that may call a tool": {"tools": [{"function": {"name": "weather"}}]},
}


def step_milliseconds(engines: list[Engine], fields: dict[str, object]) -> list[float]:
    info, tokenizer = engines[0].info, engines[0].tokenizer
    chat = ChatFormat(info.chat_template, info.vocabulary, Escaper())
    body = ChatPrompt.model_validate({"messages": [{"role": "user", "content": "Go on."}]} | fields)
    plan = plan_chat(chat, decode_prompt(body))
    assert plan.constraint is not None
    # Neither ending nor opening a call keeps every stream going, and mostly unforced.
    avoided = [t for t in range(info.vocabulary.size) if tokenizer.piece(t) in (b"<", b" <")]
    sampling = Sampling(
        0.8, 0.95, logit_bias=dict.fromkeys([*tokenizer.end_tokens, *avoided], -100)
    )
    free = Generate([tokenizer.encode(plan.prompt, False)], sampling, n=STREAMS)
    compiled = Compiler(tokenizer).compile(Grammar(plan.constraint.source))
    times: list[list[float]] = [[], []]
    for engine, request in zip(engines, (free, replace(free, compiled=compiled)), strict=True):
        engine.add(1, request, 0.0)
    for _ in range(STEPS):
        for engine, own in zip(engines, times, strict=True):
            start = time.perf_counter()
            engine.step()
            own.append(1000 * (time.perf_counter() - start))
    written = [engine.cancel(1)[0].usage.completion_tokens for engine in engines]
    # The first steps read the prompt.
    return [*(statistics.mean(own[2:]) for own in times), written[1] / written[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="llama")
    arguments = parser.parse_args()
    loader = loader_named(arguments.backend)
    engines = [loader.load(ModelSpec(source=arguments.model), default_home()) for _ in range(2)]
    print(
        "| Constraint | Free, ms | Constrained, ms | Cost | Tokens written |\n|---|---|---|---|---|"
    )
    for name, fields in CONSTRAINTS.items():
        free, constrained, tokens = step_milliseconds(engines, fields)
        print(
            f"| {name} | {free:.1f} | {constrained:.1f} "
            f"| {constrained / free - 1:.1%} | {tokens:.2f}x |"
        )


if __name__ == "__main__":
    main()
