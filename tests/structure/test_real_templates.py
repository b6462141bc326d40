"""What each of llama.cpp's real templates writes must pass our grammar and parse back."""

import json
import re
from contextlib import suppress
from functools import cache

import pytest
from jinja2.sandbox import SandboxedEnvironment

from gateway.chat.conversation import Message, Reasoning, Text, ToolCall, ToolChoice
from gateway.chat.formats.samples import shared_start
from gateway.constraints.answer import OutputFormat
from tests.support import llama_source
from tests.support.replies import END, Model

pytestmark = pytest.mark.heavy
templates = cache(llama_source.templates)

CANNOT = {
    "fireworks-ai-llama-3-firefunction-v2": "it takes its tools in a variable of its own",
    "meetkai-functionary-medium-v3.2": "its calls have no marker, and it takes no objects",
    "Qwen3-ASR": "it keeps a recording's language where others keep a thought",
}
FAMILIES = {
    "hermes": "Qwen-Qwen3-0.6B ibm-granite-granite-4.1 Qwen-Qwen2.5-7B-Instruct",
    "qwen_xml": "Qwen3-Coder Qwen3.5-4B NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 LFM3",
    "harmony": "openai-gpt-oss-120b",
    "gemma4": "google-gemma-4-31B-it",
    "glm": "GLM-4.6 GLM-4.7-Flash",
    "deepseek_v31": "deepseek-ai-DeepSeek-V3.1",
    "deepseek_v32": "deepseek-ai-DeepSeek-V3.2",
    "deepseek_v4": "deepseek-ai-DeepSeek-V4",
    "kimi_k2": "moonshotai-Kimi-K2 Kimi-K2-Thinking",
    "kimi_k3": "Kimi-K3",
    "minimax_m2": "MiniMax-M2",
    "minimax_m3": "MiniMax-M3",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistral_args": "unsloth-mistral-Devstral-Small-2507 Mistral-Small-3.2-24B-Instruct-2506",
    "nemotron": "NVIDIA-Nemotron-Nano-v2",
    "granite3": "ibm-granite-granite-3.3-2B-Instruct",
    "lfm2": "LFM2-8B-A1B LFM2.5-8B-A1B",
    "muse": "muse-glimmer muse-spark",
    "inkling": "thinkingmachines-Inkling thinkingmachines-Inkling-2-Small",
    "derived": "Apertus-8B-Instruct ByteDance-Seed-OSS MiniMax-M1 tencent-Hy3 IFM-K2-Horizon",
    "generic": "google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct",
}
NAMED = [name for form, names in FAMILIES.items() if form != "generic" for name in names.split()]
# The tokens at which these models stop, which the parser is never shown.
ENDS = re.compile(
    "|".join(
        map(
            re.escape,
            [
                "<|im_end|>",
                "<|eot_id|>",
                "<|eom_id|>",
                "<|eot|>",
                "<|call|>",
                "<|return|>",
                "<|calls|>",
                "<turn|>",
                "</s>",
                "<|tool_response>",
                "<｜end▁of▁sentence｜>",
                "[e~[",
                "<seed:eos>",
                "<|END_OF_TURN_TOKEN|>",
                "<sep>",
                "<|end_of_text|>",
                "<|ifm|im_end|>",
                "<|end_of_msg|>",
                "<end_of_sentence>",
                "<SPECIAL_12>",
                "<|role_end|>",
                "</assistant>",
                "<｜hy_eos:opensource｜>",
                "<|content_model_end_sampling|>",
                "<|message_sep|>",
                "<|observation|>",
                "<|assistant_end|>",
                "<|START_OF_TURN_TOKEN|>",
            ],
        )
    )
    + rf"|{re.escape(END)}|\n<\|end\|>"
)

QUESTION, THOUGHT, ANSWER = "Plan my trip.", "Two things to look up.", "Go in May."
TRIP = {"city": "Zürich", "days": 3, "stops": ["Zug", "Bern"], "who": {"age": 7, "child": True}}
CALLS = [("plan", TRIP), ("plan_time", {"zone": "CET"})]


def tool(name, **properties):
    described = {key: schema | {"description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[-1:]}
    function = {"name": name, "description": "Helps travellers.", "parameters": parameters}
    return {"type": "function", "function": function}


WHO = {"type": "object", "properties": {"age": {"type": "integer"}, "child": {"type": "boolean"}}}
# The arguments are written in another order than this.
TOOLS = [
    tool(
        "plan",
        who=WHO | {"additionalProperties": False},
        stops={"type": "array", "items": {"type": "string"}},
        days={"type": "integer"},
        city={"type": "string"},
    ),
    tool("plan_time", zone={"type": "string"}),
]


@cache
def model(name):
    return Model(templates()[name])


@cache
def renderer(name):
    """Not the gateway's, so that a template which it cannot render is still counted."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda v, ensure_ascii=False, **o: json.dumps(
        v, ensure_ascii=False, default=list, **o
    )
    environment.globals["strftime_now"] = lambda _: "today"
    source = re.sub(r"{%-? *(end)?generation *-?%}", "", templates()[name])
    return environment.from_string(source).render


def written(name, plan, message, last_word):
    """What the model writes for the template's history to hold `message`, or None."""
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant"} | thought | message]
    variables = model(name).reply.effort.variables("high", {})
    variables |= {"bos_token": "", "eos_token": END, "add_generation_prompt": False}
    text = ""
    with suppress(Exception):
        text = renderer(name)(messages=messages, tools=TOOLS, **variables)
    text, prompt = text.partition(QUESTION)[2], plan.prompt.partition(QUESTION)[2]
    if last_word not in text:
        return None
    end = ENDS.search(text, text.index(last_word))
    text, style = text[: end and end.start()], plan.shape.thinking
    if THOUGHT in text and plan.shape.thinking_state == "open":
        return text[text.index(THOUGHT) :]
    shared = shared_start(text, prompt)
    text = text[len(re.sub("<[^<>]*$", "", shared)) :].removeprefix("<|CHATBOT_TOKEN|>")
    if plan.shape.thinking_state != "open":
        return text
    # The prompt opens a thought, and the history leaves it out.
    header = prompt.rpartition(style.opener)[0].strip().splitlines()[-1]
    return style.closer + text.rpartition(style.closer)[2].rpartition(header)[2]


def ask(name, **fields):
    messages = [Message("user", [Text(QUESTION)])]
    return model(name).plan(TOOLS, messages, **{"reasoning_effort": "high"} | fields)


def as_text(arguments):
    return json.dumps(arguments, ensure_ascii=False)


def written_calls(name, plan):
    for count, content, encode in ((2, "", dict), (1, "", dict), (2, None, as_text)):
        made = [
            {"id": f"abcde123{at}", "type": "function", "function": {"name": n, "arguments": a}}
            for at, (n, a) in enumerate((n, encode(a)) for n, a in CALLS[:count])
        ]
        message = {"content": content, "tool_calls": made}
        if text := written(name, plan, message, ["Zürich", "CET"][count - 1]):
            return text, CALLS[:count]
    return None, None


def fault(name):
    """What goes wrong with a template, "" if nothing does, and None if it teaches nothing."""
    teaches_calls = "tool_calls" in templates()[name]
    try:
        plan = ask(name)
    except Exception as error:
        return str(error) if teaches_calls else None
    answer = written(name, plan, {"content": ANSWER}, ANSWER)
    cases = [(answer, ANSWER, [])] if THOUGHT in (answer or "") else []
    if teaches_calls:
        text, calls = written_calls(name, plan)
        if not text:
            return "it writes no call"
        cases.append((text, "", calls))
    for text, content, calls in cases:
        reply = model(name).read(plan, text)
        expected = THOUGHT * (THOUGHT in text), content, calls
        if (reply.reasoning, reply.content.strip(), reply.calls) != expected:
            return f"{text!r} is read as {reply}"
        if refusal := model(name).refusal(plan, text):
            return f"{text!r} is refused: {refusal}"
    return "" if cases else None


def test_the_calls_and_thoughts_that_templates_write_pass_the_grammar_and_parse_back():
    teaching = {name: found for name in templates() if (found := fault(name)) is not None}
    faults = {name: found for name, found in teaching.items() if found}
    print(f"{len(teaching) - len(faults)} of {len(teaching)} templates")
    assert faults.keys() == CANNOT.keys(), json.dumps(faults, indent=1, ensure_ascii=False)
    assert len(faults) <= 0.05 * len(teaching)


def test_each_family_is_recognised():
    expected = {name: form for form, names in FAMILIES.items() for name in names.split()}
    assert {name: model(name).reply.tool_format.name for name in expected} == expected


@pytest.mark.parametrize("name", NAMED)
def test_a_closed_thought_leads_to_an_answer_under_a_schema_or_to_a_forced_call(name):
    def thought(plan):
        style, state = plan.shape.thinking, plan.shape.thinking_state
        opener = {"open": "", "may": style.opener}.get(state)
        return "" if opener is None else f"{opener}Hm.{style.closer}{style.gap}"

    plan = ask(name, output=OutputFormat("json", WHO, "response_format"))
    text = thought(plan) + '{"age": 7}'
    assert model(name).refusal(plan, text) is None
    assert model(name).refusal(plan, thought(plan) + "Seven")
    assert model(name).read(plan, text).parts == ("Hm." * bool(thought(plan)), '{"age": 7}', [])

    plan = ask(name, tool_choice=ToolChoice("named", ["plan"]))
    form = plan.shape.tool_format
    leaving = f"{form.text_closer}{form.separator or ''}" if form.text_closer else ""
    text = thought(plan) + leaving + form.spell(CALLS[:1])
    assert model(name).refusal(plan, text) is None
    assert model(name).refusal(plan, thought(plan) + "No.")
    assert model(name).read(plan, text).calls == CALLS[:1]


@pytest.mark.parametrize("name", NAMED)
def test_tools_and_past_calls_reach_the_prompt(name):
    turn = Message("assistant", [Reasoning(""), ToolCall("a", "plan", TRIP)])
    result = Message("tool", [Text("Sunny")], call_id="a")
    plan = model(name).plan(TOOLS, [Message("user", [Text(QUESTION)]), turn, result])
    assert all(word in plan.prompt for word in ("Helps travellers.", "Zürich", "Sunny"))
    assert not plan.shape.continues


@pytest.mark.parametrize(
    ("name", "effort", "state", "words"),
    [
        ("Qwen-Qwen3-0.6B", "none", "closed", "<think>\n\n</think>"),
        ("Qwen3.5-4B", "low", "open", "<think>"),
        ("openai-gpt-oss-120b", "none", "may", "Reasoning: low"),
        ("openai-gpt-oss-120b", "xhigh", "may", "Reasoning: high"),
        ("google-gemma-4-31B-it", "low", "may", "<|think|>"),
        ("google-gemma-4-31B-it", "none", "closed", "<channel|>"),
        ("deepseek-ai-DeepSeek-V4", "xhigh", "open", "Absolute maximum"),
        ("Kimi-K3", "medium", "open", "thinking_effort=high"),
        ("Kimi-K3", "none", "closed", "<|open|>response"),
        ("MiniMax-M2", "none", "closed", "</think>"),
        ("MiniMax-M3", "none", "closed", "</mm:think>"),
        ("MiniMax-M3", "high", "open", "<mm:think>"),
        ("NVIDIA-Nemotron-Nano-v2", "none", "closed", "</think>"),
        ("ibm-granite-granite-3.3-2B-Instruct", "high", "may", "<response>"),
        ("ByteDance-Seed-OSS", "none", "closed", "thinking budget is 0"),
        ("tencent-Hy3", "none", "closed", "no_think"),
        ("tencent-Hy3", "medium", "open", "reasoning_effort:high"),
        ("IFM-K2-Horizon", "minimal", "open", "<ifm|think_faster>"),
        ("muse-glimmer", "low", "may", "Reasoning strength: low"),
        ("muse-spark", "max", "may", "Reasoning strength: 256"),
        ("thinkingmachines-Inkling", "xhigh", "may", "level: 0.99"),
    ],
)
def test_reasoning_effort_sets_the_familys_own_switch(name, effort, state, words):
    plan = model(name).plan(reasoning_effort=effort)
    assert (plan.shape.thinking_state, words in plan.prompt) == (state, True), plan.prompt
