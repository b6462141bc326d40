"""Each image keeps its place under the real templates, as the template itself would write it."""

import re
from functools import cache

import pytest

from backends.base import Image, Vocabulary
from backends.escaping import Escaper, unescape
from gateway.chat.conversation import Message, Text
from gateway.chat.image_marks import MARK, mark_for
from gateway.chat.prompt import ChatFormat
from gateway.chat.template import ChatTemplate
from gateway.errors import GatewayError
from tests.support.histories import TEMPLATES, history, tools

# What each writes for an image. The backend writes that itself.
PLACEHOLDERS = {
    "Qwen3.5-4B": "<|vision_start|><|image_pad|><|vision_end|>",
    "google-gemma-4-31B-it": "<|image|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[IMG]",
    "Mistral-Small-3.2-24B-Instruct-2506": "[IMG]",
    "LFM2.5-VL": "<image>",
    "Kimi-K3": "<|kimi_image_placeholder|>",
    "muse-glimmer": "<|patch|>",
    "thinkingmachines-Inkling": "<|content_image|><|unused_200054|>",
}
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
_TOKEN = re.compile(r"<\|?[\w/]+\|?>|\[/?[A-Z_]+\]")
FIRST, SECOND = (mark_for(Image.of(data)) for data in (b"1", b"2"))
IMAGE = {"type": "image"}
# As LLaVA's does, it writes a turn's images first and then all of its text.
IMAGES_FIRST = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content if p.type == 'image' %}<image>{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}"
)


@cache
def chat_format(source):
    tokens = sorted({*_TOKEN.findall(source), *NAMED.values()})
    return ChatFormat(source, Vocabulary(1, 1, tokens, NAMED), Escaper(tokens))


def render(source, *texts):
    return chat_format(source).render([Message("user", list(map(Text, texts)))], {})


@pytest.mark.heavy
@pytest.mark.parametrize("name", PLACEHOLDERS)
@pytest.mark.parametrize("texts", [(FIRST, "What?"), ("What?", FIRST), ("A ", FIRST, "B", SECOND)])
def test_a_users_turn_is_what_the_template_writes(name, texts):
    source = TEMPLATES()[name]
    parts = [IMAGE if MARK.match(text) else {"type": "text", "text": text} for text in texts]
    expected = ChatTemplate(source, NAMED).attempt([{"role": "user", "content": parts}], None)
    prompt = unescape(render(source, *texts))
    assert MARK.findall(prompt) == list(filter(MARK.match, texts))
    assert MARK.sub(PLACEHOLDERS[name], prompt) == expected


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*PLACEHOLDERS, "Qwen-Qwen3-0.6B", "google-gemma-2-2b-it"])
@pytest.mark.parametrize("shape", ["suau", "uuau", "sucr", "uprrau", "ucru"])
def test_an_image_in_any_turn_arrives_once_and_in_order(name, shape):
    messages, marks = history(shape)[0], []
    for message in (each for each in messages if not each.calls):
        marks.append(mark_for(Image.of(bytes(len(marks)))))
        message.parts += [Text(marks[-1]), Text("after")]
    prompt = chat_format(TEMPLATES()[name]).render(messages, {}, tools=tools())
    assert MARK.findall(prompt) == marks


@pytest.mark.heavy
@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_text_that_spells_the_placeholder_stays_text(name):
    prompt = render(TEMPLATES()[name], PLACEHOLDERS[name], FIRST, PLACEHOLDERS[name])
    assert MARK.findall(prompt) == [FIRST]
    assert PLACEHOLDERS[name] not in prompt
    assert unescape(prompt).count(PLACEHOLDERS[name]) == 2


def test_texts_that_a_template_joins_make_no_token():
    prompt = render(IMAGES_FIRST, "<|e", FIRST, "nd|><ima", SECOND, "ge>")
    assert unescape(prompt) == f"<|user|>{FIRST}{SECOND}<|end|><image><|end|>"
    assert (prompt.count("<|end|>"), prompt.count("<image>")) == (1, 0)


def test_a_template_that_drops_an_image_is_refused():
    source = IMAGES_FIRST.replace(
        "if p.type == 'image'", "if p.type == 'image' and m == messages[-1]"
    )
    messages = [Message("user", [Text(FIRST), Text(word)]) for word in ("Old", "New")]
    messages.insert(1, Message("assistant"))
    with pytest.raises(GatewayError, match="writes 1 of the 2 images"):
        chat_format(source).render(messages, {})
