import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiktoken

from tests.support.server import EMBEDDING_MODEL, on_one_backend, serving
from tests.support.wire import EMBEDDINGS, embed, refused

TEXTS = ["A cat sat on the mat.", "", "Ünïcödé 中文 🦔", "Stock markets fell sharply " * 30]


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def cosines(first, second):
    return (first * second).sum(axis=1)


@pytest.fixture(scope="session")
def reference():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDING_MODEL, device="cpu")


def test_vectors_and_counts_match_sentence_transformers(server, reference):
    reply = embed(server, TEXTS)
    assert cosines(vectors(reply), reference.encode(TEXTS)).min() >= 0.9999
    assert np.linalg.norm(vectors(reply), axis=1) == pytest.approx(1, abs=1e-5)
    count = sum(map(len, reference.tokenizer(TEXTS)["input_ids"]))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (count, count)


@on_one_backend
def test_base64_is_little_endian_float32(server):
    body = {"model": "embed", "input": TEXTS[0], "encoding_format": "base64"}
    [item] = server.http.post(EMBEDDINGS, json=body).json()["data"]
    expected = embed(server, TEXTS[0]).data[0].embedding
    assert np.frombuffer(base64.b64decode(item["embedding"]), "<f4").tolist() == expected
    assert (
        server.client.embeddings.create(model="embed", input=TEXTS[0]).data[0].embedding == expected
    )


@on_one_backend
def test_dimensions_cut_and_normalise_again(server):
    cut = vectors(embed(server, TEXTS[0]))[0, :32]
    short = vectors(embed(server, TEXTS[0], dimensions=32))[0]
    assert short == pytest.approx(cut / np.linalg.norm(cut), abs=1e-6)
    assert "384" in refused(server, EMBEDDINGS, dimensions=385)["message"]


@on_one_backend
def test_token_arrays_are_read_as_cl100k(server):
    ids = tiktoken.get_encoding("cl100k_base").encode_batch(TEXTS)
    assert embed(server, ids).data == embed(server, TEXTS).data
    assert embed(server, ids[0]).data == embed(server, TEXTS[0]).data
    for bad in (100_261, -1, 10**30):
        assert "native" in refused(server, EMBEDDINGS, input=[bad])["message"]


def test_token_arrays_are_native_where_the_settings_say(server, reference):
    ids = reference.tokenizer(TEXTS[0])["input_ids"]
    assert embed(server, ids, model="clipping").data == embed(server, TEXTS[0]).data
    assert "30522" in refused(server, EMBEDDINGS, model="clipping", input=[30522])["message"]


@pytest.mark.heavy
def test_a_thousand_inputs_keep_their_order_and_more_than_the_limit_are_refused(server):
    texts = [f"item {number}" + " more" * (number % 3) for number in range(1000)]
    picks = [0, 1, 500, 999]
    alone = np.vstack([vectors(embed(server, texts[pick])) for pick in picks])
    assert cosines(vectors(embed(server, texts))[picks], alone).min() > 0.9999
    assert "2048" in refused(server, EMBEDDINGS, input=["a"] * 2049)["message"]


def test_concurrent_requests_get_their_own_vectors(server, reference):
    batches = [[f"{topic} number {n}" for n in range(9)] for topic in ("cat", "tax", "sea", "war")]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda batch: embed(server, batch), batches))
    for batch, reply in zip(batches, replies, strict=True):
        assert cosines(vectors(reply), reference.encode(batch)).min() >= 0.9999


def test_a_long_input_is_an_error_unless_the_settings_say_truncate(server, reference):
    long = "Stock markets fell sharply " * 100
    detail = refused(server, EMBEDDINGS, input=["short", long])
    assert (detail["code"], detail["param"]) == ("context_length_exceeded", "input[1]")
    assert all(part in detail["message"] for part in ("402", "256", "truncate"))
    reply = embed(server, [long, long * 500], model="clipping")
    assert reply.usage.prompt_tokens == 2 * 256
    assert cosines(vectors(reply), reference.encode([long])).min() >= 0.9999


def test_a_typed_separator_stays_text(server):
    assert embed(server, "a [SEP] b").data == embed(server, "a [ sep ] b").data


def test_without_tiktokens_vocabulary_the_error_names_the_fix(tmp_path, home, embedding_folder):
    # A proxy on a closed loopback port makes the download fail wherever the test runs.
    offline = {"TIKTOKEN_CACHE_DIR": str(tmp_path / "empty"), "no_proxy": "", "NO_PROXY": ""}
    offline |= dict.fromkeys(["https_proxy", "HTTPS_PROXY"], "http://127.0.0.1:9")
    config = f'[models.embed]\nsource = "{EMBEDDING_MODEL}"'
    with serving(tmp_path, config, home=home, **offline) as server:
        message = refused(server, EMBEDDINGS, input=[[9906]])["message"]
        assert "TIKTOKEN_CACHE_DIR" in message
        assert "check_embedding_ctx_length" in message
        assert len(embed(server, "Text still works.").data) == 1
