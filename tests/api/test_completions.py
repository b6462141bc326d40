import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.scripted import say
from tests.support.wire import COMPLETIONS, COUNTING, complete, complete_stream, refused

TEXT = "The quick brown fox jumps over the lazy dog"


def test_the_sdk_completes(server):
    reply = server.client.completions.create(
        model="chat", prompt=COUNTING, max_tokens=3, temperature=0
    )
    assert reply.choices[0].text == " 6,"


def test_without_a_limit_it_runs_to_the_end(script):
    [choice] = complete(script, say("x" * 100)).choices
    assert (choice.text, choice.finish_reason) == ("x" * 100, "stop")


def test_the_end_of_the_context_cuts_a_reply(script):
    reply = complete(script, [65] * 4090, ignore_eos=True, max_tokens=1000)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")
    assert complete(script, [65] * 4096, max_tokens=0).usage.total_tokens == 4096
    assert refused(script, COMPLETIONS, prompt=[65] * 4096)["code"] == "context_length_exceeded"


def test_lists_of_prompts_are_numbered_prompt_by_prompt(script):
    prompts = [say("aaaa"), say("b")]
    reply = complete(script, prompts, n=2)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(["aaaa", "aaaa", "b", "b"]))
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    chunks = complete_stream(script, prompts, n=2, echo=True)
    assert [chunk.choices[0].index for chunk in chunks[:4]] == [0, 1, 2, 3]
    assert "".join(c.choices[0].text for c in chunks if c.choices[0].index == 3) == prompts[1] + "b"


def test_too_many_choices_are_refused(script):
    assert "2048" in refused(script, COMPLETIONS, prompt=["a"] * 1025, n=2)["message"]


def test_token_ids_give_what_their_text_gives(script):
    ids = list(TEXT.encode())
    texts = [
        complete(script, p, temperature=0, max_tokens=4).choices[0].text for p in (TEXT, ids, [ids])
    ]
    assert len(set(texts)) == 1


@pytest.fixture(scope="session")
def scored(chat_folder, reference_tokenizer):
    """Tokens, and the logprob that transformers gives each after the first."""
    # Longer than the rows of one pass, and cached by the second case.
    ids = reference_tokenizer.encode(" ".join(f"{TEXT} {number}." for number in range(9)))
    model = AutoModelForCausalLM.from_pretrained(chat_folder, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return ids, rows[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.heavy
def test_echo_scores_every_prompt_token_as_transformers_does(
    server, unquantised, backend, scored, max_tokens
):
    ids, expected = scored

    def errors(reply):
        given = reply.choices[0].logprobs.token_logprobs[1 : len(ids)]
        return (torch.tensor(given) - expected).abs()

    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = complete(server, [ids], **fields)
    logprobs = reply.choices[0].logprobs
    assert (reply.usage.prompt_tokens, len(logprobs.tokens)) == (len(ids), len(ids) + max_tokens)
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    # Q8_0 is this far from float32 on average.
    assert errors(reply).mean() < 0.06
    worst = errors(complete(unquantised, [ids], **fields)).max()
    assert worst < {"llama": 0.05, "torch": 1e-3}[backend]
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert reply.choices[0].text.startswith(token, offset)


def test_an_end_token_keeps_its_logprob_entry(script):
    """lm-eval drops the last entry, which must therefore not be a prompt token."""
    [choice] = complete(script, say(""), echo=True, logprobs=1, max_tokens=1).choices
    assert choice.logprobs.tokens == [*say(""), "<|im_end|>"]
    assert choice.text == say("")


def test_a_stream_with_echo_and_logprobs_folds_to_the_plain_reply(script):
    fields = {"prompt": "é " + say("one two é"), "echo": True, "logprobs": 2}
    [plain] = complete(script, **fields).choices
    pieces = [chunk.choices[0] for chunk in complete_stream(script, **fields)]
    assert "".join(piece.text for piece in pieces) == plain.text
    for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        streamed = [item for piece in pieces for item in getattr(piece.logprobs, field)]
        assert streamed == getattr(plain.logprobs, field)
    assert plain.logprobs.tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"]


def test_suffix_builds_a_fill_in_prompt_and_keeps_markers_as_text(script):
    reply = complete(script, "a<|fim_middle|>", suffix="b", max_tokens=3)
    same = [258, *b"a<|fim_middle|>", 259, *b"b", 260]
    assert reply.usage.prompt_tokens == len(same)
    assert reply.choices[0].text == complete(script, same, max_tokens=3).choices[0].text


def test_suffix_is_refused_where_the_model_has_no_fill_in_tokens(server):
    assert refused(server, COMPLETIONS, suffix="end")["param"] == "suffix"


def test_lm_evals_tokenizer_probes(server, reference_tokenizer):
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    text = f"<|im_start|>{TEXT} 🦔"
    body = {"prompt": text, "add_special_tokens": False}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert tokens == reference_tokenizer.encode(text)
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    stops = ["\n\n", "Q:", "</s>", "<|im_end|>", "Question:", " 7"]
    reply = complete(server, COUNTING, stop=stops, temperature=0, max_tokens=9)
    assert reply.choices[0].text == " 6,"
