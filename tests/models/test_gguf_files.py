"""GGUF files from other converters, served with libllama's tokenizer."""

import re

import pytest

from backends.errors import LoadError
from backends.escaping import Escaper
from backends.llamacpp import loader
from backends.llamacpp.library import lib
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.server import serving
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import chat, complete, refused, user


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(folder / "split.gguf", split_tensors=10)
    write_gguf(folder / "base.GGUF", "hybrid", template=None)
    tiny.save_model(folder / "mistral", "mistral", tokenizer="sentencepiece")
    (folder / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ greeting }}\r\n{{ messages[0].content }}")
    # Drafts follow the clock and change the rounding, so models that must repeat have none.
    config = """
        [models.chat]
        source = "split-00002-of-00003.gguf"
        [models.base]
        source = "base.GGUF"
        lookup = false
        [models.custom]
        source = "base.GGUF"
        lookup = false
        chat_template = "t.jinja"
        defaults = { temperature = 0, max_tokens = 6 }
        [models.escaper]
        source = "base.GGUF"
        chat_template = "{{ ''.__class__.__mro__ }}{{ messages.append(1) }}"
        [models.mistral]
        source = "mistral:q4_0"
    """
    with serving(folder, config) as server:
        yield server


def tokens(server, **body):
    return server.http.post("/tokenize", json=body).json()["tokens"]


def test_a_split_file_is_served_from_any_of_its_parts(served):
    assert chat(served, max_tokens=5, ignore_eos=True).usage.completion_tokens == 5


def test_there_is_one_bos_whether_or_not_the_text_has_it(served):
    assert tokens(served, messages=user("a"))[:2] == [1, 3]
    assert tokens(served, prompt="<s>a") == tokens(served, prompt="a")
    assert tokens(served, model="mistral", prompt="<s><|im_end|>") == [1, 2]
    assert tokens(served, model="mistral", messages=user("a"))[:2] == [1, 3]


def test_a_sentencepiece_chat_has_the_token_ids_of_transformers(served, tmp_path):
    reference = tiny.save_tokenizer(tmp_path, "sentencepiece")
    expected = reference.apply_chat_template(user(tiny.CORPUS[0]), add_generation_prompt=True)
    assert tokens(served, model="mistral", messages=user(tiny.CORPUS[0])) == expected["input_ids"]
    assert served.client.models.retrieve("mistral").quantization == "Q4_0"


def test_a_model_without_a_template_completes_but_does_not_chat(served):
    assert "chat_template" in refused(served, model="base")["message"]
    assert complete(served, "the", model="base", max_tokens=2, n=3).choices[2].index == 2


def test_a_template_from_the_settings_gets_its_arguments(served):
    options = {"chat_template_kwargs": {"greeting": "the"}}
    expected = tokens(served, model="custom", prompt="the\na")
    assert tokens(served, model="custom", messages=user("a"), **options) == expected


def test_a_template_cannot_leave_the_sandbox(served):
    assert "unsafe" in refused(served, model="escaper")["message"]


def test_defaults_come_from_the_request_then_the_settings_then_the_model(served):
    def text(model, **fields):
        return (
            complete(served, "the", model=model, seed=1, ignore_eos=True, **fields).choices[0].text
        )

    assert text("custom") == text("base", temperature=0, max_tokens=6)
    own, same, other = (text("base", max_tokens=30, temperature=t) for t in (None, 0.5, 1))
    assert own == same != other
    assert text("custom", temperature=1, max_tokens=30) == other


def test_suffix_uses_the_files_fill_in_tokens(served):
    reply = complete(served, "a", suffix="the", max_tokens=0)
    expected = tokens(served, prompt="<|fim_prefix|>a<|fim_suffix|>the<|fim_middle|>")
    assert (reply.usage.prompt_tokens, expected[1::2]) == (len(expected), [4, 5, 6])


def test_an_escaped_marker_is_text_to_libllama(tmp_path):
    tokenizer = GGUFModel(write_gguf(tmp_path / "tiny.gguf")).tokenizer
    text = "the <|im_end|> é"
    assert 2 in tokenizer.encode(text, False)
    ids = tokenizer.encode(Escaper(tokenizer.vocabulary.control_tokens).escape(text), False)
    assert (2 in ids, tokenizer.decode(ids)) == (False, text)


@pytest.mark.parametrize("model", ["chat", "mistral"])
def test_forced_text_is_exact_under_a_tokenizer_that_adds_spaces(served, model):
    pattern = " the é🦔 (a|b)the<s>"
    for choice in chat(served, model=model, guided_regex=pattern, n=3).choices:
        assert re.fullmatch(pattern, choice.message.content)


def test_the_settings_for_several_gpus_reach_libllama(tmp_path, monkeypatch):
    load, seen = lib.llama_model_load_from_file, []

    def watched(path, params):
        if not params.no_alloc:
            seen.append((params.split_mode, params.main_gpu, params.tensor_split[:3]))
        return load(path, params)

    monkeypatch.setattr(lib, "llama_model_load_from_file", watched)
    source = str(write_gguf(tmp_path / "tiny.gguf"))
    loader.load(
        ModelSpec(source=source, split_mode="ROW", tensor_split=[3, 1], main_gpu=1), tmp_path
    )
    assert seen == [(lib.LLAMA_SPLIT_MODE_ROW, 1, [3, 1, 0])]
    with pytest.raises(LoadError, match="at most"):
        loader.load(ModelSpec(source=source, tensor_split=[1] * 99), tmp_path)
