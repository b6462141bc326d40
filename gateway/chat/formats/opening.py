"""Works out, from how a prompt ends, where in a reply the model starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.samples import CALL, RESULT, Samples
from gateway.chat.syntax.pieces import TAG, spell
from gateway.chat.thinking import THINK_TAGS, State, Thinking


@dataclass(frozen=True)
class Start:
    thinking: Thinking
    state: State
    # As in `ReplyShape`.
    in_text: bool = False
    continues: bool = False


@dataclass(frozen=True)
class Opening:
    form: ToolFormat
    # Empty if the template knows nothing of thinking.
    styles: Sequence[Thinking]
    # The texts with which the template hands the turn to the assistant.
    headers: Sequence[str]

    def start(self, prompt: str) -> Start:
        written, styles = self._written(prompt), self.styles or [THINK_TAGS]
        style = max(styles, key=lambda each: written.rfind(each.opener))
        _, opener, thought = written.rpartition(style.opener)
        if opener and style.closer not in thought:
            return Start(style, "open", continues=bool(thought.strip()))
        _, closer, text = written.rpartition(style.closer)
        if text_opener := spell(self.form.text_opener):
            _, found, text = text.rpartition(text_opener)
            if found and spell(self.form.text_closer) not in text:
                return Start(style, "closed", in_text=True, continues=bool(text))
        elif text.strip() and not _ends_with_tag(text):
            return Start(style, "closed", in_text=True, continues=True)
        if closer and not text.strip() and not self.form.separator:
            return Start(style, "closed")
        return Start(style, "may" if self.styles else "unasked")

    def into_answer(self, prompt: str) -> str:
        """The prompt, taken on to where the model writes its answer with no more thought."""
        start = self.start(prompt)
        if start.state == "open":
            return prompt + start.thinking.closer + start.thinking.gap
        if start.in_text:
            return prompt
        separator = spell(self.form.separator)
        lacking = "" if prompt.endswith(separator) else separator
        return prompt + lacking + spell(self.form.text_opener)

    def _written(self, prompt: str) -> str:
        """What the prompt has of the assistant's last turn."""
        ends = [at + len(each) for each in self.headers if (at := prompt.rfind(each)) >= 0]
        if ends:
            return prompt[max(ends) :]
        marks = [mark for each in (*self.styles, THINK_TAGS) for mark in (each.opener, each.closer)]
        return next(filter(prompt.rstrip().endswith, marks), "")


def find_opening(sample: Samples, form: ToolFormat, styles: Sequence[Thinking]) -> Opening:
    marks = [mark for style in (*styles, THINK_TAGS) for mark in (style.opener, style.closer)]
    marks += filter(None, [spell(form.text_opener)])
    # Where channels have a separator, their closer ends other turns too.
    marks = [mark for mark in marks if not (form.separator and mark == styles[0].closer)]

    def header(closed: str, opened: str) -> str:
        for mark in marks:
            opened = opened.partition(mark)[0]
        added = opened.removeprefix(closed).strip() if opened.startswith(closed) else ""
        tags = list(TAG.finditer(opened))
        return added or opened[tags[-1].start() if tags else 0 :].strip()

    asked = (sample.after(opens=opens) for opens in (False, True))
    told = (
        sample.calls([CALL], answered=True, opens=o).partition(RESULT)[2] for o in (False, True)
    )
    return Opening(form, styles, list(filter(None, {header(*asked), header(*told)})))


def _ends_with_tag(text: str) -> bool:
    text = text.rstrip()[-100:]
    return any(tag.end() == len(text) for tag in TAG.finditer(text))
