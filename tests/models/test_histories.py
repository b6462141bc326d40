"""Any history reaches the prompt whole and in order, under each of llama.cpp's real templates."""

import json
import random
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

from backends.artifacts.checkpoint import Checkpoint
from backends.escaping import unescape
from backends.llamacpp import loader
from backends.spec import ModelSpec
from gateway.chat.conversation import Message, Reasoning, Text, ToolCall
from gateway.errors import GatewayError
from gateway.models.served import ServedModel
from gateway.settings import ModelSettings
from tests.support import tiny
from tests.support.histories import TEMPLATES, chat_format, history, real, rendered, tools
from tests.support.scripted import TEMPLATE

# The letters are those of `history`.
SHAPES = {
    "an ordinary chat": "u su suau sucr suprrau",
    "two system messages": "ssu ssuau",
    "a late system message": "suasu suaus usu ucrs ucrsau",
    "only system messages": "s ss",
    "two user turns": "uu uuau",
    "the assistant first": "au sau cru Uau",
    "no user turn": "a sa",
    "the assistant twice, or last": "uaau uacra ua uc",
    "an empty assistant turn": "ueu ue uhu",
    "a user turn after a result": "ucru",
    "a call that was cut short": "uxru uxu",
    "parallel calls with no ids": "uPRR uPRRau",
    "unanswered calls": "ucu upu upr upru up",
    "text beside calls": "utr utrau uTr uTrau uTrTr utrtrautr",
    "a result with no call": "r ur uar ucur",
}
_random = random.Random(0)
_STEPS = ["s", "u", "u", "a", "a", "e", "h", "cr", "prr", "tr", "Tr", "PRR", "x", "p", "r", "pr"]
SHAPES["random"] = " ".join("".join(_random.choices(_STEPS, k=6)) for _ in range(12))

# These read a text to speak, or one to translate with its languages, and no chat.
NOT_CHATS = re.compile("-tts$|translategemma")
GPT_OSS, GEMMA, QWEN = "openai-gpt-oss-120b", "google-gemma-4-31B-it", "Qwen-Qwen3-0.6B"
LLAMA, NEMO = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
HERMES = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
COMMAND_R = "CohereForAI-c4ai-command-r-plus-tool_use"


def chat_templates():
    names = [name for name in TEMPLATES() if not NOT_CHATS.search(name)]
    assert len(names) > 70
    return names


def faults(chat):
    for case, shapes in SHAPES.items():
        for shape, declared in ((each, t) for each in shapes.split() for t in (None, tools())):
            prompt, words = rendered(chat, shape, tools=declared), history(shape)[1]
            is_whole = all(
                re.findall(rf"{stem}\d+", prompt) == [w for w in words if w.startswith(stem)]
                for stem in ("Word", "Also")
            )
            if not is_whole or ("Finds the weather." in prompt) != bool(declared):
                yield case, shape, bool(declared)


@pytest.mark.parametrize("name", [GPT_OSS, GEMMA, LLAMA, NEMO, "HuggingFaceTB-SmolLM3-3B"])
@pytest.mark.heavy
def test_nothing_is_lost_under_the_strictest_templates(name):
    assert list(faults(real(name))) == []


@pytest.mark.heavy
@pytest.mark.parametrize("native", [True, False], ids=["its own tools", "generic tools"])
def test_nothing_is_lost_under_any_template(native):
    assert [(n, fault) for n in chat_templates() for fault in faults(real(n, native))] == []


@pytest.mark.heavy
def test_nothing_is_lost_under_the_template_that_smollm3_comes_with():
    """It lists tools, and writes results but no calls."""
    path = Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"))
    chat = chat_format(path.read_text(encoding="utf-8"))
    assert list(faults(chat)) == []
    prompt = rendered(chat, "ucr", tools=tools())
    assert "</tool_call><|im_end|>\n<|im_start|>user\nWord003<|im_end|>" in prompt
    assert "You can call these functions" not in prompt


@pytest.mark.heavy
def test_a_template_that_is_not_for_chats_refuses_them():
    for name in filter(NOT_CHATS.search, TEMPLATES()):
        with pytest.raises(GatewayError, match="template refused"):
            rendered(real(name), "su")


def of_transformers(name, shape, **options):
    roles = [{"role": each.role, "content": each.text} for each in history(shape)[0]]
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    try:
        return render_jinja_template([roles], chat_template=TEMPLATES()[name], **tokens, **options)[
            0
        ][0]
    except Exception:
        return None


@pytest.mark.heavy
@pytest.mark.parametrize("shape", ["u", "suau"])
def test_an_ordinary_chat_is_what_transformers_makes_of_it(shape):
    expected = {n: of_transformers(n, shape, add_generation_prompt=True) for n in chat_templates()}
    differ = [
        name for name, text in expected.items() if text and rendered(real(name), shape) != text
    ]
    # Its template moves the system message to the last turn, and drops it after a result.
    assert differ == ([NEMO] if shape == "suau" else [])
    assert sum(map(bool, expected.values())) > 65


@pytest.mark.heavy
def test_the_last_message_is_left_open_as_transformers_leaves_it():
    compared = 0
    for name in chat_templates():
        prompt = rendered(real(name), "uaua", continue_last=True)
        expected = of_transformers(name, "uaua", continue_final_message=True)
        assert (prompt[-7:], prompt) == ("Word003", expected or prompt), name
        compared += bool(expected)
    assert compared > 65


@pytest.mark.parametrize(
    ("name", "text", "ending"),
    [
        (QWEN, "It is ", "assistant\n<think>\n\n</think>\n\nIt is "),
        (QWEN, "<think>\nHm\n</think>\n\nSo", "assistant\n<think>\nHm\n</think>\n\nSo"),
        (LLAMA, "It is ", "assistant<|end_header_id|>\n\nIt is"),
        (GPT_OSS, "", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_reply_can_be_begun_for_the_model(name, text, ending):
    messages = [Message("user", [Text("Hi")]), Message("assistant", [Text(text)])]
    assert real(name).render(messages, {}, continue_last=True).endswith(ending)
    with pytest.raises(GatewayError, match="no tool calls"):
        rendered(real(name), "ut", continue_last=True)


@pytest.mark.heavy
def test_a_late_system_message_changes_nothing_before_it():
    for name in chat_templates():
        without, late = (rendered(real(name), shape) for shape in ("suau", "suasu"))
        assert late.partition("Word002")[0] == without.partition("Word002")[0], name


@pytest.mark.heavy
def test_a_template_that_knows_tools_writes_them_itself():
    for name in (each for each in chat_templates() if re.search(r"\btools\b", TEMPLATES()[each])):
        prompt = rendered(real(name), "ucr", tools=tools())
        assert not re.search("You can call these functions|<tool_response name=", prompt), name


def test_calls_and_results_stay_paired():
    assert re.findall(r"Word\d+|Also\d+|no result", rendered(real(LLAMA), "uPRRpru")) == [
        *("Word000", "Word003", "Word005", "Also004", "Word006"),
        *("Word009", "Word011", "Also010", "no result", "Word012"),
    ]
    calls = [ToolCall(None, name, {}) for name in ("first", "second")]
    messages = [
        Message("user"),
        Message("assistant", calls),
        Message("tool", [Text("B")], "second"),
    ]
    prompt = real(GEMMA).render(messages, {})
    assert re.findall(r'response:(\w+){value:<\|"\|>(.*?)<', prompt) == [
        ("first", "(no result)"),
        ("second", "B"),
    ]


def test_text_beside_calls_stands_where_the_model_wrote_it():
    assert "model\nWord001<|tool_call>call:get{" in rendered(real(GEMMA), "utr")
    assert 'assistant\nWord001\n<tool_call>\n{"name": "get"' in rendered(real(HERMES), "utr")
    assert '[/INST]Word001[TOOL_CALLS][{"name": "get"' in rendered(real(NEMO), "utr")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (QWEN, "<think>\nHm.\n</think>"),
        (GPT_OSS, "<|channel|>analysis<|message|>Hm.<|end|>"),
        (GEMMA, "<|channel>thought\nHm.\n<channel|>"),
        ("LFM2.5-8B-A1B", "<think>Hm.</think>"),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]"),
    ],
)
def test_past_reasoning_goes_back_under_the_name_that_the_template_reads(name, written):
    for thought in (Reasoning("Hm."), Text("<think>\nHm.\n</think>\n\n")):
        messages, _ = history("ucr")
        messages[1].parts.insert(0, thought)
        assert written in real(name).render(messages, {}, tools=tools())


AWKWARD = {
    "type": "object",
    "properties": {
        "maybe": {"type": ["string", "null"]},
        "either": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "type": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
        "anything": True,
    },
    "required": ["maybe", "unlisted"],
    "$defs": {"Row": {"type": "object", "additionalProperties": True}},
}


def test_hermes_is_shown_a_type_that_may_be_null():
    parameters = {"type": "object", "properties": {"city": {"type": ["string", "null"]}}}
    prompt = rendered(real(HERMES), "u", tools=tools(parameters))
    assert "get(city: str)" in prompt
    assert f'"parameters": {json.dumps(parameters)}' in prompt


@pytest.mark.heavy
def test_no_schema_fails_a_template():
    for name in chat_templates():
        prompt = rendered(real(name), "ucr", tools=tools(AWKWARD))
        assert all(key in prompt for key in ("maybe", "either", "level")), name
        assert "Finds the weather." in rendered(real(name), "u", tools=tools({"type": "object"}))


def test_a_template_that_reads_only_lists_of_parts_gets_them():
    source = "{% for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}"
    assert rendered(chat_format(source), "sua") == "[Word000][Word001][Word002]"


def test_the_template_for_tools_is_used_only_with_tools():
    chat = chat_format(TEMPLATE, tool_source=TEMPLATES()[COMMAND_R])
    assert "def get(city" in rendered(chat, "ucr", tools=tools())
    assert rendered(chat, "u") == "<|im_start|>user\nWord000<|im_end|>\n<|im_start|>assistant\n"


def test_templates_are_found_wherever_transformers_has_kept_them(tmp_path):
    def templates(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return Checkpoint(tmp_path).chat_templates

    named = [{"name": "default", "template": "B"}, {"name": "tool_use", "template": "C"}]
    assert templates("config.json", {}) == {}
    assert templates("chat_template.json", {"chat_template": "A"}) == {"default": "A"}
    assert [*templates("tokenizer_config.json", {"chat_template": named}).values()] == ["B", "C"]
    assert templates("chat_template.jinja", "D") == {"default": "D", "tool_use": "C"}
    assert templates("additional_chat_templates/tool_use.jinja", "E")["tool_use"] == "E"


@pytest.mark.heavy
def test_a_conversion_keeps_the_template_for_tools_and_a_setting_replaces_both(tmp_path):
    tiny.save_model(folder := tmp_path / "model", "qwen3")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES()[HERMES])
    info = loader.load(ModelSpec(source=str(folder)), tmp_path).info

    def prompt(**settings):
        chat = ServedModel("a", ModelSettings(source="a/b", **settings), None, info).chat
        return unescape(chat.render(history("u")[0], {}, tools=tools()))

    assert "function calling AI model" in prompt()
    assert "function calling AI model" not in prompt(chat_template=TEMPLATE)


@pytest.mark.parametrize("name", [QWEN, GPT_OSS, GEMMA])
def test_a_past_reply_that_mentions_the_closer_keeps_its_start(name):
    reply = 'First use text.split("</think>")[-1], then strip it.'
    chat = real(name)
    messages = [
        Message(role, [Text(text)])
        for role, text in [("user", "How?"), ("assistant", reply), ("user", "Ok")]
    ]
    assert reply in unescape(chat.render(messages, {}))
