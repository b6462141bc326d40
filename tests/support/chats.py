"""Chats as tokens, framed by the scripted tokenizer's control tokens."""

import numpy as np

from tests.support.scripted import END, PIECES

START = PIECES.index(b"<|im_start|>")
OPENING = [START, 11, 12]
# What a thinking template adds for the reply, and drops from the next turn.
THINK = [13, 14]


def text(seed, length):
    return np.random.default_rng(seed).integers(20, 250, length).tolist()


def turn(seed, length):
    return [*OPENING, *text(seed, length), END, 10]


SYSTEM = turn(0, 400)
