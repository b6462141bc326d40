"""Chooses the syntax in which a model thinks and calls tools."""

from dataclasses import dataclass, replace

from backends.base import Vocabulary
from gateway.chat.abilities import Trial
from gateway.chat.formats import (
    apriel,
    cohere,
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    inkling,
    kimi,
    lfm,
    llama,
    minicpm,
    minimax,
    mistral,
    muse,
    nemotron,
    qwen_xml,
    samples,
    solar,
)
from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.derived import derive_format, derive_thinking
from gateway.chat.formats.effort import Effort, find_effort
from gateway.chat.formats.generic import GENERIC
from gateway.chat.formats.opening import Opening, find_opening
from gateway.chat.thinking import THINK_TAGS, Thinking

_FAMILIES = (
    hermes.HERMES,
    qwen_xml.QWEN_XML,
    harmony.HARMONY,
    gemma.GEMMA4,
    glm.GLM,
    *(deepseek.DEEPSEEK_V3, deepseek.DEEPSEEK_V31, deepseek.DEEPSEEK_V32),
    *(deepseek.DEEPSEEK_V4, deepseek.DEEPSEEK_V41),
    *(kimi.KIMI_K2, kimi.KIMI_K3),
    *(minimax.MINIMAX_M2, minimax.MINIMAX_M3),
    *(llama.LLAMA3, llama.LLAMA4),
    *(mistral.MISTRAL, mistral.MISTRAL_ARGS),
    nemotron.NEMOTRON,
    granite.GRANITE3,
    lfm.LFM2,
    muse.MUSE,
    inkling.INKLING,
    cohere.COHERE,
    solar.SOLAR,
    minicpm.MINICPM5,
    apriel.APRIEL,
)
NATIVE_FORMATS = {form.name: form for form in _FAMILIES}
# A model that was not trained to call would go on to make up the result.
_GENERIC = replace(GENERIC, name="generic", text_follows=False)


@dataclass(frozen=True)
class ReplyFormat:
    # False if the template knows no tools, so that calls and results are written as plain text.
    is_native: bool
    tool_format: ToolFormat
    thinking: Thinking
    # The control tokens that a reply has to show for us to read it.
    markers: tuple[str, ...]
    opening: Opening
    effort: Effort
    # True if the template teaches tools in a syntax that we could not make out.
    is_foreign: bool

    @property
    def thinking_style(self) -> str | None:
        return str(self.thinking).strip() if self.opening.styles else None

    def __str__(self) -> str:
        thinking = f"thinking in {self.thinking_style}" if self.thinking_style else "no thinking"
        return f"{self.tool_format.name} tool calls, {thinking}"


def choose_format(source: str, vocabulary: Vocabulary, setting: str, trial: Trial) -> ReplyFormat:
    sample = samples.Samples(trial)
    styles = derive_thinking(sample, source)
    teaches_tools = samples.DESCRIPTION in sample.prompt or "tool_calls" in source
    if setting == "auto":
        native = _find_format(sample, source, (*styles, THINK_TAGS)[0])
    else:
        native = NATIVE_FORMATS.get(setting)
    form = native or _GENERIC
    styles = [form.thinking] if form.thinking else styles
    thinking = (*styles, THINK_TAGS)[0]
    text = form.fixed_text + "".join(each.opener + each.closer for each in (thinking, *styles))
    return ReplyFormat(
        is_native=native is not None,
        tool_format=form,
        thinking=thinking,
        markers=tuple(each for each in vocabulary.control_tokens if each in text),
        opening=find_opening(sample, form, styles),
        effort=find_effort(source, trial),
        is_foreign=setting == "auto" and not native and teaches_tools,
    )


FOREIGN = (
    "The chat template teaches tool calls in a syntax that could not be worked out, so the model "
    "gets the generic one. Set `tool_format` if it belongs to a known family."
)


def _find_format(sample: samples.Samples, source: str, thinking: Thinking) -> ToolFormat | None:
    text = source + sample.prompt
    signed = [form for form in _FAMILIES if form.signs and all(s in text for s in form.signs)]
    if samples.CALL[1]["side"] not in sample.calls([samples.CALL], answered=True):
        return next(iter(signed), None)
    known = (form for form in _FAMILIES if sample.is_written_in(form, thinking))
    # Channels cannot be derived, and would spoil every reply if they were not read.
    with_channels = (form for form in signed if form.separator)
    return next(known, None) or next(with_channels, None) or derive_format(sample, thinking)
