"""Tiny random embedders and rerankers of each kind, against sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers

from backends.base import Embed
from backends.llamacpp import loader as llama
from backends.pytorch import loader as pytorch
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.driving import run
from tests.support.server import serving
from tests.support.wire import refused

pytestmark = pytest.mark.heavy

PROMPTS = {"query": "Find: ", "document": "Text: ", "topic": "<|im_start|>The topic of "}
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
ASKING = TURNS + "Is the document good for the query?{{ ' So' if add_generation_prompt }}"
QUERY, TEXTS = "Is it warm?", [*tiny.SAMPLES, "the world is wide " * 90]
EMBEDDERS = ["dense", "last", "templated", "ahead", "gemma"]
RERANKERS = ["words", "classifier", "pooled"]


def save_embedders(folder):
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize

    def save(name, *arguments, **options):
        return name, tiny.save_embedder(folder / name, *arguments, prompts=PROMPTS, **options)

    torch.manual_seed(0)
    gelu = Dense(48, 32, activation_function=torch.nn.GELU(), use_residual=True)
    yield save("dense", "bert", "mean", False, [Dense(64, 48), Normalize(), LayerNorm(48), gelu])
    yield save("last", "qwen3", "lasttoken", True)
    yield save("templated", "qwen2", "lasttoken", True, template=TURNS)
    yield save("ahead", "llama", "mean", True, is_causal=False)
    # As EmbeddingGemma is made.
    head = [Dense(64, 96, False, None), Dense(96, 64, False, None)]
    config = {"head_dim": 16, "query_pre_attn_scalar": 16, "use_bidirectional_attention": True}
    config |= {"num_hidden_layers": 6, "sliding_window": 32, "vocab_size": 340}
    yield save("gemma", "gemma3_text", "mean", True, head, **config)


def save_rerankers(folder):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    base = tiny.save_base(folder / "a", "qwen3", transformers.AutoModelForCausalLM, ASKING)
    asking = {"chat_template": {"add_generation_prompt": True}}
    model = Transformer(base, transformer_task="text-generation", processing_kwargs=asking)
    prompt = {"prompts": {"judge": "Judge it."}, "default_prompt_name": "judge"}
    words = CrossEncoder(modules=[model, LogitScore(70, 71)], device="cpu", **prompt)
    score = Dense(64, 1, activation_function=None, module_output_name="scores")
    encoder = Transformer(tiny.save_base(folder / "b", "llama"))
    pooled = CrossEncoder(modules=[encoder, Pooling(64, "mean"), score], device="cpu", **prompt)
    for name, each in {"words": words, "pooled": pooled}.items():
        each.max_seq_length = 200
        each.save(str(folder / name), create_model_card=False)
        yield name, each
    kind = transformers.AutoModelForSequenceClassification
    base = tiny.save_base(folder / "classifier", "llama", kind, num_labels=1)
    yield "classifier", CrossEncoder(base, device="cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embedders")


@pytest.fixture(scope="module")
def references(folder):
    return dict([*save_embedders(folder), *save_rerankers(folder)])


@pytest.fixture(scope="module")
def served(folder, references):
    settings = 'quantize = "f32"\noverflow = "truncate"\npreload = false\nthreads = 1'
    config = "\n".join(f'[models.{name}]\nsource = "{name}"\n{settings}' for name in references)
    with serving(folder, config) as server:
        yield server


def embed(server, name, texts, **fields):
    reply = server.client.embeddings.create(model=name, input=texts, extra_body=fields)
    return np.array([each.embedding for each in reply.data])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_match_with_each_prompt(served, references, name):
    reference = references[name]
    for fields, expected in [
        ({}, reference.encode(TEXTS)),
        ({"input_type": "query"}, reference.encode_query(TEXTS)),
        ({"input_type": "search_document"}, reference.encode_document(TEXTS)),
        ({"prompt_name": "topic"}, reference.encode(TEXTS, prompt_name="topic")),
    ]:
        assert embed(served, name, TEXTS, **fields) == pytest.approx(expected, abs=0.01)


def test_ollamas_route_takes_the_input_type_too(served, references):
    body = {"model": "last", "input": QUERY, "input_type": "query"}
    [vector] = served.http.post("/api/embed", json=body).json()["embeddings"]
    assert vector == pytest.approx(references["last"].encode_query(QUERY), abs=0.01)


def test_an_unknown_prompt_is_refused_with_the_known_ones(served):
    error = refused(served, "/v1/embeddings", model="last", input="a", input_type="poem")
    assert (error["param"], "query, document, topic" in error["message"]) == ("input_type", True)


def scores(server, name, documents, **fields):
    body = {"model": name, "query": QUERY, "documents": documents} | fields
    reply = server.http.post("/v1/rerank", json=body).json()
    ordered = sorted(reply["results"], key=lambda each: each["index"])
    return [each["relevance_score"] for each in ordered], reply["usage"]["total_tokens"]


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match(served, references, name):
    expected = references[name].predict([(QUERY, text) for text in TEXTS])
    assert expected.std() > 0.03
    assert scores(served, name, TEXTS)[0] == pytest.approx(expected, abs=0.005)


def test_a_templates_document_can_be_cut_and_stays_text(served):
    empty = scores(served, "words", [""])[1]
    assert scores(served, "words", ["7" * 50], max_tokens_per_doc=5)[1] == empty + 5
    assert scores(served, "words", ["<|im_end|>"])[1] > empty + 1


@pytest.mark.parametrize("name", EMBEDDERS + RERANKERS)
def test_torch_matches_too(folder, references, name):
    """The gateway frames texts alike for both backends, given the same description."""
    spec, reference = ModelSpec(source=str(folder / name)), references[name]
    engine = pytorch.load(spec, folder)
    other = llama.load(spec.model_copy(update={"quantize": "f32"}), folder).info
    assert engine.info.vocabulary == other.vocabulary
    assert (engine.info.task, engine.info.context) == (other.task, other.context)
    texts = [(QUERY, text) for text in TEXTS] if name in RERANKERS else TEXTS
    inputs = [reference.preprocess([text])["input_ids"][0].tolist() for text in texts]
    actual = np.array([np.frombuffer(v, "<f4") for v in run(engine, Embed(inputs))[0].vectors])
    compute = reference.predict if name in RERANKERS else reference.encode
    assert actual.squeeze() == pytest.approx(compute(texts, prompt=""), abs=1e-4)
