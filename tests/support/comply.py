"""Runs llm-comply, which checks an API against its published schema, with no other host."""

from importlib.resources import files

from llm_comply.config import ComplianceConfig
from llm_comply.runner import TestRunner as Runner
from llm_comply.schema import SpecLoader
from llm_comply.tests import get_tests

_SPECS = {"open-responses": "openresponses", "openai-chat": "openai_chat", "anthropic": "anthropic"}
_ANTHROPIC = {
    "auth_header": "x-api-key",
    "use_bearer_prefix": False,
    "extra_headers": {"anthropic-version": "2023-06-01"},
}


def spec(suite):
    return SpecLoader(str(files("llm_comply") / "specs" / f"{_SPECS[suite]}.json"))


def failures(server, suite, model="chat", only=""):
    """For each test that did not pass cleanly, its errors and warnings, or why it was skipped."""
    options = _ANTHROPIC if suite == "anthropic" else {}
    config = ComplianceConfig(server.base_url, "any", model, timeout=300, **options)
    tests = [each for each in get_tests(suite) if only in each.id]
    results = Runner(config, tests, spec(suite)).run_all().results
    assert results
    return {each.id: said for each in results if (said := each.errors + each.warnings)}
