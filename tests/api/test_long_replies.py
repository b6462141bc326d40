"""Predictions, and a real model with every option for long work turned on."""

import pytest

from tests.support import tiny
from tests.support.scripted import say
from tests.support.server import CHAT_MODEL, run, serving
from tests.support.wire import chat, refused

CODE = "".join(f"def add_{n}(a, b):\n    return a + b + {n}\n\n" for n in range(1, 5))


def test_a_prediction_is_counted(script):
    asking = {"messages": say(CODE), "max_tokens": 40, "temperature": 0}
    plain = chat(script, **asking)
    text = plain.choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:20], "ZQX", text[20:])]
    reply = chat(script, **asking, prediction={"type": "content", "content": parts})
    details = reply.usage.completion_tokens_details
    assert reply.usage.completion_tokens == plain.usage.completion_tokens
    assert reply.usage.completion_tokens - 6 <= details.accepted_prediction_tokens <= 40
    assert 2 <= details.rejected_prediction_tokens <= 8
    assert refused(script, prediction={"content": "a " * 9000})["param"] == "prediction"


@pytest.mark.heavy
def test_int8_a_draft_model_and_a_sliding_context_together(backend, tmp_path, home):
    config = f"""[models.chat]
        source = "{CHAT_MODEL}"
        draft_model = "{CHAT_MODEL}"
        kv_cache = "int8"
        overflow = "shift"
        context = 64
        threads = 1
        """
    with serving(tmp_path, config, "--backend", backend, home=home) as server:
        counting = ", ".join(map(str, range(1, 12)))
        reply = server.client.completions.create(
            model="chat", prompt=counting, max_tokens=160, temperature=0
        )
        assert reply.choices[0].text.startswith("".join(f", {n}" for n in range(12, 50)))
        assert reply.dropped["tokens"] > 100
        size = server.http.get("/admin/models/chat").json()["cache"]["bytes_per_token"]
        assert size <= 0.55 * (30 * 2 * 3 * 64 * 2)
        assert 'draft_tokens_kept_total{model="chat"} 0.0' not in server.http.get("/metrics").text


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    tiny.save_model(tmp_path / "large", "llama", "qwen2")
    tiny.save_model(tmp_path / "small", "llama", "sentencepiece")
    (tmp_path / "config.toml").write_text('[models.m]\nsource = "large"\ndraft_model = "small"')
    result = run("serve", "--port", "0", home=tmp_path)
    assert result.returncode == 1
    assert "`draft_model` has another vocabulary" in result.stderr.splitlines()[-1]
