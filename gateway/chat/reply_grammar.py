"""The grammar of a whole chat reply: thinking, then an answer or tool calls.

It must agree with `reader.py` on where each part begins.
"""

from gateway.chat.reader import LEADING_SPACES, ReplyShape
from gateway.constraints.builder import ANY_TEXT, GrammarBuilder, literal


def reply_rule(
    shape: ReplyShape,
    answer: str | None,
    builder: GrammarBuilder,
    *,
    must_call: bool,
    parallel: bool,
) -> str:
    style, state = shape.thinking, shape.thinking_state
    openers = f"({' | '.join(literal(space + style.opener) for space in LEADING_SPACES)})"
    # Text that opens a thought must be read as one, or it could hold a call that nobody sees.
    text = builder.terminal(f"{ANY_TEXT} & ~({openers} {ANY_TEXT})")
    body = builder.rule(_body(shape, answer, text, builder, must_call, parallel))
    is_free = answer is None and not must_call
    if state != "open" and not (state == "may" or is_free):
        return body
    opening = "" if state == "open" else openers
    thought = builder.rule(f"{opening} {ANY_TEXT} {literal(style.closer)}", lazy=True)
    return f"({thought} {literal(style.gap)}){'' if state == 'open' else '?'} {body}"


def _body(
    shape: ReplyShape,
    answer: str | None,
    text: str,
    builder: GrammarBuilder,
    must_call: bool,
    parallel: bool,
) -> str:
    form = shape.tool_format
    if form.follows_text:
        never = f"{ANY_TEXT} {literal(form.opener)} {ANY_TEXT}"
    else:
        never = f"({' | '.join(map(literal, ('{', *form.markers)))}) {ANY_TEXT}"
    if not shape.tools:
        return answer or f"{builder.terminal(f'{text} & ~({never})')}?"
    calls = form.rule(shape.tools, parallel, builder)
    if not form.opener:
        calls = f"({' | '.join(map(literal, form.markers))})? {calls}"
    if must_call:
        return f"{literal(form.opener)} {calls}"
    if answer:
        return f"{literal(form.opener)} {calls} | {answer}"
    if not form.follows_text:
        return f"{calls} | {builder.terminal(f'{text} & ~({never})')}?"
    # The lazy rule wins as soon as the opener is complete, so plain text never contains it.
    head = builder.rule(f"{text} {literal(form.opener)}", lazy=True)
    return f"{head} {calls} | {text}?"
