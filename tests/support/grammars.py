"""Checks text against grammars, and writes random text under them, without a model."""

import numpy as np

from backends.base import Grammar
from backends.engine.grammar import Compiler
from gateway.constraints.answer import OutputFormat, text_constraint
from tests.support.scripted import END, PIECES, ScriptedTokenizer

_compiler = Compiler(ScriptedTokenizer())


def compiled(source, markers=()):
    return _compiler.compile(Grammar(source, tuple(markers)))


def for_schema(schema):
    constraint = text_constraint(OutputFormat("json", schema, "guided_json"))
    return compiled(constraint.source), constraint.unenforced


def accepts(grammar, text):
    opening, data = b"".join(PIECES[token] for token in grammar.opening), text.encode()
    matcher = grammar.matcher.deep_copy()
    rest = list(data[len(opening) :])
    taken = data.startswith(opening) and matcher.try_consume_tokens(rest) == len(rest)
    return taken and matcher.is_accepting()


def ramble(grammar, seed, most=3000):
    """A random reply that the grammar allows, leaning to whatever closes it. None if too long."""
    random, guide, tokens = np.random.default_rng(seed), grammar.guide(), list(grammar.opening)
    weights = np.where(np.arange(len(PIECES)) < 128, 1.0, 0.02)
    weights[[*b'"]}', END]] = 30, 4, 4, 30
    weights[[*b",0123456789"]] = [4] + [0.5] * 10
    while not guide.is_finished and len(tokens) < most:
        mask = np.unpackbits(
            np.frombuffer(guide.mask(), np.uint8), count=len(PIECES), bitorder="little"
        )
        token = int(random.choice(len(PIECES), p=weights * mask / (weights * mask).sum()))
        if token == END:
            break
        tokens += [token, *guide.advance(token)]
    return b"".join(PIECES[token] for token in tokens).decode() if len(tokens) < most else None
