"""Where in a prompt a later one is likely to part from it, and so where to take checkpoints.

Every chat template puts a control token between turns, after the tools and before the reply. So
those tokens show the places, and no API has to name them.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection

import numpy as np

# Reading fewer tokens than this again costs less than a checkpoint and the pass that it ends.
LEAST_GAP = 16
# The chance that a mark is used, against that of others.
LIKELY, FILLER = 1.0, 0.1
_MOST_FILLERS = 12
_FILLER_GAP = 512


def find_marks(prompt: "array[int]", length: int, controls: Collection[int]) -> dict[int, float]:
    """Positions up to `length`, each with its chance."""
    turns = _turn_starts(prompt, length, controls)
    # The first ones end the system prompt and the tools. The last one comes before the reply,
    # which the next turn may spell otherwise, and the one before that opens the question.
    marks = dict.fromkeys(turns[:2] + turns[-2:], LIKELY)
    if length >= LEAST_GAP and length - max(marks, default=0) > min(2 * LEAST_GAP, length // 12):
        marks[length] = LIKELY
    for position in _fillers(length, turns):
        if all(abs(position - mark) >= LEAST_GAP for mark in marks):
            marks[position] = FILLER
    return marks


def _turn_starts(prompt: "array[int]", length: int, controls: Collection[int]) -> list[int]:
    """Each control token is at one of them, or less than `LEAST_GAP` after one."""
    turns = [0]
    is_control = np.isin(np.frombuffer(prompt, np.intc, length), list(controls))
    for position in np.flatnonzero(is_control).tolist():
        if position - turns[-1] >= LEAST_GAP:
            turns.append(position)
    return turns[1:]


def _fillers(length: int, turns: list[int]) -> list[int]:
    """They bound the loss where prompts part in the middle of a text or of a long history."""
    if length < _FILLER_GAP // 2:
        return []
    # Some templates put the system prompt and the first question in one turn.
    near_end = length - length // _MOST_FILLERS
    step = max(_FILLER_GAP, length // _MOST_FILLERS)
    positions = [near_end]
    for position in range(near_end - step, step // 2, -step):
        after = bisect_left(turns, position)
        near = [t for t in turns[max(0, after - 1) : after + 1] if abs(t - position) <= step // 2]
        positions.append(near[0] if near else position)
    return positions
