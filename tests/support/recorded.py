"""An adapter through which canitoolcall replays its recorded outputs, with no network.

A fixture gives the end of its prompt and not its template, so each model's format is named here.
Tokens are bytes and the family's markers, which splits text more finely than any real tokenizer.
"""

import json
from functools import cache

from canitoolcall.adapters.base import Adapter, Support
from canitoolcall.results import ParsedToolCall, ParseResult

from gateway.chat.formats.registry import NATIVE_FORMATS
from tests.support.replies import ByteTokenizer, Model, control_tokens, parse

# The first whose key is in a model's name or in its family's is its `tool_format`.
_FORMATS = {
    "DeepSeek-V3-": "deepseek_v3",
    "DeepSeek-V3.1": "deepseek_v31",
    "DeepSeek-V3.2": "deepseek_v32",
    "DeepSeek-V4-": "deepseek_v4",
    "DeepSeek-V4.1": "deepseek_v41",
    "gemma4": "gemma4",
    "glm": "glm",
    "gpt-oss": "harmony",
    "Kimi-K2": "kimi_k2",
    "Kimi-K3": "kimi_k3",
    "Llama-3": "llama3",
    "Llama-4": "llama4",
    "Mistral-7B": "mistral",
    "mistral": "mistral_args",
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen_xml",
}


@cache
def _model(tool_format, generation_prompt, thinks_in):
    source = (
        "{# " + thinks_in + " #}{{ messages[-1].content }}"
        "{{ " + json.dumps(generation_prompt) + " if add_generation_prompt }}"
    )
    text = NATIVE_FORMATS[tool_format].fixed_text + generation_prompt + thinks_in
    thinking = NATIVE_FORMATS[tool_format].thinking
    return Model(source, ByteTokenizer(control_tokens(f"{text} {thinking}")), tool_format)


def model_of(raw):
    name = next(name for key, name in _FORMATS.items() if key in f"{raw.family} {raw.model}")
    has_tokens = raw.family == "mistral" and "2506" not in raw.model
    return _model(name, raw.generation_prompt or "", "[THINK][/THINK]" if has_tokens else "<think>")


class HearthgateAdapter(Adapter):
    name = "hearthgate"
    pinned_version = "source"

    def __init__(self):
        self._plans = {}

    def version(self):
        return self.pinned_version

    def supports(self, family, model):
        return Support(True)

    def parser_config(self, raw):
        return {"tool_format": model_of(raw).reply.tool_format.name}

    def units(self, raw):
        return model_of(raw).tokenizer.encode(raw.text)

    def special_token_ids(self, raw):
        return model_of(raw).tokenizer.hidden_tokens

    def plan(self, raw, tools):
        if raw.fixture_id not in self._plans:
            self._plans[raw.fixture_id] = model_of(raw).plan(tools)
        return self._plans[raw.fixture_id]

    def parse(self, raw, tools):
        return self.parse_stream(raw, [self.units(raw)], tools)

    def parse_stream(self, raw, chunks, tools):
        piece = model_of(raw).tokenizer.piece
        pieces = [b"".join(map(piece, chunk)) for chunk in chunks]
        reply = parse(self.plan(raw, tools).shape, pieces, "length" if raw.truncated else "stop")
        calls = tuple(ParsedToolCall(*call) for call in reply.spelled)
        return ParseResult(reply.content or None, reply.reasoning or None, calls)
