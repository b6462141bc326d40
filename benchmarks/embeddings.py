"""Embedding and reranking through HTTP, against ONNX Runtime in this process.

    pip install onnx onnxruntime
    python -m benchmarks.embeddings --folder FOLDER

MiniLM's ONNX files are published. The others are exported to FOLDER, and quantised by its own tool.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from openai import OpenAI
from tokenizers import Tokenizer

from backends.system.hardware import usable_cores
from benchmarks.servers import configured

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "What happens when an exception is raised?"
TEXTS, BATCH = 256, 16
# Real prose, since made-up words would not show what rounding does to the vectors.
_WORDS = [word for text in topics.values() for word in text.split() if word.isalpha()]
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

Run = Callable[[list[str]], NDArray[Any]]


def exported(name: str, folder: Path) -> tuple[Path, Path]:
    """The float32 file and the int8 one."""
    if name == "MiniLM":
        fetch = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2", subfolder="onnx")
        return Path(fetch("model.onnx")), Path(fetch("model_quantized.onnx"))
    full, small = folder / f"{name}.onnx", folder / f"{name}-int8.onnx"
    if not small.exists():
        from onnxruntime.quantization import quantize_dynamic

        _export(name, full)
        quantize_dynamic(full, small, per_channel=True)
    return full, small


def _export(name: str, path: Path) -> None:
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if name == "reranker" else AutoModel
    model = kind.from_pretrained(MODELS[name], attn_implementation="eager")

    class Plain(torch.nn.Module):
        def forward(self, ids: Any, mask: Any, types: Any) -> Any:
            hidden = (1 - mask[:, None, None].float()) * -1e9
            segments = {} if name == "mpnet" else {"token_type_ids": types}
            return model(input_ids=ids, attention_mask=hidden, **segments)[0]

    (plain := Plain()).add_module("model", model)
    names, sample = list(_FIELDS), torch.ones((2, 8), dtype=torch.long)
    axes = {each: {0: "texts", 1: "tokens"} for each in names}
    arguments = sample * 5, sample, sample * 0
    torch.onnx.export(
        plain.eval(), arguments, path, input_names=names, dynamic_axes=axes, dynamo=False
    )


def in_process(name: str, path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(path, options)
    wanted = [each.name for each in session.get_inputs()]
    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS[name], "tokenizer.json"))
    tokenizer.no_padding()

    def batch(encodings: list[Any]) -> NDArray[Any]:
        for each in encodings:
            each.pad(len(encodings[-1]), pad_id=int(name == "mpnet"))
        feed = {key: np.array([getattr(e, _FIELDS[key]) for e in encodings]) for key in wanted}
        output = session.run(None, feed)[0]
        if name == "reranker":
            return np.asarray(output)
        return np.asarray(
            np.einsum("btd,bt->bd", output, feed["attention_mask"].astype(np.float32))
        )

    def run(texts: list[str]) -> NDArray[Any]:
        encodings = tokenizer.encode_batch([(QUERY, t) if name == "reranker" else t for t in texts])
        order = np.argsort([len(each) for each in encodings])
        batches = (order[at : at + BATCH] for at in range(0, len(order), BATCH))
        outputs = [batch([encodings[at] for at in each]) for each in batches]
        return np.concatenate(outputs)[np.argsort(order)]

    return run


def through_http(client: OpenAI, name: str, model: str, texts: list[str]) -> NDArray[Any]:
    if name != "reranker":
        reply = client.embeddings.create(model=model, input=texts)
        return np.array([each.embedding for each in reply.data])
    body = {"model": model, "query": QUERY, "documents": texts}
    ranked: Any = client.post("/rerank", body=body, cast_to=object)
    results = sorted(ranked["results"], key=lambda each: each["index"])
    return np.array([[each["relevance_score"]] for each in results])


def agreement(ours: NDArray[Any], exact: NDArray[Any]) -> float:
    """The lowest cosine of any text. For scores, the cosine of the lists less their means."""
    a, b = ours.astype(float), exact.astype(float)
    if a.shape[1] == 1:
        return float(np.corrcoef(a.T, b.T)[0, 1])
    return float(min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def compare(name: str, runs: list[Run], count: int, rounds: int) -> None:
    """`runs` are ONNX Runtime's and ours at full precision, and then the same at 8 bits."""
    seconds, cosines = np.zeros((2, rounds + 1, len(runs)))
    for number in range(rounds + 1):
        rng, outputs = random.Random(number), []
        # The first round only warms up.
        starts = rng.sample(range(len(_WORDS) - 60), count if number else BATCH)
        texts = [" ".join(_WORDS[at : at + rng.randint(8, 60)]) for at in starts]
        for at, run in enumerate(runs):
            # The threads of the last side spin for a while after their work.
            time.sleep(0.2)
            start = time.perf_counter()
            outputs.append(run(texts))
            seconds[number, at] = time.perf_counter() - start
        cosines[number] = [agreement(each, outputs[0]) for each in outputs]
    rates, lowest = count / np.median(seconds[1:], 0), cosines[1:].min(0)
    for at, kind in ((0, "F16 against float32"), (2, "Q8_0 against int8")):
        gain = statistics.median(seconds[1:, at] / seconds[1:, at + 1])
        figures = f"{rates[at + 1]:.0f} | {rates[at]:.0f} | {gain:.2f}"
        print(f"| {name} | {kind} | {figures} | {lowest[at + 1]:.5f} | {lowest[at]:.5f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    onnxruntime.disable_telemetry_events()
    print("| Model | Formats | Our texts/s | ONNX Runtime's | Speed-up | Our cosine | Its cosine |")
    print("|---|---|---|---|---|---|---|")
    for name in given.models:
        full, small = (in_process(name, path) for path in exported(name, given.folder))
        formats = {each: {"source": f"{MODELS[name]}:{each}"} for each in ("F16", "Q8_0")}
        with configured(**formats) as client:
            ours = [partial(through_http, client, name, each) for each in formats]
            count = TEXTS // 2 if name == "mpnet" else TEXTS
            compare(name, [full, ours[0], small, ours[1]], count, given.rounds)


if __name__ == "__main__":
    main()
