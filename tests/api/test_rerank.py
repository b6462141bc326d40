from functools import cache

import pytest

from tests.support.server import RERANKER, on_one_backend
from tests.support.wire import error, refused

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Cats purr.",
    "Berlin is large. " * 400,
]


@cache
def reference():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(RERANKER, device="cpu")


def rerank(server, path="/v1/rerank", **fields):
    response = server.http.post(path, json={"model": "rerank", "query": QUERY} | fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("query", [QUERY, "people in Berlin " * 120], ids=["short", "long"])
@pytest.mark.heavy
def test_scores_are_those_of_sentence_transformers(server, backend, query):
    results = rerank(server, query=query, documents=DOCUMENTS)["results"]
    expected = reference().predict([(query, each) for each in DOCUMENTS])
    assert [each["index"] for each in results] == list((-expected).argsort())
    for each in results:
        tolerance = 0.03 if backend == "llama" else 1e-3
        assert each["relevance_score"] == pytest.approx(expected[each["index"]], abs=tolerance)


@on_one_backend
def test_the_options_of_cohere_and_jina(server):
    documents = [{"text": each} for each in DOCUMENTS[:3]]
    reply = rerank(server, "/v2/rerank", documents=documents, top_n=1)
    assert [(each["index"], each["document"]) for each in reply["results"]] == [(1, documents[1])]
    pairs = reference().tokenizer([QUERY] * 3, DOCUMENTS[:3])["input_ids"]
    assert reply["usage"]["total_tokens"] == sum(map(len, pairs))
    cut = rerank(
        server, model=None, documents=DOCUMENTS[3:], max_tokens_per_doc=5, return_documents=False
    )
    assert (cut["usage"]["total_tokens"], "document" in cut["results"][0]) == (15, False)


@on_one_backend
def test_teis_texts_are_ranked_and_no_documents_are_refused(server):
    assert [each["index"] for each in rerank(server, texts=DOCUMENTS[:3])["results"]] == [1, 0, 2]
    for fields in ({}, {"documents": []}, {"texts": []}, {"passages": DOCUMENTS}):
        assert refused(server, "/v1/rerank", query=QUERY, **fields)["param"] == "documents"


@pytest.mark.heavy
def test_a_separator_in_a_document_stays_text_and_other_models_are_refused(server):
    assert rerank(server, documents=["[SEP]"])["usage"]["total_tokens"] == 7 + 3 + 3
    assert "/v1/rerank" in refused(server, model="rerank")["message"]
    body = {"model": "embed", "query": "a", "documents": ["b"]}
    assert "use rerank" in error(server.http.post("/v1/rerank", json=body), 400)["message"]
