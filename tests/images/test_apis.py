"""Images through each API, on a scripted model that replies to ECHO with the colours it saw."""

import base64
import json
import shlex

import openai
import pytest

from gateway.inference.images.files import MAX_IMAGES
from tests.support import batches, comply, messages, ollama_clients, responses
from tests.support.accounts import new_key
from tests.support.pictures import (
    BLUE,
    GREEN,
    RED,
    encoded,
    for_anthropic,
    for_chat,
    for_responses,
    plain,
    turn,
)
from tests.support.scripted import ECHO, TILE_TOKENS, say
from tests.support.server import run
from tests.support.wire import CHAT, chat, chat_stream, joined

pytestmark = pytest.mark.heavy

FRAME_TOKENS = len("<img></img>")
NOTE = "[The tool returned an image, which this model cannot read.]"
CALL = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
USE = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
IS_RED = {"type": "predicate", "instructions": "Is it red?"}
here_and_upstream = pytest.mark.parametrize("model", ["chat", "far"])


def said(server, *content, **fields):
    return chat(server, [turn(*content)], **fields).choices[0].message.content


def refusal(server, *content, path=CHAT, status=400, **fields):
    body = {"model": "chat", "messages": [turn(*content)]} | fields
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def shown(server, history, model="chat"):
    response = server.http.post("/apply-template", json={"model": model, "messages": history})
    return response.json()["prompt"]


def asked(*content):
    return turn(*content, kind="input_text")


def test_images_stand_in_their_places_among_the_text(eyes):
    content = "A", for_chat(plain(RED)), "B<img>", for_chat(plain(BLUE, (128, 9), "GIF"))
    assert (
        "user\nA<img>[8 image tokens]</img>B<img><img>[16 image tokens]</img><|im_end|>"
        in shown(eyes, [turn(*content)])
    )
    chunks = chat_stream(eyes, [turn(*content, for_chat(plain(RED)), ECHO)], n=2)
    assert joined(chunks, 0) == joined(chunks, 1) == f"{RED} {BLUE} {RED}"


@pytest.mark.parametrize(("detail", "tiles"), [("low", 1), ("auto", 3), ("original", 3)])
def test_every_count_has_the_images_tokens(eyes, detail, tiles):
    picture = plain(RED, (192, 20))
    text = chat(eyes, say("ok")).usage.prompt_tokens
    total = text + FRAME_TOKENS + tiles * TILE_TOKENS
    history = [turn(for_chat(picture, detail), say("ok"))]
    assert chat(eyes, history).usage.prompt_tokens == total
    counted = eyes.http.post("/tokenize", json={"model": "chat", "messages": history})
    assert counted.json()["count"] == total
    assert responses.count(eyes, input=[asked(for_responses(picture, detail), say("ok"))]) == total
    count = messages.client_of(eyes).messages.count_tokens
    full = count(model="chat", messages=[turn(for_anthropic(picture), say("ok"))]).input_tokens
    assert full == text + FRAME_TOKENS + 3 * TILE_TOKENS


@here_and_upstream
def test_each_api_takes_images_in_turns_and_in_results(eyes, model):
    red, blue = plain(RED), plain(BLUE, kind="GIF")
    assert said(eyes, for_chat(red), ECHO, for_chat(blue), model=model) == f"{RED} {BLUE}"

    output = {"type": "function_call_output", "call_id": "1", "output": [for_responses(blue)]}
    items = [asked(ECHO, for_responses(red)), CALL, output]
    assert responses.create(eyes, model=model, input=items).output_text == f"{RED} {BLUE}"

    result = {"type": "tool_result", "tool_use_id": "1", "content": [for_anthropic(blue)]}
    turns = [turn(ECHO, for_anthropic(red)), turn(USE, role="assistant"), turn(result)]
    reply = messages.create(messages.client_of(eyes), model=model, messages=turns)
    assert reply.content[0].text == f"{RED} {BLUE}"

    ollama = ollama_clients.sdk(eyes)
    turns = [
        {"role": "user", "content": ECHO, "images": [red]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]},
        {"role": "tool", "content": "", "images": [blue]},
    ]
    assert ollama.chat(model, turns).message.content == f"{RED} {BLUE}"
    assert ollama.generate(model, ECHO, images=[blue, red]).response == f"{BLUE} {RED}"


def test_a_raw_prompt_places_its_images_by_their_tags(eyes):
    images, generate = list(map(plain, (RED, GREEN, BLUE))), ollama_clients.sdk(eyes).generate
    reply = generate("chat", f"[img-2] and [img-0] [img-7]{ECHO}", raw=True, images=images)
    assert reply.response == f"{GREEN} {BLUE} {RED}"
    assert reply.prompt_eval_count == len(f" and  [img-7]{ECHO}") + 3 * (FRAME_TOKENS + TILE_TOKENS)


@here_and_upstream
def test_a_response_keeps_its_images_and_reads_files(eyes, model):
    file = eyes.client.files.create(file=("a.png", plain(GREEN)), purpose="vision")
    assert file.purpose == "vision"
    stored = {"type": "input_image", "file_id": file.id}
    content = for_responses(plain(RED)), stored, say("ok")
    first = responses.create(eyes, model=model, input=[asked(*content)])
    [item] = eyes.client.responses.input_items.list(first.id)
    assert (item.content[0].image_url, item.content[1].file_id) == (
        content[0]["image_url"],
        file.id,
    )
    later = {"model": model, "input": [asked(for_responses(plain(BLUE)), ECHO)]}
    second = responses.create(eyes, previous_response_id=first.id, **later)
    assert second.output_text == f"{RED} {GREEN} {BLUE}"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    eyes.client.files.delete(file.id)
    gone = responses.post(eyes, previous_response_id=first.id, **later)
    assert (gone.status_code, gone.json()["error"]["param"]) == (404, "previous_response_id")


def test_batches_and_decisions_take_images(eyes):
    lines = [batches.line(c, messages=[turn(for_chat(plain(c)), ECHO)]) for c in (RED, BLUE)]
    _, results, _ = batches.finished(eyes.client, batches.submit(eyes.client, lines))
    assert batches.said(results) == [(RED, RED), (BLUE, BLUE)]

    def decided(*content):
        body = {"model": "chat", "input": [asked("Look.", *content)], "questions": [IS_RED]}
        reply = eyes.http.post("/v1/decisions", json=body).json()
        return reply["usage"]["input_tokens"], reply["answers"]

    (text, _), red, blue = decided(""), *(decided(for_responses(plain(c))) for c in (RED, BLUE))
    assert red[0] == blue[0] == text + FRAME_TOKENS + TILE_TOKENS
    assert red[1] != blue[1]


def test_an_image_is_fetched_once_from_a_listed_host(eyes, site):
    address = f"http://127.0.0.1:{site.server_port}"
    image = for_chat(f"{address}/red.png")
    assert said(eyes, image, image, ECHO) == f"{RED} {RED}"
    [(_, headers)] = site.asked
    assert not {"Authorization", "Cookie"} & headers.keys()
    problem = refusal(eyes, image, for_chat(f"{address}/missing"))
    assert problem["param"] == "messages[0].content[1]"
    assert "twice `max_body_mb`" in refusal(eyes, for_chat(f"{address}/endless"))["message"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    ],
)
def test_base64_is_read_as_programs_write_it(eyes, spell):
    long = plain(RED) + bytes(range(256)) * 1000
    assert said(eyes, for_chat(f"DATA:text/plain;charset=x;base64,{spell(long)}"), ECHO) == RED


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (plain(RED)[:-30], "is damaged or cut short"),
        (b"%PDF-1.7", "is not a PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,a*bc", "is not valid base64"),
        ("data:image/svg+xml,<svg/>", "is a data URL that lacks"),
        ("file:///nowhere/red.png", "needs a data URL"),
        ("red.png", "needs a data URL"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_a_400_that_names_it(eyes, given, words):
    problem = refusal(eyes, for_chat(plain(RED)), "and", for_chat(given), stream=True)
    assert f"The image in `messages[0].content[2]` {words}" in problem["message"]
    assert problem["param"] == "messages[0].content[2]"


def test_each_api_names_the_bad_image_in_its_own_terms(eyes):
    good, bad = plain(RED), plain(RED)[:-30]
    output = {"type": "function_call_output", "call_id": "1", "output": [for_responses(bad)]}
    response = responses.post(eyes, input=[asked(for_responses(good)), CALL, output])
    assert response.json()["error"]["param"] == "input[2].output[0]"
    turns = [turn(for_anthropic(good), for_anthropic(bad))]
    assert (
        "`messages[0].content[1]`" in messages.failure(messages.client_of(eyes), messages=turns)[2]
    )
    response = ollama_clients.post(eyes, "generate", images=[encoded(good), encoded(bad)])
    assert "`images[1]`" in ollama_clients.refusal(response)


def test_too_many_images_are_refused(eyes):
    problem = refusal(eyes, *[for_chat(b"")] * (MAX_IMAGES + 1))
    assert f"the most is {MAX_IMAGES}" in problem["message"]
    assert refusal(eyes, *[for_chat(plain(RED))] * 60)["code"] == "context_length_exceeded"


def test_a_text_model_refuses_an_image_but_reads_a_note_for_a_tools(eyes, site):
    image = for_chat(f"http://127.0.0.1:{site.server_port}/red.png")
    assert "'script' reads only text" in refusal(eyes, image, model="script")["message"]
    history = [turn("Look."), turn("Shot:", image, role="tool")]
    assert f"Shot:\n{NOTE}" in shown(eyes, history, "script")
    assert site.asked == []
    output = {"type": "function_call_output", "call_id": "1", "output": [for_responses(b"")]}
    noted = output | {"output": NOTE}
    for model in ("script", "far-blind"):
        replies = [
            responses.create(eyes, model=model, input=[asked(say("ok")), CALL, each])
            for each in (output, noted)
        ]
        assert replies[0].usage.input_tokens == replies[1].usage.input_tokens


def test_old_turns_go_with_their_images(eyes):
    old = [turn(for_chat(plain(RED, (256, 9)))), turn("Yes.", role="assistant")]
    reply = chat(eyes, [*old * 5, turn(for_chat(plain(BLUE)), ECHO)], model="forgets")
    assert reply.dropped["messages"] == 6
    assert reply.choices[0].message.content == f"{RED} {RED} {BLUE}"


@pytest.mark.parametrize("padding", [0, 9, 20, 31])
def test_a_sliding_context_never_cuts_an_image(eyes, padding):
    images = [for_chat(plain(f"#0000{shade:02}", (256, 9))) for shade in range(9)]
    history = [turn("x" * padding, *images, say("ok"))]
    prompt = shown(eyes, history, "slides")
    assert 2 < prompt.count("<img>[32 image tokens]</img>") == prompt.count("img>") / 2 < 9
    assert chat(eyes, history, model="slides", max_tokens=1).dropped["tokens"] > 0


def test_a_miss_names_the_image_or_the_character_that_changed(eyes):
    def parting(colour, word):
        content = "Misses " * 9, for_chat(plain(RED)), for_chat(plain(colour)), word * 20, say("ok")
        found = chat(eyes, [turn(*content)]).timings["cache"].get("parted_at", {})
        return found.get("image"), found.get("character")

    parting(GREEN, "a")
    assert parting(BLUE, "a") == (1, None)
    assert parting(BLUE, "b") == (None, 63)


def test_the_lists_say_which_models_see(eyes):
    cards = {each.id: "vision" in each.capabilities for each in eyes.client.models.list()}
    assert all(cards[name] for name in ("chat", "far", "far-unlisted"))
    assert not any(cards[name] for name in ("script", "far-blind"))
    assert "vision" in ollama_clients.sdk(eyes).show("chat").capabilities
    printed = run("launch", "opencode", "--print", "--url", eyes.origin, home=eyes.folder).stdout
    config = next(w for w in shlex.split(printed) if w.startswith("OPENCODE_CONFIG_CONTENT="))
    models = json.loads(config.partition("=")[2])["provider"]["hearthgate"]["models"]
    assert models["chat"]["modalities"]["input"] == ["text", "image"]
    assert "modalities" not in models["script"]


def test_a_key_pays_for_images_and_cannot_name_anothers_file(start):
    with start(model='[models.sees]\nsource = "a/sees"\nbackend = "scripted"') as server:
        owner, other = new_key(server), new_key(server, budget=60)
        file = owner.client.files.create(file=plain(RED), purpose="user_data")
        ask = {"model": "sees", "input": [asked({"type": "input_image", "file_id": file.id}, ECHO)]}
        assert owner.client.responses.create(**ask).output_text == RED
        with pytest.raises(openai.NotFoundError, match="no file"):
            other.client.responses.create(**ask)
        wide = for_responses(plain(RED, (256, 9)))
        with pytest.raises(openai.RateLimitError, match="budget"):
            other.client.responses.create(model="sees", input=[asked(wide)])
        assert other.client.responses.create(model="sees", input="Hi", max_output_tokens=1).usage


@pytest.mark.filterwarnings("ignore:jsonschema.RefResolver")
@pytest.mark.parametrize("suite", ["open-responses", "openai-chat", "anthropic"])
def test_llm_complys_image_checks_pass(eyes, suite):
    assert comply.failures(eyes, suite, only="image-input") == {}
