"""Anthropic's SDK and LangChain's class for it, on a real model and on an upstream."""

import socket

import pytest
from pydantic import BaseModel, Field

from gateway.chat.formats.generic import GENERIC
from gateway.inference.upstream.chat import fitting_limit
from tests.support.accounts import ADMIN, ledger
from tests.support.messages import WEATHER, body, client_of, create, failure, prompt_tokens
from tests.support.scripted import say
from tests.support.server import on_one_backend, serving
from tests.support.wire import COUNTING, user

pytestmark = pytest.mark.heavy


@on_one_backend
def test_the_sdk_on_a_real_model(server, reference_tokenizer):
    client, greedy = client_of(server), {"extra_body": {"temperature": 0}}
    messages = [*user("Count to ten."), {"role": "assistant", "content": COUNTING}]
    counted = create(client, messages=messages, stop_sequences=[" 8"], **greedy)
    assert (counted.content[0].text, counted.stop_sequence) == (" 6, 7,", " 8")

    asked = user("What is the weather in Oslo?")
    reference = reference_tokenizer.apply_chat_template(asked, add_generation_prompt=True)
    count = client.messages.count_tokens(model="chat", messages=asked)
    assert count.input_tokens == len(reference["input_ids"])

    choice = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    [use] = client.messages.create(**body(messages=asked, **choice, **greedy)).content
    assert (use.name, type(use.input["city"])) == ("weather", str)
    assert "embed" not in [each.id for each in client.models.list()]


@on_one_backend
def test_langchain_on_a_real_model(server):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import HumanMessage

    class Place(BaseModel):
        """A city."""

        city: str = Field(pattern="^(Paris|Rome)$")

    address = {"base_url": server.origin, "api_key": "any", "max_retries": 0}
    model = ChatAnthropic(model="chat", temperature=0, max_tokens=48, **address)
    question = "What is the capital of France?"
    assert "Paris" in model.invoke(question).text
    first, *later = model.stream(question)
    streamed = sum(later, first)
    assert "Paris" in streamed.text
    tokens = model.get_num_tokens_from_messages([HumanMessage(question)])
    assert streamed.usage_metadata["input_tokens"] == tokens
    assert streamed.usage_metadata["input_token_details"]["cache_read"] == tokens - 1
    assert isinstance(model.with_structured_output(Place).invoke(question), Place)
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 3000)


@pytest.fixture(scope="module")
def front(tmp_path_factory, team):
    def upstream(name, url, more):
        return (
            f'[models.{name}]\nbackend = "openai"\nsource = "script"\nbase_url = "{url}"\n{more}\n'
        )

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = upstream("chat", team.base_url, 'api_key_env = "TEAM_KEY"\ncontext = 4096')
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        config += upstream("gone", nowhere, 'fallbacks = ["chat"]')
        with serving(tmp_path_factory.mktemp("front"), config, TEAM_KEY=ADMIN) as server:
            yield server


def test_an_upstream_answers_in_blocks_and_is_billed(front):
    client = client_of(front)
    reply = "<think>Hm.</think>\n\n" + GENERIC.spell([("weather", {"city": "Oslo"})])
    message = create(client, reply, tools=[WEATHER], thinking={"type": "adaptive"})
    assert (message.content[0].thinking, message.content[1].input) == ("Hm.", {"city": "Oslo"})
    assert message.stop_reason == "tool_use"
    assert ledger(front.folder)[-1]["prompt_tokens"] == prompt_tokens(message.usage)
    prefill = [*user(say("Roses are red.")), {"role": "assistant", "content": "Roses are"}]
    assert create(client, messages=prefill, max_tokens=32000).content[0].text == " red."
    assert create(client, "one two", max_tokens=1).stop_reason == "max_tokens"


def test_an_upstream_is_never_sent_more_than_the_limit_that_was_asked_for():
    assert fitting_limit(500, 8000, 7000) == 500
    assert fitting_limit(32_000, 8000, 1000) == 6686
    assert fitting_limit(2000, 8000, 7000) == 500
    assert fitting_limit(10, 8000, 9000) == 10


def test_an_upstreams_prompt_is_estimated_and_its_overflow_reworded(front):
    client, long = client_of(front), user("word " * 1000)
    assert 1000 <= client.messages.count_tokens(model="chat", messages=long).input_tokens < 1020
    assert failure(client, messages=long)[2] == "prompt is too long: 5019 tokens > 4096 maximum"


def test_a_fallback_answers_under_its_own_name(front):
    message = create(client_of(front), "one two", model="gone")
    assert (message.model, message.content[0].text) == ("chat", "one two")
