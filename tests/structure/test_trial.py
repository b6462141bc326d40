"""Grammars that would keep llguidance busy for good, or crash it."""

import os
from contextlib import suppress

import psutil
import pytest

from gateway.constraints import trial
from gateway.constraints.answer import OutputFormat, text_constraint
from gateway.constraints.budget import Budget, OverBudgetError
from gateway.constraints.builder import GrammarBuilder
from gateway.errors import GatewayError

KEYS = {f"k{n}": {"type": "integer"} for n in range(400)}
ANY_CASE = "(?i)" + r"[\s\S]" * 5000
CHAIN = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(5000)} | {"d5000": True}
RULES = "start: a9000\na0: /x/\n" + "\n".join(f"a{n + 1}: a{n}" for n in range(9000))
RUNAWAYS = {
    "at-least-one-key": (
        "json",
        {"properties": KEYS, "minProperties": 1, "additionalProperties": False},
    ),
    "chain-of-references": ("json", {"$ref": "#/$defs/d0", "$defs": CHAIN}),
    "chain-of-rules": ("grammar", RULES),
    "folded-cases": ("regex", ANY_CASE),
    "behind-a-special-token": ("grammar", f"start: <|im_end|> /{ANY_CASE}/"),
    "blank-lines": ("grammar", "\n" * 2**17 + "root"),
}


def hosts():
    return list(filter(_is_host, psutil.Process(os.getpid()).children()))


def _is_host(process):
    # Another test's child may have ended, and not have been waited for yet.
    with suppress(psutil.NoSuchProcess):
        return "trial_host" in " ".join(process.cmdline())


def close_idle_hosts():
    while trial._idle:
        trial._idle.pop().close()


@pytest.fixture(autouse=True)
def _little_time(monkeypatch):
    close_idle_hosts()
    monkeypatch.setattr(trial, "MOST_SECONDS", 0.2)
    yield
    close_idle_hosts()


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_is_refused_and_its_process_is_gone(name):
    with pytest.raises(GatewayError, match="too complex"):
        text_constraint(OutputFormat(*RUNAWAYS[name], "field"))
    assert not hosts()


def test_a_hang_up_ends_a_trial():
    budget = Budget(lambda: False)
    check = budget.check

    def hang_up_once_it_runs():
        budget.is_abandoned = bool(hosts())
        check()

    budget.check = hang_up_once_it_runs
    with pytest.raises(OverBudgetError):
        budget.spend_on(lambda: text_constraint(OutputFormat("regex", ANY_CASE + "!", "field")))
    assert not hosts()


def test_a_trial_that_is_killed_from_outside_gives_no_verdict(monkeypatch):
    output, run = OutputFormat("regex", "killed[0-9]+", "field"), trial._Host.run

    def killed(host, *task):
        # Any later, and it might have answered already.
        host._process.kill()
        return run(host, *task)

    with monkeypatch.context() as patch:
        patch.setattr(trial._Host, "run", killed)
        with pytest.raises(RuntimeError, match="exited with -9"):
            text_constraint(output)
    assert text_constraint(output)


def test_the_trials_of_one_request_share_a_limit(monkeypatch):
    monkeypatch.setattr(trial, "MOST_SECONDS_IN_ALL", 0.001)
    patterns = {f"k{n}": {"pattern": f"shared{n}"} for n in range(200)}
    with pytest.raises(GatewayError, match="schemas take over"):
        GrammarBuilder().read_parameters({"properties": patterns}, "tools[0]", strict=False)


def test_a_parametric_rule_is_refused():
    grammar = 'start: /[ab]{3}/ p::0\np::_: "" | p::incr(_) "a"'
    with pytest.raises(GatewayError, match="parametric"):
        text_constraint(OutputFormat("grammar", grammar, "field"))
