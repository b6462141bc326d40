"""Works out the format of a family that we do not know, from sample turns that its template writes.

The samples' names and values are known, so whatever stands between them is the family's syntax.
"""

import re

from gateway.chat.formats import samples
from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.samples import CALL, NESTED_CALL, OTHER_CALL, Samples
from gateway.chat.syntax.json_calls import JSON
from gateway.chat.syntax.pieces import (
    CALL_ID,
    KEY,
    MAY_END,
    NAME,
    NUMBER,
    SPACE,
    TAG,
    Arguments,
    Call,
    Pattern,
    loose,
    pieces,
)
from gateway.chat.syntax.tagged import Tagged
from gateway.chat.thinking import THINK_TAGS, Thinking

_WORDS = [word for pair in CALL[1].items() for word in pair]
_AS_JSON = re.compile(r'\{\s*"%s":\s*"%s",\s*"%s":\s*"%s"\s*\}' % tuple(_WORDS))  # noqa: UP031
_AS_TAGS = re.compile("(.*?)".join(["", *_WORDS, ""]), re.DOTALL)
_VARYING = re.compile(rf"({'|'.join((*samples.IDS, samples.NAME))}|(?<![\w.])[012](?![\w.]))")
_THINKING_TAG = re.compile(r"<[^\s<>/]*think[^\s<>]*>|\[THINK\]")


def derive_thinking(sample: Samples, source: str) -> list[Thinking]:
    """The styles that a template knows, first the one in which it writes a past thought."""
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), samples.THOUGHT)
    tag, thought, answer = TAG.pattern, *map(re.escape, (samples.THOUGHT, samples.ANSWER))
    found = re.search(rf"({tag})\s*{thought}\s*({tag})(\s*){answer}", sample.answer(**fields))
    styles = [Thinking(found[1], found[2], "\n" * min(2, found[3].count("\n")))] if found else []
    for opener in dict.fromkeys(_THINKING_TAG.findall(source + sample.prompt)):
        if "|>" not in opener and "{" not in opener and all(s.opener != opener for s in styles):
            gap = THINK_TAGS.gap if opener == THINK_TAGS.opener else ""
            styles.append(Thinking(opener, f"{opener[0]}/{opener[1:]}", gap))
    return styles or [THINK_TAGS] * (THINK_TAGS.closer in source)


def derive_format(sample: Samples, thinking: Thinking) -> ToolFormat | None:
    one = sample.reply(sample.calls([CALL], answered=False), thinking)
    two = sample.reply(sample.calls([CALL, OTHER_CALL], answered=False), thinking)
    before, _, rest = one.partition(samples.NAME)
    if not (split := _json_arguments(rest) or _tagged_arguments(rest, sample)):
        return None
    middle, arguments, after = split
    after = after.removesuffix(sample.answer().partition(samples.ANSWER)[2])
    call = (NAME, _pattern(middle), arguments)
    # Text may end at a tag. Anything else could be text, until the whole head has been written.
    opening, has_tag = _pattern(before.lstrip()), TAG.match(before.lstrip())
    between = _between(two, one.removesuffix(split[2]))
    form = ToolFormat(
        name="derived",
        opener=opening if has_tag else None,
        bare_call=None if has_tag else Call(opening, call),
        call=Call(call),
        between=None if between is None else _pattern(between),
        closer=_closing(after.rstrip()),
        text_follows=False,
    )
    return form if sample.is_written_in(form, thinking) else None


def _json_arguments(text: str) -> tuple[str, Arguments, str] | None:
    """What stands before the arguments, their syntax, and what stands after them."""
    found = _AS_JSON.search(text)
    return found and (text[: found.start()], JSON, text[found.end() :])


def _tagged_arguments(text: str, sample: Samples) -> tuple[str, Arguments, str] | None:
    if not (found := _AS_TAGS.match(text)):
        return None
    first, middle, second, _ = found.groups()[:4]
    # Both end with an argument's opener, which starts at a tag.
    shared = samples.shared_start(first[::-1], second[::-1])[::-1]
    opener = shared[shared.find("<") :] if "<" in shared else shared.lstrip()
    closer = second.removesuffix(opener).rstrip()
    if not (opener and closer.strip()):
        return None
    padding = "\n" if middle.endswith("\n") and closer.startswith("\n") else ""
    arguments = Tagged(
        (SPACE, loose(opener), KEY, _exact_end(middle.removesuffix(padding))),
        closer.removeprefix(padding),
        wrapper=(padding, padding),
        python=_writes_python(sample),
    )
    return first.removesuffix(opener), arguments, text[found.end() :].removeprefix(closer)


def _writes_python(sample: Samples) -> bool:
    return repr(NESTED_CALL[1]["times"]) in sample.calls([NESTED_CALL], answered=False)


def _exact_end(text: str) -> Pattern:
    """Space before a bare value would be part of it."""
    body = text.rstrip()
    return loose(body), text[len(body) :].strip("\n")


def _between(two: str, first_call: str) -> str | None:
    """What stands between one call's arguments and the next one's name."""
    between, name, _ = two.removeprefix(first_call).partition(samples.OTHER_NAME)
    return between if name and two.startswith(first_call) else None


def _pattern(text: str) -> Pattern:
    """A call's id and its number vary, and its name may come twice."""
    slots: dict[str, Pattern] = {samples.NAME: NAME, **dict.fromkeys(samples.IDS, CALL_ID)}
    parts = _VARYING.split(text)
    return tuple(slots.get(p, NUMBER) if at % 2 else loose(p) for at, p in enumerate(parts))


def _closing(text: str) -> Pattern:
    """Any tag here may be one that ends the model's turn, and that we would never be shown."""
    return SPACE, tuple(
        (MAY_END, piece) if isinstance(piece, str) and TAG.fullmatch(piece) else piece
        for piece in pieces(_pattern(text))
    )
