import json

import jsonschema
import pytest

from gateway.chat.formats.hermes import HERMES
from gateway.chat.formats.registry import NATIVE_FORMATS
from tests.support.scripted import say
from tests.support.server import serving
from tests.support.templates import TEMPLATES, THINKING
from tests.support.wire import CHAT, chat, chat_stream, joined, refused, user

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "clock"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [("weather", {"city": "Rome"}), ("clock", {})]


def called(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    def model(name, settings):
        return f'[models.{name}]\nsource = "a/b"\nbackend = "scripted"\n{settings}\n'

    templates = {name: TEMPLATES[name] for name in ("qwen_xml", "llama3", "mistral_args")}
    config = "".join(
        model(name, f"chat_template = {json.dumps(source)}")
        for name, source in (templates | {"thinking": THINKING}).items()
    )
    config += model("set", 'tool_format = "mistral"\ndescribe_schema = false')
    with serving(tmp_path_factory.mktemp("formats"), config) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "name"),
    [*((n, n) for n in ("qwen_xml", "llama3", "mistral_args")), ("set", "mistral")],
)
def test_native_formats_through_the_server(formats, model, name):
    form = NATIVE_FORMATS[name]
    calls = CALLS[:1] if form.between is None else CALLS
    text = ("<|python_tag|>" if name == "llama3" else "") + form.spell(calls)
    [choice] = chat(formats, say(text), model=model, tools=TOOLS).choices
    assert (called(choice), choice.finish_reason, choice.message.content) == (
        calls,
        "tool_calls",
        None,
    )


def test_streamed_calls_come_one_at_a_time_with_id_and_name_once(script):
    chunks = chat_stream(script, say("One moment.\n" + HERMES.spell(CALLS)), tools=TOOLS)
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == ("One moment.", "tool_calls")
    lists = [c.choices[0].delta.tool_calls for c in chunks if c.choices[0].delta.tool_calls]
    assert {len(each) for each in lists} == {1}
    deltas = [each[0] for each in lists]
    assert [d.index for d in deltas] == sorted(d.index for d in deltas)
    assert len({d.id for d in deltas if d.id}) == 2
    for index, (name, arguments) in enumerate(CALLS):
        first, *rest = (d for d in deltas if d.index == index)
        assert (first.type, first.function.name) == ("function", name)
        assert not any(d.id or d.function.name for d in rest)
        assert len(rest) > 1
        assert "".join(d.function.arguments for d in rest) == json.dumps(arguments)


def test_under_auto_an_opened_call_is_held_to_the_tools(script):
    wish = say('<tool_call>\n{"name": "wipe_disk", "arguments": {"all": true}}\n</tool_call>')
    [choice] = chat(script, wish, tools=TOOLS, parallel_tool_calls=False).choices
    [(name, arguments)] = called(choice)
    assert name == "weather"
    jsonschema.validate(arguments, CITY)


def test_none_is_enforced(script):
    [choice] = chat(
        script, say(HERMES.spell(CALLS)), tools=TOOLS, tool_choice="none", max_tokens=200
    ).choices
    assert choice.message.tool_calls is None
    assert "<tool_call>" not in choice.message.content


def test_a_call_cut_by_the_limit_finishes_with_length(script):
    [choice] = chat(script, say(HERMES.spell(CALLS)), tools=TOOLS, max_tokens=50).choices
    assert choice.finish_reason == "length"
    assert '{"city": "Rome"}'.startswith(choice.message.tool_calls[0].function.arguments)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
@pytest.mark.heavy
def test_a_real_model_is_made_to_call(server, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 3}
    for each in chat(server, "What is the weather in Rome?", seed=1, **fields).choices:
        [(name, arguments)] = called(each)
        assert (each.finish_reason, name in ("weather", choice == "required" and "clock")) == (
            "tool_calls",
            True,
        )
        jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})


def test_the_older_functions_form(script):
    prompt = say(HERMES.spell(CALLS))
    [choice] = chat(script, prompt, functions=FUNCTIONS).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, call.arguments) == (
        "function_call",
        "weather",
        '{"city": "Rome"}',
    )
    chunks = chat_stream(script, prompt, functions=FUNCTIONS, function_call={"name": "clock"})
    deltas = [c.choices[0].delta.function_call for c in chunks if c.choices[0].delta.function_call]
    assert (deltas[0].name, "".join(d.arguments for d in deltas)) == ("clock", "{}")
    history = [
        *user("Hi"),
        choice.message.to_dict(),
        {"role": "function", "name": "weather", "content": say("ok")},
    ]
    assert chat(script, history, functions=FUNCTIONS).choices[0].message.content == "ok"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": TOOLS * 2}, "two named"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (
            {
                "tools": [
                    {"function": {"name": "a", "strict": True, "parameters": {"type": "string"}}}
                ]
            },
            "object",
        ),
        (
            {
                "tools": [
                    {
                        "function": {
                            "name": "a",
                            "strict": True,
                            "parameters": {"propertyNames": False},
                        }
                    }
                ]
            },
            "propertyNames",
        ),
    ],
)
def test_bad_tools_are_refused(script, fields, cause):
    assert cause in refused(script, **fields)["message"]


@pytest.mark.parametrize("name", ["qwen_xml", "llama3", "mistral_args"])
def test_arguments_out_of_order_are_kept_and_flaws_are_only_named(formats, name):
    number = {"type": "integer"}
    properties = {"offset": number, "limit": number, "mode": {"type": "string", "enum": []}}
    tools = [
        {"function": {"name": "read", "parameters": {"properties": properties, "required": None}}},
        {"function": {"name": "other", "parameters": "none"}},
    ]
    arguments = {"limit": 5, "mode": "fast", "offset": 7}
    messages = user(say(NATIVE_FORMATS[name].spell([("read", arguments)])))
    response = formats.http.post(CHAT, json={"model": name, "messages": messages, "tools": tools})
    [call] = response.json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == arguments
    assert response.headers["x-unenforced-keywords"] == "enum, parameters, required"


def test_thinking_goes_to_reasoning_content_and_is_counted(script):
    thought = "<think>\nHmm.\n</think>"
    reply = chat(script, say(f"{thought}\n\nYes"), logprobs=True)
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm.", "Yes")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(thought)
    assert "".join(entry.token for entry in choice.logprobs.content) == "Yes"
    chunks = chat_stream(script, say(f"{thought}\n\nYes"))
    reasoning = "".join(getattr(c.choices[0].delta, "reasoning_content", "") for c in chunks)
    assert (reasoning, joined(chunks)) == ("Hmm.", "Yes")
    cut = chat(script, say(thought), max_tokens=10).choices[0].message
    assert (cut.reasoning_content, cut.content) == ("Hm", "")
    assert chat(script, say("<b>")).usage.completion_tokens_details.reasoning_tokens == 0


def test_reasoning_effort_reaches_the_template_and_the_constraint_waits(formats):
    fields = {"model": "thinking", "guided_choice": ["yes", "no"], "reasoning_effort": "high"}
    # The template writes the opening tag, which the script counts as already said.
    message = chat(formats, say("<think>Maybe.</think>\n\nno"), **fields).choices[0].message
    assert (message.reasoning_content, message.content) == ("Maybe.", "no")


def test_a_setting_keeps_the_schema_out_of_the_prompt(formats):
    def count(model, **fields):
        return chat(formats, model=model, max_tokens=1, **fields).usage.prompt_tokens

    assert count("set", guided_json=CITY) == count("set")
    assert count("thinking", guided_json=CITY) > count("thinking") + len(json.dumps(CITY))
