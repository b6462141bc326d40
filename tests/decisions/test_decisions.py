"""POST /v1/decisions with a real model, on both backends."""

import copy
import enum
import math
from typing import Literal

import pytest
import torch
import transformers
from openai.types import Decision
from pydantic import BaseModel, Field

from gateway.inference.decisions.layout import Layout
from gateway.inference.decisions.questions import Option, Question
from tests.support.server import on_one_backend

TICKET = "My parcel has not arrived, and the courier does not answer."


def choice(name, *values, instructions="Which fits best?"):
    choices = [{"value": value} for value in values]
    return {"type": "choice", "name": name, "instructions": instructions, "choices": choices}


def decide(server, questions, text=TICKET, **extra):
    raw = server.client.decisions.with_raw_response.create(
        model="chat", input=text, questions=questions, extra_body=extra
    )
    return Decision.model_validate_json(raw.text, strict=True)


def probabilities(answer):
    return [each.probability for each in answer.probabilities]


def test_each_type_of_question_is_answered_in_order(server):
    levels = [{"label": "low"}, {"label": "medium"}, {"label": "high", "description": "Today"}]
    reply = decide(
        server,
        [
            {"type": "predicate", "instructions": "Is it a complaint?"},
            choice("typed", True, "true", "maybe"),
            {"type": "score", "name": "urgency", "instructions": "How urgent?", "levels": levels},
        ],
    )
    predicate, typed, score = reply.answers
    assert (predicate.type, predicate.name) == ("predicate", None)
    assert 0 < predicate.probability < 1
    assert [each.value for each in typed.probabilities] == [True, "true", "maybe"]
    best = max(typed.probabilities, key=lambda each: each.probability)
    assert (typed.choice, typed.confidence) == (best.value, best.probability)
    low, medium, high = probabilities(score)
    assert (low + medium + high, score.score) == pytest.approx((1, medium + 2 * high))
    assert [(each.value, each.label) for each in score.probabilities][2] == (2, "high")
    assert reply.usage.total_tokens == reply.usage.input_tokens > 50
    assert 2 <= reply.timings["forward_passes"] <= 6


def test_the_answer_follows_the_text(server):
    question = choice("animal", "cat", "horse", "goldfish", instructions="Which animal is it?")
    for animal in ("cat", "horse", "goldfish"):
        assert decide(server, [question], f"I have a {animal}.").answers[0].choice == animal


@pytest.mark.heavy
def test_answers_that_overlap_get_the_probabilities_of_brute_force(
    unquantised, backend, chat_folder, reference_tokenizer
):
    values = ["1_HOUR", "12_HOURS", "ON", "ONLINE", "A+", "héllo"]
    options, layout = [Option(value) for value in values], Layout()
    [worded] = layout.word([Question("choice", "mode", "Which fits best?", options, "")])
    turns = {"system": layout.system([], [worded]), "user": layout.user(TICKET)}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    tokenizer = reference_tokenizer
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_folder, dtype="float32")
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    start, expected = len(tokenizer.encode(prompt + worded.cue)), []

    # The prompt is read once, up to where no answer can change its tokens.
    shared = tokenizer.encode(prompt + worded.cue)[:-4]
    with torch.no_grad():
        past = model(torch.tensor([shared]), logits_to_keep=1).past_key_values

    def logprob(text):
        *tokens, last = tokenizer.encode(prompt + worded.cue + text)
        assert tokens[: len(shared)] == shared
        with torch.no_grad():
            rest = torch.tensor([tokens[len(shared) :]])
            rows = model(rest, past_key_values=copy.deepcopy(past)).logits[0].log_softmax(-1)
        endings = [token for token, piece in enumerate(pieces) if piece.startswith(pieces[last])]
        earlier = sum(rows[at - 1 - len(shared), tokens[at]] for at in range(start, len(tokens)))
        return earlier + rows[-1, endings].logsumexp(0)

    for answer in worded.answers:
        # This tokenizer joins + to a quote only if nothing follows.
        forms = [answer, answer + ",", answer + "}"] if "+" in answer else [answer]
        expected.append(float(torch.stack(list(map(logprob, forms))).logsumexp(0)))

    [answer] = decide(unquantised, [choice("mode", *values)]).answers
    actual = [math.log(each * answer.allowed_probability) for each in probabilities(answer)]
    assert actual == pytest.approx(expected, abs=0.01 if backend == "torch" else 0.03)
    assert max(expected) - min(expected) > 3


@on_one_backend
@pytest.mark.heavy
def test_among_many_choices_the_unlikely_are_estimated_unless_the_cutoff_is_zero(server):
    things = ["parcel", "zebra", "violin", "glacier", "oxygen", "tulip"]
    values = [f"{thing} {what}" for thing in things for what in ("is late", "is lost", "broke")]
    cut, whole = (decide(server, [choice("topic", *values)], **e) for e in ({}, {"cutoff": 0}))
    assert cut.usage.input_tokens < whole.usage.input_tokens
    assert cut.answers[0].choice == whole.answers[0].choice
    assert probabilities(cut.answers[0]) == pytest.approx(probabilities(whole.answers[0]), abs=0.05)
    marked = ["is_estimate" in each.model_dump_json() for each in (cut, whole)]
    assert marked == [True, False]


def test_temperature_reshapes_the_probabilities_and_not_the_share_that_is_allowed(server):
    question = choice("team", "billing", "shipping", "sales")
    # A prompt that is read rounds otherwise than one that is cached, so all three find it cached.
    decide(server, [question])
    plain, warm, cold = (decide(server, [question], temperature=t).answers[0] for t in (1, 2, 0))
    roots = [math.sqrt(each) for each in probabilities(plain)]
    assert probabilities(warm) == pytest.approx([each / sum(roots) for each in roots], abs=0.03)
    assert sorted(probabilities(cold)) == [0, 0, 1]
    assert cold.allowed_probability == pytest.approx(plain.allowed_probability, abs=0.05)


@on_one_backend
def test_a_pydantic_schema_gives_its_object_and_stays_cached_for_another_text(server):
    class Team(enum.Enum):
        BILLING, SHIPPING = "billing", "shipping"

    class Ticket(BaseModel):
        """A customer's message to a shop."""

        team: Team = Field(description="Who should handle it?")
        is_late: bool = Field(description="Is a delivery late?")
        stars: Literal[1, 12, "1"] | None
        version: Literal[2]

    def ask(text):
        body = {"model": "chat", "input": text, "schema": Ticket.model_json_schema()}
        return server.client.post("/decisions", body=body, cast_to=Decision)

    first, second = ask(TICKET), ask("Please send the invoice again.")
    assert Ticket(**first.parsed).version == 2
    assert [each.type for each in first.answers] == ["choice", "predicate", "choice", "choice"]
    assert first.parsed["is_late"] is (first.answers[1].probability > 0.5)
    assert second.usage.input_tokens_details.cached_tokens > 70


@on_one_backend
def test_langchain_decides(server):
    from langchain_openai.decisions import OpenAIDecisions, Predicate

    model = OpenAIDecisions(model="chat", base_url=server.base_url, api_key="any")
    reply = model.invoke({"input": TICKET, "questions": {"late": Predicate(instructions="Late?")}})
    assert 0 < reply.predicates["late"].probability < 1
