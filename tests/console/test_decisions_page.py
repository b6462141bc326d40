"""The decisions page, in Chromium."""

import json
import re
from threading import Timer

import pytest
from playwright.sync_api import expect

from tests.support import scripted
from tests.support.accounts import ADMIN
from tests.support.console import MARKUP, choose_model, figure, load, press, wait_until_fresh
from tests.support.scripted import say
from tests.support.server import serving

pytestmark = pytest.mark.heavy

SCHEMA, TEXT = "#decision-form [name=schema]", "#decision-form [name=input]"


def compare(page, schema, text):
    """Returns the body of the written side's request."""
    page.locator(SCHEMA).fill(json.dumps(schema))
    page.locator(TEXT).fill(text)
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Compare")
    expect(page.locator("#verdict strong")).to_be_visible()
    return sent.value.post_data_json


def choose_preset(page, words):
    label = page.locator("#preset option", has_text=words).text_content()
    page.get_by_label("Preset").select_option(label=label)


def test_a_preset_is_compared_with_constrained_json(varied, visit):
    load(varied, "real")
    page = visit(varied, "decisions", ADMIN)
    expect(page.locator("#skipped")).to_contain_text("broken.json: it is not valid JSON")
    assert "remote" not in page.locator("#decision-form [name=model] option").all_text_contents()
    choose_model(page, "real")
    for words, count in [("28 fields", 28), ("255 choices", 1), ("review", 5)]:
        choose_preset(page, words)
        schema = json.loads(page.locator(SCHEMA).input_value())
        assert len(schema["properties"]) == count
    page.get_by_label("Compare with").select_option("constrained")
    press(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"\d× (faster|slower)|same speed"))
    assert page.locator(".answer h3").all_text_contents() == list(schema["properties"])
    assert list(json.loads(page.locator("#written pre").text_content())) == [*schema["properties"]]
    for pane in (page.locator("#written"), page.locator("#scored")):
        expect(figure(pane, "Valid")).to_have_text("Yes")
        assert int(figure(pane, "Passes").text_content()) > 1


def test_the_comparison_finds_invalid_json_and_disagreement(script, visit):
    page = visit(script, "decisions")
    for written, valid, verdict in [
        ('{"x": "a"}', "Yes", "agree on every field"),
        ('{"x": "a", "x": "b"}', "Yes", "disagree on 1 of 1 field: x"),
        ('{"x": "a", "x": "<b>"}', "No: 1 field", "disagree"),
        ('{"x": "a", "x": 1}', "Yes", "disagree"),
        ('{"x": "a", "x": "1"}', "No: 1 field", "disagree"),
        ('{"x": "a"', "Not JSON", "No fair timingThe written reply is not JSON"),
        ('{"x": "a", "y": "' + "y" * 200, "Cut off", "No fair timing"),
    ]:
        compare(page, {"properties": {"x": {"enum": ["b", "a", 1, MARKUP]}}}, say(written))
        expect(page.locator("#verdict")).to_contain_text(verdict)
        expect(figure(page.locator("#written"), "Valid")).to_have_text(valid)
        expect(page.locator(".option.best")).to_have_text("a100.0%")


def test_a_probability_that_was_only_estimated_is_marked(script, visit):
    page, unlikely = visit(script, "decisions"), [f"other {number}" for number in range(20)]
    compare(page, {"properties": {"x": {"enum": ["a", *unlikely]}}}, say('{"x": "a"}'))
    expect(page.locator(".option.best")).to_have_text("a100.0%")
    expect(page.locator(".option", has_text="≈0.0%")).to_have_count(20)


def test_the_written_side_gets_every_description_and_room_for_long_options(varied, visit):
    page, long = visit(varied, "decisions", ADMIN), "é" * 150
    choose_model(page, "thinker")
    options = [{"const": long, "description": "The long one"}, {"$ref": "#/$defs/short"}]
    parts = {"x": {"description": "Which one?", "oneOf": options}}
    parts["short"] = {"const": "b", "description": "The short one"}
    parts["all"] = {"description": "The purpose", "properties": {"x": {"$ref": "#/$defs/x"}}}
    for rival in ("free", "constrained"):
        page.get_by_label("Compare with").select_option(rival)
        reply = f'<think></think>{{"x": "{long}"}}'
        sent = compare(page, {"$ref": "#/$defs/all", "$defs": parts}, say(reply))
        for words in ("The purpose", "Which one?", "The long one", "The short one"):
            assert words in json.dumps(sent)
        assert sent["reasoning_effort"] == "none"
        expect(figure(page.locator("#written"), "Valid")).to_have_text("Yes")


def test_loading_is_left_out_and_equal_times_are_called_equal(tmp_path, visit):
    with serving(tmp_path, scripted.config(model="preload = false")) as server:
        page = visit(server, "decisions")
        (hold := tmp_path / "hold-loading").touch()
        # By this clock the first side takes its load and a second, and the other 1.04 seconds.
        page.evaluate("() => { window.now = 0; performance.now = () => window.now }")

        def pass_time(route, extra):
            Timer(0.5, hold.unlink, [True]).start()
            response = route.fetch(timeout=0)
            loading = float(re.search(r'"load_ms":([\d.]+)', response.text())[1])
            page.evaluate("passed => { window.now += passed }", loading + extra)
            route.fulfill(response=response)

        page.route("**/v1/decisions", lambda route: pass_time(route, 1000.1))
        page.route("**/chat/completions", lambda route: pass_time(route, 1040))
        compare(page, {"properties": {"x": {"type": "boolean"}}}, say('{"x": true}'))
    expect(page.locator("#decision-notes")).to_contain_text("Loading the model took")
    expect(figure(page.locator("#scored"), "Time")).to_have_text("1.00 s")
    expect(page.locator("#verdict strong")).to_have_text("About the same speed")


def test_a_preset_clears_an_old_error_and_overwrites_nothing_that_was_typed(script, visit):
    page = visit(script, "decisions")
    chosen = page.locator("#preset option:checked")
    page.locator(SCHEMA).fill("{")
    expect(chosen).to_have_text("Your own")
    press(page, "Decide only")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    choose_preset(page, "review")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    wait_until_fresh(page)
    expect(chosen).to_contain_text("review")
    choose_preset(page, "Your own")
    expect(page.locator(SCHEMA)).to_have_value("{")
