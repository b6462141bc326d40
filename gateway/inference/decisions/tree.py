"""Merges the token runs of all answers into a tree, so that what they share is read once."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from backends.base import Ask, Stretch


class Path(NamedTuple):
    """One way to write an answer."""

    tokens: list[int]
    # Whether the last token may run on into what follows the answer.
    or_longer: bool = False


class Fan(NamedTuple):
    """A question: its cue, which is read and not scored, then the paths of each answer."""

    cue: list[int]
    answers: list[list[Path]]
    # Whether its unlikely answers may be left unread.
    is_prunable: bool = False

    @property
    def length(self) -> int:
        return len(self.cue) + max(len(path.tokens) for paths in self.answers for path in paths)


@dataclass(slots=True)
class _Node:
    children: dict[int, "_Node"] = field(default_factory=dict)
    # The paths that need each ask, by its token and `or_longer`.
    asks: dict[tuple[int, bool], list[int]] = field(default_factory=lambda: defaultdict(list))

    def child(self, token: int) -> "_Node":
        return self.children.get(token) or self.children.setdefault(token, _Node())


class Total(NamedTuple):
    logprob: float
    # Then only the answer's opening was read.
    is_estimate: bool


class Forest:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self.tokens = 0
        self._paths = 0
        self._paths_per_answer: list[int] = []
        # For each ask, in order, the paths that it is a part of.
        self._users: list[list[int]] = []
        self.rivals: list[tuple[int, int]] = []
        self._prunable: set[int] = set()

    def plant(self, trunk: list[int], fans: list[Fan]) -> None:
        root = _Node()
        for fan in fans:
            node, first = root, self._paths
            for token in fan.cue:
                node = node.child(token)
            for paths in fan.answers:
                self._paths_per_answer.append(len(paths))
                for path in paths:
                    self._insert(node, path)
            if fan.is_prunable:
                self.rivals.append((first, self._paths))
                self._prunable.update(range(first, self._paths))
        unlaid = [(-1, trunk[:], root)]
        while unlaid:
            node = self._lay(*unlaid.pop())
            parent = len(self.stretches) - 1
            unlaid += [(parent, [token], child) for token, child in reversed(node.children.items())]

    def totals(self, logprobs: list[float]) -> list[Total]:
        """For each answer, in the order of planting, from the logprobs of the asks.

        Paths that were left unread have between none and all of their opening's probability. They
        share half of it equally.
        """
        sums, sharers, unread = [0.0] * self._paths, [1] * self._paths, set[int]()
        for logprob, paths in zip(logprobs, self._users, strict=True):
            if math.isnan(logprob):
                unread.update(paths)
                continue
            for path in paths:
                sums[path] += logprob
                sharers[path] = len(paths)
        for path in unread:
            sums[path] -= math.log(2 * sharers[path])
        following = (Total(total, path in unread) for path, total in enumerate(sums))
        return [_either(list(islice(following, count))) for count in self._paths_per_answer]

    def _insert(self, node: _Node, path: Path) -> None:
        """The last token is only asked about. The model need not read it."""
        *earlier, last = path.tokens
        for token in earlier:
            node.asks[token, False].append(self._paths)
            node = node.child(token)
        node.asks[last, path.or_longer].append(self._paths)
        self._paths += 1

    def _lay(self, parent: int, tokens: list[int], node: _Node) -> _Node:
        """Make one stretch, which runs on until the tree forks, and return its last node."""
        asks = []
        while True:
            for each, paths in node.asks.items():
                rivals = tuple(paths) if self._prunable.issuperset(paths) else ()
                asks.append(Ask(len(tokens) - 1, *each, rivals))
            self._users += node.asks.values()
            if len(node.children) != 1:
                break
            [(token, node)] = node.children.items()
            tokens.append(token)
        self.stretches.append(Stretch(parent, tokens, asks))
        self.tokens += len(tokens)
        return node


def _either(paths: list[Total]) -> Total:
    best = max(paths)
    others = math.log(sum(math.exp(each.logprob - best.logprob) for each in paths))
    return Total(best.logprob + others, any(each.is_estimate for each in paths))
