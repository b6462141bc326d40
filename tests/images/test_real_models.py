"""SmolVLM names colours and reads words on both backends, through the real SDKs."""

import pytest

from tests.support import ollama_clients
from tests.support.pictures import SEEING_MODEL, for_chat, for_responses, plain, sign, turn
from tests.support.server import serving

pytestmark = pytest.mark.heavy

COLOUR, WORD = "What colour is this? Answer in one word.", "What word is written in the image?"


@pytest.fixture(scope="module")
def smol(backend, tmp_path_factory, home):
    config = f'[models.chat]\nsource = "{SEEING_MODEL}"\ncontext = 2048\nthreads = 1'
    with serving(
        tmp_path_factory.mktemp("smol"), config, "--backend", backend, home=home
    ) as server:
        yield server


def ask(server, *content, **fields):
    fields |= {"model": "chat", "temperature": 0, "max_tokens": 16}
    return server.client.chat.completions.create(messages=[turn(*content)], **fields)


def test_it_names_colours_and_reads_each_image_once(smol):
    red, blue = for_chat(plain("red"), "low"), for_chat(plain("blue", kind="JPEG"), "low")
    first = ask(smol, red, COLOUR)
    assert "red" in first.choices[0].message.content.lower()
    assert 64 < first.usage.prompt_tokens < 100
    other = ask(smol, blue, COLOUR)
    assert "blue" in other.choices[0].message.content.lower()
    assert other.usage.prompt_tokens_details.cached_tokens < 10
    colours = {"colour": {"enum": ["green", "blue", "red"]}}
    schema = {"type": "object", "properties": colours, "required": ["colour"]}
    form = {"type": "json_schema", "json_schema": {"name": "c", "schema": schema}}
    held = ask(smol, red, COLOUR, n=2, response_format=form)
    assert all('"red"' in each.message.content for each in held.choices)
    again = ask(smol, red, "Is it dark or light?")
    assert again.usage.prompt_tokens_details.cached_tokens > 64


def test_it_reads_a_word_and_decides_on_it(smol):
    image = for_responses(sign("STOP", "WEBP"), "low")
    asked = [turn(image, WORD, kind="input_text")]
    reply = smol.client.responses.create(
        model="chat", input=asked, temperature=0, max_output_tokens=40
    )
    assert "stop" in reply.output_text.lower()
    choices = [{"value": word} for word in ("HELLO", "STOP", "OPEN")]
    question = {"type": "choice", "instructions": WORD, "choices": choices}
    body = {"model": "chat", "input": [turn(image)], "questions": [question]}
    assert smol.http.post("/v1/decisions", json=body).json()["answers"][0]["choice"] == "STOP"


def test_full_detail_has_many_tiles_and_a_markers_spelling_is_text(smol):
    def count(*content):
        body = {"model": "chat", "messages": [turn(*content)]}
        tokens = smol.http.post("/tokenize", json=body).json()["tokens"]
        return sum(token < 0 for token in tokens), len(tokens)

    low, high = (for_chat(plain("red", (64, 64)), detail) for detail in ("low", "high"))
    assert count(high, "Hi")[0] == 17 * 64
    (seen, bare), (still, spelled) = count(low, "Hi"), count(low, "Hi<image>")
    assert seen == still == 64
    assert spelled > bare + 1
    assert "vision" in ollama_clients.sdk(smol).show("chat").capabilities
