"""What the server prints once it is ready."""

import json
from collections.abc import Collection

from gateway.chat.formats.registry import FOREIGN
from gateway.models.managed import ManagedModel


def banner(base_url: str, models: Collection[ManagedModel], *, has_key: bool) -> str:
    width = max(len(model.name) for model in models)
    rows = [
        f"  {'' if at else model.name:<{width}}  {line}"
        for model in models
        for at, line in enumerate(
            [_describe(model), *_describe_plan(model), *_describe_replies(model)]
        )
    ]
    first = min(models, key=lambda m: (bool(m.failure), bool(m.info and m.info.task != "generate")))
    example = [
        "from openai import OpenAI",
        f'client = OpenAI(base_url="{base_url}", api_key="{"YOUR_KEY" if has_key else "any"}")',
        *_example_call(first),
    ]
    console = f"Its console is at {base_url.removesuffix('v1')}"
    return "\n".join(
        ["", f"Hearthgate is ready at {base_url}", console, "", *rows, "", *example, ""]
    )


def _describe(model: ManagedModel) -> str:
    if model.upstream:
        return f"{model.settings.source} (at {model.settings.base_url})"
    if (info := model.info) is None or model.served is None:
        state = "failed to load" if model.failure else "loads on first use"
        return f"{model.settings.source} ({state})"
    context = f"{info.context} tokens, " if info.context else ""
    return (
        f"{model.settings.source} ({info.quantization}, {info.size_bytes / 1e6:,.0f} MB, "
        f"{context}{info.backend} on {info.device})"
    )


def _describe_plan(model: ManagedModel) -> tuple[str, ...]:
    if not model.served:
        return ()
    info = model.served.info
    return *(info.plan.reasons if info.plan else ()), *filter(None, [info.speed_note])


def _describe_replies(model: ManagedModel) -> list[str]:
    if not model.served or model.served.info.task != "generate" or model.served.chat.problem:
        return []
    reply = model.served.chat.reply
    return [str(reply), *[f"Warning: {FOREIGN}"] * reply.is_foreign]


def _example_call(model: ManagedModel) -> list[str]:
    name = json.dumps(model.name)
    if model.info and model.info.task == "embed":
        return [f'print(client.embeddings.create(model={name}, input="Hello").data[0].embedding)']
    if model.info and model.info.task == "rerank":
        body = f'{{"model": {name}, "query": "A pet", "documents": ["A cat", "A car"]}}'
        return [f'print(client.post("/rerank", body={body}, cast_to=object))']
    if model.info and model.info.task == "transcribe":
        arguments = f'model={name}, file=open("speech.mp3", "rb")'
        return [f"print(client.audio.transcriptions.create({arguments}).text)"]
    if model.info and model.info.task == "speak":
        arguments = f'model={name}, voice="alloy", input="Hello!"'
        return [f'client.audio.speech.create({arguments}).write_to_file("speech.mp3")']
    if model.served and model.served.chat.problem:
        call = f'client.completions.create(model={name}, prompt="Once upon", max_tokens=32)'
        return [f"print({call}.choices[0].text)"]
    return [
        'messages = [{"role": "user", "content": "Hello!"}]',
        f"reply = client.chat.completions.create(model={name}, messages=messages)",
        "print(reply.choices[0].message.content)",
    ]
