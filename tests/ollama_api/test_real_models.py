"""Ollama's SDK and LangChain's classes for it, on real models."""

import math

import pytest
from pydantic import BaseModel

from tests.support.ollama_clients import post, refusal, sdk, whole
from tests.support.server import on_one_backend, serving
from tests.support.wire import COUNTING, complete, embed, user

pytestmark = on_one_backend

LONG = "A cat sat on the mat. " * 200


class Capital(BaseModel):
    is_paris: bool


def test_the_sdk_chats_and_continues_a_text(server):
    client, greedy = sdk(server), {"temperature": 0, "num_predict": 12}
    reply = client.chat("chat:latest", user("What is the capital of France?"), options=greedy)
    assert "Paris" in reply.message.content
    counted = client.generate("chat", COUNTING, raw=True, options=greedy | {"num_predict": 5})
    assert (
        counted.response == complete(server, COUNTING, max_tokens=5, temperature=0).choices[0].text
    )
    shown = client.show("chat")
    assert (shown.capabilities, shown.details.format) == (["completion", "tools"], "gguf")
    assert (shown.modelinfo["llama.context_length"], shown.details.parameter_size) == (
        2048,
        "134.52M",
    )


def test_embeddings_are_those_of_openais_route(server):
    client, texts = sdk(server), ["A cat", "", "A car"]
    expected, reply = embed(server, texts), client.embed("embed", texts)
    for ours, theirs in zip(reply.embeddings, expected.data, strict=True):
        assert ours == pytest.approx(theirs.embedding, abs=0.01)
    assert reply.prompt_eval_count == expected.usage.prompt_tokens
    assert client.embeddings("embed", "A cat").embedding == pytest.approx(
        reply.embeddings[0], abs=0.01
    )
    [short] = client.embed("embed", "A cat", dimensions=32).embeddings
    assert (len(short), math.hypot(*short)) == (32, pytest.approx(1))
    assert (client.embed("embed").embeddings, client.embeddings("embed").embedding) == ([], [])
    assert client.show("embed").capabilities == ["embedding"]


def test_a_long_input_is_cut_unless_that_is_forbidden_and_the_reply_says_so(server):
    reply = whole(server, "embed", model="embed", input=["A cat", LONG])
    assert (reply["truncated"], len(reply["embeddings"])) == ([1], 2)
    assert "truncated" not in whole(server, "embed", model="embed", input="A cat")
    for model in ("embed", "clipping"):
        assert "too long" in refusal(post(server, "embed", model=model, input=LONG, truncate=False))
    assert "`prompt` has" in refusal(post(server, "embeddings", model="embed", prompt=LONG))


@pytest.mark.heavy
def test_an_upstream_embeds(server, tmp_path):
    config = f'[models.far]\nbackend = "openai"\nsource = "embed"\nbase_url = "{server.base_url}"'
    fields = {"input": ["A cat", "A car"], "dimensions": 16}
    with serving(tmp_path, config) as front:
        ours, direct = sdk(front).embed("far", **fields), sdk(server).embed("embed", **fields)
    assert ours.prompt_eval_count == direct.prompt_eval_count
    for row, expected in zip(ours.embeddings, direct.embeddings, strict=True):
        assert row == pytest.approx(expected, abs=0.01)


@pytest.mark.heavy
def test_langchain(server):
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

    place = {"base_url": server.origin, "validate_model_on_init": True}
    options = place | {"model": "chat", "temperature": 0, "num_predict": 30}
    model, question = ChatOllama(**options), "What is the capital of France?"
    reply = model.invoke(question)
    assert "Paris" in reply.content
    assert reply.usage_metadata["output_tokens"] > 0
    assert "Paris" in "".join(OllamaLLM(**options).stream(question))
    assert isinstance(model.with_structured_output(Capital).invoke(question), Capital)
    call = {"name": "capital", "args": {"country": "Zembla"}, "id": "c1"}
    steps = [AIMessage("", tool_calls=[call]), ToolMessage("Onhava", tool_call_id="c1")]
    assert (
        "Onhava" in model.invoke([HumanMessage("What is the capital of Zembla?"), *steps]).content
    )
    embedder = OllamaEmbeddings(model="embed", **place)
    query = embedder.embed_query("A kitten")
    cat, car = (math.dist(query, each) for each in embedder.embed_documents(["A cat", "A car"]))
    assert cat < car
