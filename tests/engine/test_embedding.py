from types import SimpleNamespace

import numpy as np

from backends.base import Embed
from backends.engine.embedding import EmbeddingEngine
from tests.support.driving import finish, run


class Encoder:
    batch_tokens, batch_inputs = 10, 4

    def __init__(self):
        self.batches = []

    def encode(self, inputs):
        self.batches.append(inputs)
        return np.array([[tokens[0] or np.nan, len(tokens)] for tokens in inputs], np.float32)


def make():
    encoder = Encoder()
    return EmbeddingEngine(SimpleNamespace(context=20), encoder, None, normalize=False), encoder


def test_inputs_are_batched_across_requests_and_come_back_in_order():
    engine, encoder = make()
    requests = [[[1] * 2, [2] * 3], [[3] * 4], [[4], [5] * 20]]
    outcomes = run(engine, *map(Embed, requests))
    for inputs, outcome in zip(requests, outcomes, strict=True):
        vectors = [np.frombuffer(vector, "<f4").tolist() for vector in outcome.vectors]
        assert vectors == [[tokens[0], len(tokens)] for tokens in inputs]
    assert sorted(map(len, encoder.batches)) == [1, 4]


def test_a_query_does_not_wait_for_a_corpus():
    engine, _ = make()
    engine.add(0, Embed([[1] * 10] * 50), 0.0)
    engine.step()
    engine.add(1, Embed([[2] * 10]), 0.0)
    assert [event.job for event in engine.step() + engine.step()] == [1]


def test_a_cancelled_request_counts_what_was_done():
    engine, _ = make()
    engine.add(0, Embed([[1] * 10] * 50), 0.0)
    engine.step()
    outcome = finish(engine, engine.cancel(0))[0]
    assert (outcome.usage.prompt_tokens, outcome.vectors) == (10, [])


def test_a_vector_that_is_not_numbers_is_an_error():
    assert "not numbers" in run(make()[0], Embed([[0]]))[0].error
