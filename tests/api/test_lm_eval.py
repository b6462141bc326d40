"""lm-eval scores through us as it does with the model in its own process."""

import json
from functools import cache

import pytest

from tests.support.server import CHAT_MODEL

pytestmark = pytest.mark.heavy
QUESTIONS = [
    ("The capital of France is", ["Rome", "Paris", "a kind of cheese"], 1),
    ("Water freezes at zero degrees", ["Celsius", "of separation"], 0),
    ("A naïve question: 2 + 2 =", ["5", "4", "twenty-two"], 1),
]


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    data = tmp_path_factory.mktemp("task") / "questions.jsonl"
    rows = [dict(zip(("question", "choices", "answer"), each, strict=True)) for each in QUESTIONS]
    data.write_text("\n".join(map(json.dumps, rows)))
    return json.dumps(
        {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(data.parent)},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
    )


@cache
def scores(task, model, arguments):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        model, arguments, [json.loads(task)], task_manager=manager, device="cpu", bootstrap_iters=0
    )
    samples = results["samples"]["local"]
    return [pair[0] for each in samples for pair in each["filtered_resps"]], [
        s["acc"] for s in samples
    ]


def test_log_likelihoods_are_those_of_its_hf_backend(unquantised, backend, task, monkeypatch):
    # datasets would report each loading to its makers.
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    expected, right = scores(task, "hf", f"pretrained={CHAT_MODEL},dtype=float32")
    arguments = f"model=chat,base_url={unquantised.base_url}/completions,tokenizer_backend=remote"
    ours, also_right = scores(task, "local-completions", arguments)
    print(backend, max(abs(a - b) for a, b in zip(ours, expected, strict=True)))
    assert ours == pytest.approx(expected, abs=0.02 if backend == "llama" else 1e-3)
    assert (len(ours), also_right) == (8, right)
