"""sentence-transformers as a library, the peer for the torch backend's embeddings."""

import time

from benchmarks.client import Result
from benchmarks.texts import Body


class InProcessEmbedder:
    name = "sentence-transformers"

    def __init__(self, model: str) -> None:
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(model, device="cpu")

    def measure(self, bodies: list[Body]) -> Result:
        """All the texts in one call, which lets it sort them by length: its best case."""
        texts = [text for body in bodies for text in body["input"]]
        start = time.perf_counter()
        self._model.encode(texts)
        seconds = time.perf_counter() - start
        return Result(seconds, seconds, sum(map(len, self._model.tokenizer(texts)["input_ids"])))

    def peak_megabytes(self) -> list[float]:
        return []
