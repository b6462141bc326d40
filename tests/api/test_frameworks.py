"""Each test imports its framework, so that the workers which run none of them do not."""

import re
import runpy

import pytest

from tests.support.server import ROOT, on_one_backend
from tests.support.wire import COUNTING

pytestmark = on_one_backend
QUESTION = "What is the capital of France?"


@pytest.fixture
def langchain(server):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="chat", base_url=server.base_url, api_key="any", temperature=0)


def test_langchain_invokes_streams_and_batches(langchain):
    # Past the city, the draws are so close that rounding would change them.
    reply = langchain.invoke(QUESTION, max_tokens=6)
    assert "Paris" in reply.content
    assert (
        "".join(chunk.content for chunk in langchain.stream(QUESTION, max_tokens=6))
        == reply.content
    )
    replies = langchain.batch([QUESTION, "What is the capital of Italy?"], max_tokens=12)
    assert ["Rome" in each.content for each in replies] == [False, True]


def test_langchain_recognises_an_overflow(langchain):
    from langchain_core.exceptions import ContextOverflowError

    with pytest.raises(ContextOverflowError):
        langchain.invoke("word " * 3000)


def test_langchains_default_embeddings_fill_a_vector_store(server):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(base_url=server.base_url, api_key="any")
    texts = ["Cats purr and chase mice.", "", "Bonds pay interest."]
    store = InMemoryVectorStore.from_texts(texts, embeddings)
    assert store.similarity_search("a kitten", k=1)[0].page_content == texts[0]


def test_llamaindex_completes_and_chats_through_an_alias(server):
    from llama_index.llms.openai import OpenAI
    from llama_index.llms.openai_like import OpenAILike

    settings = {"api_base": server.base_url, "api_key": "any", "temperature": 0}
    like = OpenAILike(model="chat", max_tokens=3, **settings)
    assert like.complete(COUNTING).text == " 6,"
    assert "Paris" in OpenAI(model="gpt-4o-mini", max_tokens=12, **settings).complete(QUESTION).text


EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "clients.md").read_text(), re.DOTALL)


NAMES = ["openai", "openai-async", "agents", "langchain", "langchain-responses", "llamaindex"]


@pytest.mark.parametrize("number", range(len(NAMES)), ids=NAMES)
@pytest.mark.heavy
def test_the_documented_examples_run_and_their_assertions_hold(server, number, tmp_path):
    assert len(EXAMPLES) == len(NAMES)
    path = tmp_path / "example.py"
    path.write_text(EXAMPLES[number].replace("http://127.0.0.1:8000/v1", server.base_url))
    runpy.run_path(str(path))
