"""Plans a reply under a template, and takes what a model might write through grammar and parser."""

import json
import re
from dataclasses import dataclass, field
from functools import cache
from random import Random

from backends.base import Delta, Grammar, Vocabulary
from backends.engine.grammar import Compiler
from backends.engine.stops import TextStream
from backends.escaping import Escaper, any_of, unescape
from gateway.chat.conversation import Conversation, Message, Text, Tool
from gateway.chat.events import ArgumentsDelta, CallStart, Finish, ReasoningDelta, TextDelta
from gateway.chat.formats.registry import NATIVE_FORMATS
from gateway.chat.parser import ChatParser
from gateway.chat.plan import plan_chat
from gateway.chat.prompt import ChatFormat
from gateway.chat.syntax.pieces import spell

# What real vocabularies have as control tokens.
_CONTROL = re.compile(
    r"<[|｜](?!DSML)[^\s<>]+[|｜]>|<\|\w+>|<\w+\|>|｜DSML｜|\]<\]minimax\[>\[|\[/?[A-Z_]{4,}\]"
)
END = "<|end_of_reply|>"


def control_tokens(text):
    return sorted(set(_CONTROL.findall(text)))


class ByteTokenizer:
    """A token for each byte, and for each of the control tokens that it is given."""

    adds_space = False

    def __init__(self, control, ends=()):
        control = list(dict.fromkeys([END, *ends, *control]))
        self._pieces = [bytes([byte]) for byte in range(256)] + [each.encode() for each in control]
        self._ids = {each: 256 + at for at, each in enumerate(control)}
        self._splitter = re.compile(f"({any_of(control)})")
        self.hidden_tokens = frozenset(self._ids.values())
        self.end_tokens = frozenset(self._ids[each] for each in (END, *ends))
        named = {"bos_token": "<s>", "eos_token": END}
        self.vocabulary = Vocabulary(len(self._pieces), 64, control, named)

    def encode(self, text, add_special=False):
        parts = self._splitter.split(text)
        return [
            t for p in parts for t in ([self._ids[p]] if p in self._ids else unescape(p).encode())
        ]

    def piece(self, token):
        return self._pieces[token]


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    # Each call's name and the text of its arguments.
    spelled: list = field(default_factory=list)
    finish: str | None = field(default=None, compare=False)

    @property
    def calls(self):
        return [(name, json.loads(text)) for name, text in self.spelled]

    @property
    def parts(self):
        return self.reasoning, self.content, self.calls


def parse(shape, pieces, finish="stop"):
    """`pieces` are bytes, as the engine has them."""
    parser, stream = ChatParser(shape), TextStream([])
    deltas = [Delta(0, stream.push(piece)[0]) for piece in pieces]
    return fold(parser, [*deltas, Delta(0, finish_reason=finish)])


def fold(parser, deltas):
    reply = Reply()
    for event in (event for delta in deltas for event in parser.parse(delta)):
        match event:
            case ReasoningDelta():
                reply.reasoning += event.text
            case TextDelta():
                reply.content += event.text
            case CallStart():
                reply.spelled.append([event.name, ""])
            case ArgumentsDelta():
                reply.spelled[-1][1] += event.text
            case Finish():
                reply.finish = event.reason
    return reply


class Model:
    """A template and a tokenizer, with no weights."""

    def __init__(self, source, tokenizer=None, tool_format="auto"):
        self.tokenizer = tokenizer = tokenizer or ByteTokenizer(control_tokens(source))
        vocabulary = tokenizer.vocabulary
        self.chat = ChatFormat(source, vocabulary, Escaper(vocabulary.control_tokens), tool_format)
        self.reply = self.chat.reply
        self.compiler = Compiler(tokenizer)

    def plan(self, tools=(), messages=None, **fields):
        """`tools` are as in OpenAI's API."""
        tools = [Tool(**tool["function"]) for tool in tools]
        messages = messages or [Message("user", [Text("Hi")])]
        return plan_chat(self.chat, Conversation(messages=messages, tools=tools, **fields))

    def compile(self, plan):
        return self.compiler.compile(Grammar(plan.constraint.source, self.reply.markers))

    def refusal(self, plan, text):
        """Why the engine would not let a model write `text` and end, or None if it would.

        A control token must go in whole, so a grammar that forces a part of one refuses it.
        """
        tokens, grammar = self.tokenizer.encode(text, False), self.compile(plan)
        guide, forced, end = grammar.guide(), list(grammar.opening), min(self.tokenizer.end_tokens)
        for at, token in enumerate([*tokens, end]):
            if forced:
                is_allowed = token == forced.pop(0)
            elif guide.is_finished:
                is_allowed = at == len(tokens)
            elif (is_allowed := guide.mask()[token // 8] >> token % 8 & 1) and at < len(tokens):
                forced = guide.advance(token)
            if not is_allowed:
                written = b"".join(map(self.tokenizer.piece, tokens[:at]))[-60:]
                return f"{self.tokenizer.piece(token)} after {written}, with {forced} forced"
        return None

    def read(self, plan, text):
        """What the parser makes of `text`, which must be the same whole and byte by byte."""
        data = text.encode()
        whole = parse(plan.shape, [data])
        assert parse(plan.shape, [data[at : at + 1] for at in range(len(data))]) == whole
        return whole

    def ramble(self, plan, seed, fragments, most=1500):
        """A random reply that the grammar allows, made of `fragments` where it may be."""
        random, grammar = Random(seed), self.compile(plan)
        matcher, tokens = grammar.matcher.deep_copy(), list(grammar.opening)
        wishes = [self.tokenizer.encode(each, False) for each in fragments]
        while len(tokens) < most and not matcher.is_stopped():
            if matcher.is_accepting() and random.random() < 0.3:
                break
            wish = random.choice(wishes)
            if not (wish := wish[: matcher.validate_tokens(wish)]) and random.random() < 0.1:
                mask = matcher.compute_bitmask()
                allowed = [t for t in range(33, 127) if mask[t // 8] >> t % 8 & 1]
                wish = random.sample(allowed, bool(allowed))
            matcher.consume_tokens(wish)
            forced = matcher.compute_ff_tokens()
            matcher.consume_tokens(forced)
            assert not matcher.is_error(), matcher.get_error()
            tokens += wish + forced
        return b"".join(map(self.tokenizer.piece, tokens)).decode() if len(tokens) < most else None


@cache
def family(name):
    """A model that has been set to a format, and has that format's control tokens."""
    form = NATIVE_FORMATS[name]
    tokens = control_tokens(f"{form.fixed_text} {form.thinking}")
    header = spell(form.separator) or "<|assistant|>"
    source = (
        "{# <think> #}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        f"{{{{ '{header}' if add_generation_prompt }}}}"
    )
    return Model(source, ByteTokenizer(tokens), name)
