"""canitoolcall's recorded outputs, whole and streamed, judged by its own checks."""

from collections import Counter

import pytest
from canitoolcall.adapters.base import ReplayInput
from canitoolcall.adapters.worker import replay
from canitoolcall.checks import case_status, run_checks
from canitoolcall.chunking import DEFAULT_STRATEGIES
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation

from tests.support.recorded import HearthgateAdapter, model_of

pytestmark = pytest.mark.heavy

_UNCLOSED = "a value has no closing tag"
FAILURES = {
    "deepseek/vllm-v3-malformed-missing-brace": "the call is sent before its JSON proves broken",
    "glm/glm47-missing-last-close-arg-value": _UNCLOSED,
    "qwen3-xml/vllm-coder-missing-close-parameter": _UNCLOSED,
    "qwen3-xml/bug-missing-close-parameter-before-function": _UNCLOSED,
    "kimi/k2i-vllm-noise-between-markers": "there are stray words between two markers",
    "kimi/k2i-vllm-empty-tool-section": "a section of calls is empty",
    "kimi/k3-control-marker-text-in-value": "a value spells its own closing tokens",
}
# Outputs that are read rightly, and that a grammar would have prevented.
FORBIDDEN = {
    "gpt-oss/vllm-sequential-calls": "it goes on after the token that ends a reply",
    "gpt-oss/vllm-call-then-final": "it goes on after the token that ends a reply",
    "gpt-oss/llamacpp-builtin-python-recipient": "it calls a tool that was not offered",
    "llama/l3-marker-in-arguments": "it spells a turn's control tokens, which become tokens here",
    "kimi/k3-vllm-call-thinking-disabled": "it gives an argument to a tool that has none",
}


def test_the_fixtures_pass():
    adapter, families, statuses, failures = HearthgateAdapter(), load_families(), Counter(), {}
    for fixture in load_fixtures():
        family = families[fixture.family]
        seen = Observation.from_dict(replay(adapter, fixture, family, DEFAULT_STRATEGIES))
        rows = run_checks(fixture, family, seen)
        status, calls = case_status(rows).value, fixture.expected and fixture.expected.tool_calls
        # As OpenAI does, we send what there is of a call that the token limit cut, with `length`.
        if fixture.truncated and len(seen.nonstream.tool_calls) > len(calls or ()):
            status = "left out"
            assert all(each == seen.nonstream for each in seen.streams.values())
        elif status not in ("pass", "soft_pass"):
            failures[fixture.id] = next(row.detail for row in rows if row.detail)
        statuses[status] += 1
    print(statuses)
    assert failures.keys() == FAILURES.keys(), failures
    assert len(failures) <= 0.05 * (statuses.total() - statuses["left out"])


def test_the_grammar_allows_what_the_models_wrote():
    adapter, families, refused = HearthgateAdapter(), load_families(), {}
    for fixture in load_fixtures():
        if fixture.expected and fixture.tools and not (fixture.truncated or fixture.id in FAILURES):
            raw = ReplayInput.from_fixture(fixture, families[fixture.family])
            if refusal := model_of(raw).refusal(adapter.plan(raw, fixture.tools), raw.text):
                refused[fixture.id] = refusal
    assert refused.keys() == FORBIDDEN.keys(), refused
