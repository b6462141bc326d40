"""From questions and a text to the tree of tokens that the model scores."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from gateway.decisions.evidence import Evidence
from gateway.decisions.layout import Layout, Worded
from gateway.decisions.questions import Question
from gateway.decisions.tree import Forest, Path
from gateway.errors import APIError
from gateway.models.served import ServedModel
from gateway.prompts import check_characters, most_characters, too_long
from schemas.chat import Message

# All that one request may have the model read.
MAX_TOKENS = 2**20
# Answers are tokenised after this much of the prompt. No token reaches further back.
_CONTEXT_CHARACTERS = 64


@dataclass
class Planner:
    model: ServedModel
    tokenize: Callable[[list[str]], Awaitable[list[list[int]]]]
    evidence: Evidence
    layout: Layout = field(default_factory=Layout)
    forest: Forest = field(default_factory=Forest)

    async def plan(self, questions: list[Question]) -> Forest:
        length = sum(map(len, [self.evidence.text, *self.evidence.guidance]))
        check_characters(self.model.info, length, "input")
        await self._plant(await asyncio.to_thread(self.layout.word, questions))
        return self.forest

    async def _plant(self, worded: list[Worded]) -> None:
        """Questions that do not fit in the context together get prompts of their own."""
        info = self.model.info
        prompt = await asyncio.to_thread(self._render, worded)
        if len(worded) == 1:
            check_characters(info, len(prompt), "input")
        if len(prompt) <= most_characters(info):
            [trunk] = await self.tokenize([prompt])
            paths: list[Path] = []
            if len(trunk) < info.context:
                trunk, paths = await self._paths(prompt, trunk, worded)
            length = len(trunk) + max((len(path.tokens) for path in paths), default=1)
            if length <= info.context:
                await asyncio.to_thread(self.forest.plant, trunk, paths)
                return self._check_size()
            if len(worded) == 1:
                raise too_long(info, f"with `{worded[0].question.param}`, {length}", "input")
        await self._plant(worded[: len(worded) // 2])
        return await self._plant(worded[len(worded) // 2 :])

    def _render(self, worded: list[Worded]) -> str:
        chat, (guidance, text) = self.model.chat, self.evidence
        turns = {"system": self.layout.system(guidance, worded), "user": self.layout.user(text)}
        messages = [Message.model_validate({"role": r, "content": c}) for r, c in turns.items()]
        prompt = chat.render(messages, {"enable_thinking": False})
        is_thinking = chat.thinking.state(chat.source or "", prompt) == "open"
        return prompt + chat.thinking.closer + chat.thinking.gap if is_thinking else prompt

    async def _paths(
        self, prompt: str, trunk: list[int], worded: list[Worded]
    ) -> tuple[list[int], list[Path]]:
        """The trunk loses any last tokens that merge with what follows them."""
        ending, escape = prompt[-_CONTEXT_CHARACTERS:], self.model.escaper.escape
        texts = [ending] + [
            ending + escape(each.cue + answer) for each in worded for answer in ("", *each.answers)
        ]
        before, *runs = await self.tokenize(texts)
        stable, following, paths = _shared([before, *runs]), iter(runs), []
        for each in worded:
            cue, answers = next(following), [next(following) for _ in each.answers]
            _check_distinct(each, answers)
            first = _shared([cue, *answers]) - stable
            paths += [
                Path(tokens[stable:], first, text.endswith('"'))
                for tokens, text in zip(answers, each.answers, strict=True)
            ]
        return trunk[: len(trunk) - len(before) + stable], paths

    def _check_size(self) -> None:
        if self.forest.tokens > MAX_TOKENS:
            message = f"The questions come to over {MAX_TOKENS} tokens. Ask fewer at a time."
            raise APIError(message, param="questions")


def _shared(runs: list[list[int]]) -> int:
    first, last = min(runs), max(runs)
    return next((at for at, token in enumerate(first) if token != last[at]), len(first))


def _check_distinct(worded: Worded, answers: list[list[int]]) -> None:
    """A tokenizer may fold case, normalise accents, or know neither of two characters."""
    seen: dict[tuple[int, ...], str] = {}
    for text, tokens in zip(worded.answers, answers, strict=True):
        if (other := seen.get(tuple(tokens))) is not None:
            param = worded.question.param
            message = f"`{param}`: this model cannot tell{other[:100]} from{text[:100]}."
            raise APIError(message, param=param)
        seen[tuple(tokens)] = text
