"""Merges the token runs of all answers into a tree, so that what they share is read once."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from backends.base import Ask, Stretch


class Path(NamedTuple):
    """An answer's tokens, after the trunk."""

    tokens: list[int]
    # The tokens before this one are its cue, whose probability is not its own.
    first_scored: int
    # Whether the last token may run on into what follows the answer.
    or_longer: bool


@dataclass(slots=True)
class _Node:
    children: dict[int, "_Node"] = field(default_factory=dict)
    # The answers that need each ask, by its token and `or_longer`.
    asks: dict[tuple[int, bool], list[int]] = field(default_factory=lambda: defaultdict(list))


class Forest:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self.tokens = 0
        self._answers = 0
        # For each ask, in order, the answers that it is a part of.
        self._users: list[list[int]] = []

    def plant(self, trunk: list[int], paths: list[Path]) -> None:
        root = _Node()
        for path in paths:
            self._insert(root, path)
        unlaid = [(-1, trunk[:], root)]
        while unlaid:
            node = self._lay(*unlaid.pop())
            parent = len(self.stretches) - 1
            unlaid += [(parent, [token], child) for token, child in reversed(node.children.items())]

    def totals(self, logprobs: list[float]) -> list[float]:
        """The logprob of each answer, in the order of planting, from those of the asks."""
        totals = [0.0] * self._answers
        for logprob, answers in zip(logprobs, self._users, strict=True):
            for answer in answers:
                totals[answer] += logprob
        return totals

    def _insert(self, node: _Node, path: Path) -> None:
        """The last token is only asked about. The model need not read it."""
        for at, token in enumerate(path.tokens):
            is_last = at == len(path.tokens) - 1
            if at >= path.first_scored:
                node.asks[token, is_last and path.or_longer].append(self._answers)
            if not is_last:
                node = node.children.setdefault(token, _Node())
        self._answers += 1

    def _lay(self, parent: int, tokens: list[int], node: _Node) -> _Node:
        """Make one stretch, which runs on until the tree forks, and return its last node."""
        asks = []
        while True:
            asks += [Ask(len(tokens) - 1, *each) for each in node.asks]
            self._users += node.asks.values()
            if len(node.children) != 1:
                break
            [(token, node)] = node.children.items()
            tokens.append(token)
        self.stretches.append(Stretch(parent, tokens, asks))
        self.tokens += len(tokens)
        return node
