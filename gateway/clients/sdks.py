"""A first request with each SDK, as a program that runs as it stands."""

import json
import shlex
from collections.abc import Callable, Collection
from string import Template
from typing import Any, NamedTuple

from gateway.clients.connection import KEY_VARIABLE, NO_KEY, Connection

_QUESTION = "Name a colour."


class SDK(NamedTuple):
    title: str
    install: str
    language: str
    opening: str
    # For each capability of a model, the lines that use it.
    uses: dict[str, str]

    def program(self, to: Connection, capabilities: Collection[str]) -> str | None:
        use = next((lines for name, lines in self.uses.items() if name in capabilities), None)
        if use is None:
            return None
        values = {"model": to.model, "url": to.url, "v1": f"{to.url}/v1", "question": _QUESTION}
        # JSON's strings are those of Python and JavaScript too.
        literals = {name: json.dumps(text, ensure_ascii=False) for name, text in values.items()}
        key = _KEYS[self.language] if to.needs_key else json.dumps(NO_KEY)
        imports = "import os\n\n" if to.needs_key and self.language == "python" else ""
        return imports + Template(f"{self.opening}\n{use}").substitute(literals, key=key)


_KEYS = {"python": f'os.environ["{KEY_VARIABLE}"]', "javascript": f"process.env.{KEY_VARIABLE}"}
_MESSAGES = '[{"role": "user", "content": $question}]'

SDKS = [
    SDK(
        "OpenAI for Python",
        "pip install openai",
        "python",
        "from openai import OpenAI\n\nclient = OpenAI(base_url=$v1, api_key=$key)",
        {
            "chat": f"messages = {_MESSAGES}\n"
            "reply = client.chat.completions.create(model=$model, messages=messages)\n"
            "print(reply.choices[0].message.content)",
            "completion": "reply = client.completions.create(model=$model, prompt=$question)\n"
            "print(reply.choices[0].text)",
            "embedding": 'reply = client.embeddings.create(model=$model, input="A cat")\n'
            "print(reply.data[0].embedding)",
            "speech": 'sound = client.audio.speech.create(model=$model, voice="alloy", '
            'input=$question)\nsound.write_to_file("speech.mp3")',
            "transcription": 'with open("speech.mp3", "rb") as file:\n'
            "    print(client.audio.transcriptions.create(model=$model, file=file).text)",
        },
    ),
    SDK(
        "OpenAI for JavaScript",
        "npm install openai",
        "javascript",
        'import OpenAI from "openai";\n\n'
        "const client = new OpenAI({ baseURL: $v1, apiKey: $key });",
        {
            "chat": 'const messages = [{ role: "user", content: $question }];\n'
            "const reply = await client.chat.completions.create({ model: $model, messages });\n"
            "console.log(reply.choices[0].message.content);",
            "embedding": "const reply = await client.embeddings.create("
            '{ model: $model, input: "A cat" });\nconsole.log(reply.data[0].embedding);',
        },
    ),
    SDK(
        "Anthropic for Python",
        "pip install anthropic",
        "python",
        "from anthropic import Anthropic\n\nclient = Anthropic(base_url=$url, api_key=$key)",
        {
            "chat": f"messages = {_MESSAGES}\n"
            "reply = client.messages.create(model=$model, messages=messages, max_tokens=256)\n"
            "print(reply.content[0].text)"
        },
    ),
    SDK(
        "Ollama for Python",
        "pip install ollama",
        "python",
        "from ollama import Client\n\n"
        'client = Client($url, headers={"Authorization": "Bearer " + $key})',
        {
            "chat": f"reply = client.chat($model, {_MESSAGES})\nprint(reply.message.content)",
            "embedding": 'print(client.embed($model, "A cat").embeddings[0])',
        },
    ),
    SDK(
        "LangChain",
        "pip install langchain-openai",
        "python",
        'import langchain_openai\n\nserver = {"base_url": $v1, "api_key": $key}',
        {
            "chat": "llm = langchain_openai.ChatOpenAI(model=$model, **server)\n"
            "print(llm.invoke($question).content)",
            "embedding": "embedder = langchain_openai.OpenAIEmbeddings(\n"
            "    model=$model, check_embedding_ctx_length=False, **server\n)\n"
            'print(embedder.embed_query("A cat"))',
        },
    ),
    SDK(
        "LlamaIndex",
        "pip install llama-index-llms-openai-like",
        "python",
        "from llama_index.llms.openai_like import OpenAILike\n",
        {
            "chat": "llm = OpenAILike(\n"
            "    model=$model, api_base=$v1, api_key=$key, is_chat_model=True\n)\n"
            "print(llm.complete($question))"
        },
    ),
    SDK(
        "OpenAI Agents SDK",
        "pip install openai-agents",
        "python",
        "import agents\nfrom openai import AsyncOpenAI\n\n"
        "# Otherwise it sends traces, and your key, to OpenAI.\n"
        "agents.set_tracing_disabled(True)\nclient = AsyncOpenAI(base_url=$v1, api_key=$key)",
        {
            "chat": "model = agents.OpenAIResponsesModel($model, client)\n"
            'agent = agents.Agent("guide", model=model)\n'
            "print(agents.Runner.run_sync(agent, $question).final_output)"
        },
    ),
]


def _posting(*more: str, **fields: Any) -> Callable[[str], list[str]]:
    def arguments(model: str) -> list[str]:
        body = json.dumps({"model": model} | fields, ensure_ascii=False)
        return ["-H 'Content-Type: application/json'", f"-d {shlex.quote(body)}", *more]

    return arguments


def _uploading(model: str) -> list[str]:
    return [f"--form-string {shlex.quote(f'model={model}')}", "-F file=@speech.mp3"]


# For each capability, the path and the arguments that use it.
_REQUESTS = {
    "chat": ("chat/completions", _posting(messages=[{"role": "user", "content": _QUESTION}])),
    "completion": ("completions", _posting(prompt=_QUESTION)),
    "embedding": ("embeddings", _posting(input="A cat")),
    "rerank": ("rerank", _posting(query="A pet", documents=["A car", "A cat"])),
    "speech": ("audio/speech", _posting("-o speech.mp3", voice="alloy", input=_QUESTION)),
    "transcription": ("audio/transcriptions", _uploading),
}


def curl(to: Connection, capabilities: Collection[str]) -> str | None:
    for capability, (path, arguments) in _REQUESTS.items():
        if capability in capabilities:
            key = [f'-H "Authorization: Bearer {to.shell_key}"'] if to.needs_key else []
            address = shlex.quote(f"{to.url}/v1/{path}")
            return " \\\n  ".join([f"curl {address}", *key, *arguments(to.model)])
    return None
