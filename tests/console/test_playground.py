"""The chat page, in Chromium."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from random import Random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.accounts import ADMIN
from tests.support.console import (
    MARKUP,
    choose_model,
    last_reply,
    load,
    press,
    send,
    wait_until_fresh,
)
from tests.support.scripted import say

pytestmark = pytest.mark.heavy

HAND_OVER = """(target, [type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${type}.png`, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""


def set_schema(page, schema):
    if not (field := page.get_by_label("JSON Schema")).is_visible():
        page.get_by_text("Structured output").click()
    field.fill(json.dumps(schema))


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def attach(page, name, data):
    page.set_input_files("#files", {"name": name, "mimeType": "image/png", "buffer": data})


def test_a_chat_streams_under_its_settings_and_shows_its_speed_cache_and_prompt(varied, visit):
    load(varied, "real")
    page = visit(varied, "playground", ADMIN)
    choose_model(page, "real")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("20")
    send(page, "What is the capital of France?")
    expect(last_reply(page)).to_contain_text(re.compile(r"Paris.* tokens/s", re.DOTALL))
    set_schema(page, {"enum": ["Rome"]})
    send(page, "And of Italy?")
    expect(last_reply(page)).to_contain_text(re.compile(r'"Rome".* [1-9]\d* of \d+ prompt tokens'))

    first = page.locator(".assistant").first
    billed = re.search(r"of (\d+) prompt", first.text_content())[1]
    press(first, "View prompt")
    expect(page.get_by_role("dialog")).to_contain_text(f"{billed} tokens, made again")
    prompt = page.locator("#prompt-dialog pre").text_content()
    assert prompt.startswith("<|im_start|>system\n")
    assert prompt.endswith("capital of France?<|im_end|>\n<|im_start|>assistant\n")


def test_thinking_is_folded_markup_stays_text_and_stop_ends_the_work(varied, visit):
    page = visit(varied, "playground", ADMIN)
    expect(page.get_by_label("Thinking")).to_be_hidden()
    choose_model(page, "thinker")
    page.get_by_label("Thinking").select_option("high")
    with page.expect_response("**/chat/completions") as sent:
        send(page, MARKUP + say(f"<think>{MARKUP}</think>{MARKUP}" + "x" * 1200, 0.05))
    assert sent.value.request.post_data_json["reasoning_effort"] == "high"
    expect(page.locator(".assistant .text")).to_contain_text(MARKUP)
    expect(thought := page.locator(".thought")).to_be_hidden()
    page.locator(".thinking summary").click()
    press(page, "Stop")
    expect(last_reply(page)).to_contain_text("Stopped")
    expect(thought).to_be_visible()
    expect(thought).to_have_text(MARKUP)
    assert varied.record(sent.value.headers["x-request-id"])["outcome"] == "cancelled"


def test_a_message_that_was_stopped_before_any_reply_is_still_sent(script, visit):
    page = visit(script, "playground")
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    send(page, "First")
    page.keyboard.press("Escape")
    expect(last_reply(page)).to_contain_text("Stopped")
    for route in held:
        route.abort()
    page.unroute_all()
    sent = send(page, say("Both"))["messages"]
    expect(last_reply(page).locator(".text")).to_have_text("Both")
    assert [each["content"] for each in sent] == page.locator(".user .text").all_text_contents()
    assert len(sent) == 2


def test_a_failure_loses_neither_the_message_nor_what_had_come(script, visit):
    page = visit(script, "playground")
    for text, cause in [("x" * 5000, "too long"), (say("☹"), "the device fell over")]:
        send(page, text)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_label("Message")).to_have_value(text)
    first = send(page, say("So far☹", 0.05))
    expect(last_reply(page).get_by_role("alert")).to_contain_text("the device fell over")
    expect(last_reply(page).locator(".text")).to_have_text("So far")
    with page.expect_request("**/chat/completions") as again:
        press(page, "Try again")
    assert again.value.post_data_json == first
    assert send(page, say("ok"))["messages"][1] == {"role": "assistant", "content": "So far"}


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(varied, visit):
    page = visit(varied, "playground", ADMIN)
    choose_model(page, "tuned")
    page.get_by_label("System prompt").fill("Be brief.")
    send(page, asked := say("So far" + "." * 1000, 0.1))
    expect(page.locator(".assistant .text")).to_contain_text("So far")
    page.get_by_label("Message").fill("A draft")
    page.reload()
    wait_until_fresh(page)
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.locator("#model-facts")).to_contain_text("An adapter of script")
    expect(last_reply(page)).to_contain_text("Stopped by a reload")
    press(page, "New chat")
    expect(page.locator(".message")).to_have_count(0)
    press(page, "Undo")
    shown = page.locator(".assistant .text").text_content()
    sent = send(page, say("ok"))
    assert sent["model"] == "tuned"
    assert [each["content"] for each in sent["messages"]] == ["Be brief.", asked, shown, say("ok")]
    assert shown.startswith("So far")


def test_what_a_schema_does_not_enforce_is_said(script, visit):
    page = visit(script, "playground")
    for schema, reply, words in [
        ({"type": "array", "uniqueItems": True}, "[1, 1]", "Not enforced: uniqueItems."),
        ({"type": "string", "pattern": "^(?=.*a)"}, '"b"', "Not enforced: pattern."),
        ({"type": "string", "pattern": "([a-z"}, '"1"', "([a-z is not a valid regular"),
        ({"items": {"maxLenght": 1}}, '["ab"]', "Did you mean “maxLength”?"),
    ]:
        set_schema(page, schema)
        send(page, say(reply))
        expect(last_reply(page).locator(".notice")).to_contain_text(words)
    expect(page.locator("#schema-slips")).to_contain_text("“maxLenght” is not a keyword")

    # A property's name is no keyword.
    schema = {"type": "object", "properties": {"tpye": {"const": 1}}, "required": ["tpye"]}
    named = {"name": "a", "schema": schema}
    for wrapper in (named, {"type": "json_schema", "json_schema": named}):
        set_schema(page, wrapper)
        assert send(page, say("No"))["response_format"]["json_schema"] == named
        expect(last_reply(page).locator(".text")).to_have_text('{"tpye": 1}')
        expect(last_reply(page).locator(".notice")).to_be_empty()


def test_a_tool_call_takes_a_typed_result(script, visit):
    page = visit(script, "playground")
    page.get_by_text("Tools", exact=True).click()
    press(page, "Add an example")
    page.locator("[name=tool_choice]").select_option("required")
    call = (
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{MARKUP}"}}}}\n</tool_call>'
    )
    assert send(page, say(call))["tool_choice"] == "required"
    expect(last_reply(page).locator(".call pre")).to_contain_text(MARKUP)
    (result := page.get_by_label("Result of get_weather")).fill(say("Rain."))
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Send results")
    expect(last_reply(page).locator(".text")).to_have_text("Rain.")
    expect(result).not_to_be_editable()
    _, called, answered = sent.value.post_data_json["messages"]
    assert answered["tool_call_id"] == called["tool_calls"][0]["id"]


def test_an_upstream_chats_and_an_embedder_is_not_offered(varied, visit):
    load(varied, "embed")
    page = visit(varied, "playground", ADMIN)
    offered = page.locator("#chat-settings [name=model] option").all_text_contents()
    assert sorted(offered) == ["real", "remote", "script", "thinker", "tuned"]
    choose_model(page, "remote")
    set_schema(page, {"type": "string"})
    send(page, say('"far"'))
    expect(reply := last_reply(page)).to_contain_text(re.compile(r'"far".*remote · \d tokens'))
    expect(reply.locator(".notice")).to_contain_text("does not say what it enforces")
    expect(reply.get_by_text("View prompt")).to_have_count(0)


def test_images_are_pasted_dropped_and_picked_and_reach_the_model(varied, visit):
    page = visit(varied, "playground", ADMIN)
    red, green, blue = (png(Image.new("RGB", (8, 8), each)) for each in ("red", "lime", "blue"))
    message, attached = page.get_by_label("Message"), page.locator("#attachments img")
    message.evaluate(HAND_OVER, ["paste", list(red)])
    expect(page.get_by_role("alert")).to_contain_text("cannot see images")
    choose_model(page, "thinker")
    attach(page, "broken.png", b"no picture")
    expect(page.get_by_role("alert")).to_contain_text("broken.png is not an image")
    attach(page, "green.png", green)
    expect(attached).to_have_count(1)
    message.evaluate(HAND_OVER, ["paste", list(red)])
    expect(attached).to_have_count(2)
    page.locator("#messages").evaluate(HAND_OVER, ["drop", list(blue)])
    expect(attached).to_have_count(3)
    press(page, "Remove green.png")
    send(page, "[echo]")
    expect(last_reply(page).locator(".text")).to_have_text("#ff0000 #0000ff")
    page.reload()
    expect(page.locator(".user img")).to_have_count(2)
    press(page, "View prompt")
    expect(page.locator("#prompt-dialog pre")).to_contain_text("<img>[8 image tokens]</img>")


def test_a_photograph_is_shrunk_and_a_chat_too_large_to_keep_says_so(varied, visit):
    page = visit(varied, "playground", ADMIN)
    choose_model(page, "thinker")
    page.get_by_label("Message").fill("A draft")
    attach(page, "wide.png", png(Image.frombytes("RGB", (4096, 100), Random(0).randbytes(1228800))))
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 2048)
    noise = png(Image.frombytes("RGB", (560, 560), Random(0).randbytes(940800)))
    for number in range(5):
        attach(page, f"{number}.png", noise)
    expect(page.locator("#chat-unsaved")).to_contain_text("A reload would lose its images")
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("A draft")


def test_the_code_that_is_shown_makes_the_same_request_and_asks_for_the_key(varied, visit):
    if not shutil.which("curl"):
        pytest.skip("needs the program curl")
    page, awkward = visit(varied, "playground", ADMIN), 'it\'s $(exit) `x` \\n "é" true\nJSON\n'
    page.get_by_label("Message").fill(awkward)
    set_schema(page, {"const": [awkward, None, True]})
    press(page, "View code")
    expect(page.get_by_role("dialog").get_by_text("export HEARTHGATE_API_KEY=")).to_be_visible()

    def run(language, program, key):
        page.get_by_label("Language").select_option(language)
        code = page.locator("#code-dialog pre").text_content()
        assert ADMIN not in code
        variables = os.environ | {"HEARTHGATE_API_KEY": key}
        return subprocess.run([program, "-c", code], text=True, env=variables, capture_output=True)

    assert "HEARTHGATE_API_KEY: set it to your key" in run("curl", "sh", "").stderr
    by_curl = json.loads(run("curl", "sh", ADMIN).stdout)["choices"][0]["message"]["content"]
    by_python = run("python", sys.executable, ADMIN).stdout
    assert json.loads(by_curl) == json.loads(by_python) == [awkward, None, True]
