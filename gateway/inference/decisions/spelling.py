"""Tokenises each cue and answer after the text that comes before it."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from gateway.errors import GatewayError
from gateway.inference.decisions.layout import Worded
from gateway.inference.decisions.tree import Fan, Path
from gateway.inference.preparation import Prepare

Tokenizer = Callable[[list[str]], Awaitable[list[list[int]]]]
Escape = Callable[[str], str]

# How much of the text before is tokenised again. No token reaches further back.
_BEFORE_CUE, _BEFORE_ANSWER = 64, 16
# With so few choices, leaving some unread would save little.
_MOST_READ_WHOLE = 16


async def spell(
    prompt: str, worded: list[Worded], tokenize: Tokenizer, escape: Escape, prepare: Prepare
) -> tuple[int, list[Fan]]:
    """First, how many of the prompt's last tokens merge with a cue, and so are in the fans."""
    ending = prompt[-_BEFORE_CUE:]
    cues = [ending + escape(each.cue) for each in worded]
    before, *cue_runs = await tokenize([ending, *cues])
    stable, fans = _shared([before, *cue_runs]), []
    for each, cue, run in zip(worded, cues, cue_runs, strict=True):
        tail = cue[-_BEFORE_ANSWER:]
        forms = [tail + escape(form) for answer in each.answers for form in _forms(answer)]
        runs = await tokenize([tail, *forms])
        fans.append(await prepare(partial(_fan, each, run[stable:], runs)))
    return len(before) - stable, fans


def _forms(answer: str) -> list[str]:
    """Punctuation at a string's end is split by what follows: `A+"` is not how `A+",` starts."""
    if answer.endswith('"') and not answer[-2].isalnum():
        return [answer, f"{answer},", f"{answer}}}"]
    return [answer]


def _fan(worded: Worded, cue: list[int], runs: list[list[int]]) -> Fan:
    stable = _shared(runs)
    following = (run[stable:] for run in runs[1:])
    answers = [_paths(answer, following) for answer in worded.answers]
    _check_distinct(worded, answers)
    is_prunable = worded.question.kind == "choice" and len(answers) > _MOST_READ_WHOLE
    return Fan(cue[: len(cue) - len(runs[0]) + stable], answers, is_prunable)


def _paths(answer: str, runs: Iterator[list[int]]) -> list[Path]:
    plain, *followed = (next(runs) for _ in _forms(answer))
    # The plain form's last token may run on, which covers these two cases.
    others = [run for run in followed if run[:-1] not in (plain, plain[:-1])]
    return [Path(run, answer.endswith('"')) for run in (plain, *others)]


def _shared(runs: list[list[int]]) -> int:
    first, last = min(runs), max(runs)
    return next((at for at, token in enumerate(first) if token != last[at]), len(first))


def _check_distinct(worded: Worded, answers: list[list[Path]]) -> None:
    """A tokenizer may fold case, normalise accents, or know neither of two characters."""
    seen: dict[tuple[int, ...], str] = {}
    for text, paths in zip(worded.answers, answers, strict=True):
        if (other := seen.setdefault(tuple(paths[0].tokens), text)) != text:
            param = worded.question.param
            message = f"`{param}`: this model cannot tell{other[:100]} from{text[:100]}."
            raise GatewayError(message, param=param)
