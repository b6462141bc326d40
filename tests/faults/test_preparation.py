"""The work that comes before billing is bounded, shared among keys, and stops at a hang-up."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from backends.base import Grammar
from backends.engine import grammar
from backends.engine.grammar_shares import GrammarShares
from gateway.apis.openai.chat.decode import decode_chat
from gateway.chat.template import compile_template
from gateway.constraints.budget import Budget, OverBudgetError, check
from gateway.errors import GatewayError, validated
from gateway.inference.preparation import Preparation
from schemas.openai.chat import ChatRequest
from tests.support.accounts import new_key
from tests.support.scripted import ScriptedTokenizer, say
from tests.support.server import wait_for
from tests.support.wire import COMPLETIONS, chat, error, sent, user


def waiting_prompts(folder, count):
    """The scripted tokenizer marks each as begun, and goes on once its file is there."""
    files = [folder / f"prompt{number}" for number in range(count)]
    return files, [f"[wait {file}]" for file in files]


def has_begun(file):
    return file.with_suffix(".waiting").exists()


def test_a_hang_up_stops_the_tokenising_and_the_key_answers_for_it_until_then(team, tmp_path):
    holder, (files, prompts) = new_key(team, concurrency=1), waiting_prompts(tmp_path, 3)
    with sent(holder, COMPLETIONS, {"model": "chat", "prompt": prompts}):
        wait_for(lambda: has_begun(files[0]))
    assert new_key(team).ask("x" * 1000).is_success
    assert "at once" in error(holder.ask(), 429)["message"]
    for file in files:
        file.touch()
    wait_for(lambda: holder.ask().is_success)
    assert not any(map(has_begun, files[1:]))


def test_a_key_that_fills_its_threads_leaves_the_others_theirs(team, tmp_path):
    holder, (files, prompts) = new_key(team), waiting_prompts(tmp_path, 8)
    bodies = [{"model": "chat", "prompt": [prompt, "b"]} for prompt in prompts]
    connections = [sent(holder, COMPLETIONS, body) for body in bodies]
    wait_for(lambda: any(map(has_begun, files)))
    assert chat(new_key(team), say("x" * 1000)).choices[0].message.content == "x" * 1000
    assert sum(map(has_begun, files)) <= 4
    for file, connection in zip(files, connections, strict=True):
        connection.close()
        file.touch()


def test_work_in_the_gateway_stops_at_a_hang_up_and_counts_as_running_until_then():
    account = SimpleNamespace(running=0, key=SimpleNamespace(id="a"), check_entry=lambda: None)
    preparation = Preparation(account, SimpleNamespace(serves_other_than=bool), in_batch=False)
    begun, may_check, rounds = threading.Event(), threading.Event(), []

    def work():
        begun.set()
        may_check.wait(60)
        check()
        rounds.append(1)

    async def hang_up():
        task = asyncio.create_task(preparation.run(work))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        await asyncio.sleep(0.05)
        assert account.running == 1
        may_check.set()
        await asyncio.wait([task])
        assert (task.cancelled(), account.running, rounds) == (True, 0, [])

    asyncio.run(hang_up())


MANY = {"model": "m", "messages": user("x") * 10_000}
QUADRATIC = "{% for a in messages %}{% for b in messages %}{{ b.role }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    "work",
    [
        lambda: validated(ChatRequest, MANY, check),
        lambda: [decode_chat(ChatRequest(model="m", messages=user("x"))) for _ in range(10**5)],
        lambda: compile_template(QUADRATIC).render(MANY),
    ],
    ids=["validating", "decoding", "templating"],
)
def test_work_that_is_over_its_budget_ends_with_a_clear_error(work):
    with pytest.raises(OverBudgetError, match="fewer tools or messages") as raised:
        Budget(lambda: False, most=0.002).spend_on(work)
    assert isinstance(raised.value, GatewayError)


def test_a_grammar_whose_masks_keep_growing_is_given_up(monkeypatch):
    # A garbage collection, or a pause of a virtual machine, is charged to the token it falls in.
    monkeypatch.setattr(grammar, "MOST_SECONDS", 0.25)
    monkeypatch.setattr(grammar, "SECONDS_PER_TOKEN", 0.002)
    compiler = grammar.Compiler(ScriptedTokenizer())

    def follow(source):
        guide = compiler.compile(Grammar(source, ())).guide()
        for _ in range(400):
            guide.mask()
            guide.advance(ord("a"))

    follow('start: ("a" | "c")+ "b"')
    with pytest.raises(grammar.RequestError, match="less ambiguous"):
        follow('start: s "b"\ns: s s | s s s | "a" | "c"')


class Running:
    def __init__(self, owner):
        self.owner, self.tokens, self.prompt = owner, [], []


@pytest.mark.parametrize(("mask_seconds", "steps_taken"), [(0.001, 100), (0.05, 10)])
def test_an_owners_masks_take_half_as_long_as_the_steps_at_most(mask_seconds, steps_taken):
    shares, slow, other, taken = GrammarShares(), Running("a"), Running("b"), 0
    shares.add(slow, guide := SimpleNamespace(seconds=0.0, last_seconds=mask_seconds))
    for _ in range(100):
        ran = {slow, other} - shares.resting([slow, other])
        assert other in ran
        taken += slow in ran
        guide.seconds += (spent := mask_seconds * (slow in ran))
        shares.reckon(ran, 0.01 + spent)
    assert taken == pytest.approx(steps_taken, abs=1)
    assert not shares.resting([slow])
