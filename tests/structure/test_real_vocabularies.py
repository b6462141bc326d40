"""Replies through the engine itself, with libllama's reading of a family's control tokens."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGUFWriter, TokenType

from backends.base import Generate
from backends.engine.generation import GenerationEngine
from backends.llamacpp.model import GGUFModel
from gateway.chat.conversation import Conversation, Message, Text, ThinkingLimits, ToolChoice
from gateway.chat.custom_tools import custom_tool
from gateway.chat.parser import ChatParser
from gateway.chat.plan import plan_chat
from gateway.constraints.answer import OutputFormat
from gateway.constraints.input_grammar import InputGrammar
from gateway.inference.thinking import thinking_for
from gateway.settings import ModelSettings
from tests.support import scripted
from tests.support.driving import GREEDY
from tests.support.llama_source import templates, vocabulary_file
from tests.support.patches import GRAMMAR, PATCH
from tests.support.replies import Model, control_tokens, fold

pytestmark = pytest.mark.heavy

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"function": {"name": name, "parameters": CITY}} for name in ("weather", "search")]
ROME, OSLO = ("weather", {"city": "Rome"}), ("search", {"city": "Oslo"})
_INVOKE = (
    ' to={0}<|message|><atem:function_calls>\n<atem:invoke name="{0}">\n'
    '<atem:parameter name="city">{1}</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
# A template, llama.cpp's vocabulary for it if there is one, a reply with its end, and its calls.
CASES = {
    "gemma4": (
        "google-gemma-4-31B-it",
        "gemma-4",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Rome<|"|>}'
        '<tool_call|><|tool_call>call:search{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        [ROME, OSLO],
    ),
    "qwen_xml": (
        "Qwen3.5-4B",
        "qwen35",
        "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>",
        [ROME],
    ),
    "llama3": (
        "meta-llama-Llama-3.1-8B-Instruct",
        "llama-bpe",
        '{"name": "weather", "parameters": {"city": "Rome"}}<|eot_id|>',
        [ROME],
    ),
    "harmony": (
        "openai-gpt-oss-120b",
        None,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city":"Rome"}<|call|>',
        [ROME],
    ),
    "muse": (
        "muse-glimmer",
        None,
        " to=self<|message|>Hm.<|eom|><|start|>assistant"
        f"{_INVOKE.format('weather', 'Rome')}<|eom|><|start|>assistant"
        f"{_INVOKE.format('search', 'Oslo')}<|eot|>",
        [ROME, OSLO],
    ),
    "solar": (
        "upstage-Solar-Open-100B",
        None,
        "<|think|>Hm.<|end|><|begin|>assistant<|tool_calls|><|tool_call:begin|>a1"
        '<|tool_call:name|>weather<|tool_call:args|>{"city": "Rome"}<|tool_call:end|><|calls|>',
        [ROME],
    ),
}


def write_vocabulary(path, control):
    """libllama decides by their spellings which of these tokens end a reply."""
    writer = GGUFWriter(path, "llama")
    tokens = ["<unk>", "<s>", "</s>", *control, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    kinds = [TokenType.CONTROL] * (3 + len(control)) + [TokenType.BYTE] * 256 + [TokenType.NORMAL]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(int, kinds)))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_add_space_prefix(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


class WishingRuntime(scripted.ScriptedRuntime):
    """After a prompt of one token, it wants to write `wish`."""

    def __init__(self, wish, size):
        super().__init__()
        self.wish, self.size, self.seen = wish, size, []

    def forward(self, chunks):
        [chunk] = chunks
        self.seen[chunk.start :] = chunk.tokens
        logits = np.zeros((chunk.rows, self.size), np.float32)
        for row, at in enumerate(range(len(self.seen) - chunk.rows, len(self.seen))):
            logits[row, self.wish[at : at + 1]] = 50
        return logits

    def truncate(self, slot, length):
        pass


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    template, vocabulary, text, calls = CASES[request.param]
    source = templates()[template]
    if vocabulary:
        path = vocabulary_file(vocabulary)
    else:
        control = control_tokens(f"{source} {text} <|flush|>")
        path = write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "a.gguf", control)
    loaded = GGUFModel(path, vocab_only=True)
    model = Model(source, loaded.tokenizer)
    assert model.reply.tool_format.name == request.param
    return model, text, calls, loaded


def generate(model, plan, text, thinking=None):
    """The reply, once the engine has been seen to give the model exactly the tokens it wanted."""
    tokenizer = model.tokenizer
    runtime = WishingRuntime(tokenizer.encode(text, False), tokenizer.vocabulary.size)
    info = replace(scripted.engine(runtime).info, vocabulary=tokenizer.vocabulary)
    engine = GenerationEngine(info, runtime, tokenizer)
    request = Generate(
        [[1]],
        sampling=GREEDY,
        max_tokens=400,
        markers=model.reply.markers,
        compiled=plan.constraint and model.compile(plan),
        remember_draws=False,
        thinking=thinking,
    )
    engine.add(0, request, 0.0)
    deltas = []
    while engine.busy:
        deltas += [delta for event in engine.step() for delta in event.deltas]
    assert runtime.seen[1:] == runtime.wish[: len(runtime.seen) - 1]
    assert bool(thinking) == any(delta.thought_cut for delta in deltas)
    return fold(ChatParser(plan.shape), deltas)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_written_with_the_familys_own_tokens_and_end_the_reply(case, choice):
    model, text, calls, _ = case
    plan = model.plan(TOOLS, tool_choice=ToolChoice(choice), reasoning_effort="high")
    reply = generate(model, plan, text)
    assert (reply.parts, reply.finish) == (("Hm." * ("Hm." in text), "", calls), "tool_calls")


@pytest.mark.parametrize("output", [None, OutputFormat("json", CITY, "response_format")])
def test_a_thought_does_not_end_the_reply_or_leak_into_its_answer(case, output):
    model, text, *_ = case
    plan, answer = model.plan(reasoning_effort="high", output=output), '{"city": "Rome"}'
    style, thinks = plan.shape.thinking, "Hm." in text
    thought = f"{text.partition('Hm.')[0]}Hm.{style.closer}{style.gap}" * thinks
    reply = generate(model, plan, thought + answer + text[text.rindex("<") :])
    assert (reply.parts, reply.finish) == (("Hm." * thinks, answer, []), "stop")


@pytest.mark.parametrize("case", [name for name in CASES if name != "llama3"], indirect=True)
@pytest.mark.parametrize("output", [None, OutputFormat("json", CITY, "response_format")])
def test_a_budget_closes_each_familys_thought_with_its_own_tokens(case, output):
    model, text, *_ = case
    plan, answer = model.plan(reasoning_effort="high", output=output), '{"city": "Rome"}'
    limits = ThinkingLimits(budget=0)
    asked = Conversation(messages=[], output=output, thinking=limits)
    thinking = thinking_for(
        SimpleNamespace(settings=ModelSettings(source="a/b")), asked, plan.shape
    )
    opening = text.partition("Hm.")[0].rstrip("\n")
    reply = generate(
        model, plan, opening + thinking.closing + answer + text[text.rindex("<") :], thinking
    )
    assert (reply.parts, reply.finish) == (("", answer, []), "stop")


def test_a_patch_goes_through_its_grammar_in_the_models_own_tokens(case):
    model, text, calls, _ = case
    is_json = '"Rome"' in text
    text = text.replace("city", "input").replace(
        "Rome", json.dumps(PATCH, ensure_ascii=False)[1:-1] if is_json else PATCH
    )
    tools = [custom_tool("weather", None, InputGrammar("lark", GRAMMAR))]
    tools.append(custom_tool("search", None, InputGrammar("regex", "[A-Z][a-z]+")))
    asked = Conversation(messages=[Message("user", [Text("Hi")])], tools=tools)
    inputs = [(name, {"input": PATCH if name == "weather" else "Oslo"}) for name, _ in calls]
    assert generate(model, plan_chat(model.chat, asked), text).calls == inputs
