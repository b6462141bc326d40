"""From questions and a text to the tree of tokens that the model scores."""

import asyncio
from dataclasses import dataclass, field

from gateway.chat.conversation import Message, Text
from gateway.errors import GatewayError
from gateway.inference.decisions.evidence import Evidence
from gateway.inference.decisions.layout import Layout, Worded
from gateway.inference.decisions.questions import Question
from gateway.inference.decisions.spelling import Tokenizer, spell
from gateway.inference.decisions.tree import Fan, Forest
from gateway.inference.preparation import Prepare
from gateway.inference.prompts import check_characters, most_characters, too_long
from gateway.models.served import ServedModel

# All that one request may have the model read.
MAX_TOKENS = 2**20


@dataclass
class Planner:
    model: ServedModel
    tokenize: Tokenizer
    evidence: Evidence
    layout: Layout = field(default_factory=Layout)
    forest: Forest = field(default_factory=Forest)
    prepare: Prepare = asyncio.to_thread

    async def plan(self, questions: list[Question]) -> Forest:
        length = sum(map(len, [self.evidence.text, *self.evidence.guidance]))
        check_characters(self.model.info, length, "input")
        await self._plant(await self.prepare(lambda: self.layout.word(questions)))
        return self.forest

    async def _plant(self, worded: list[Worded]) -> None:
        """Questions that do not fit in the context together get prompts of their own."""
        info = self.model.info
        prompt = await self.prepare(lambda: self._render(worded))
        if len(worded) == 1:
            check_characters(info, len(prompt), "input")
        if len(prompt) <= most_characters(info):
            [trunk] = await self.tokenize([prompt])
            merged, fans = 0, list[Fan]()
            if len(trunk) < info.context:
                merged, fans = await spell(
                    prompt, worded, self.tokenize, self.model.escaper.escape, self.prepare
                )
            trunk = trunk[: len(trunk) - merged]
            length = len(trunk) + max((fan.length for fan in fans), default=1)
            if length <= info.context:
                await self.prepare(lambda: self.forest.plant(trunk, fans))
                return self._check_size()
            if len(worded) == 1:
                raise too_long(info, length, "input", f"with `{worded[0].question.param}`, ")
        await self._plant(worded[: len(worded) // 2])
        return await self._plant(worded[len(worded) // 2 :])

    def _render(self, worded: list[Worded]) -> str:
        chat, (guidance, text) = self.model.chat, self.evidence
        system, user = self.layout.system(guidance, worded), self.layout.user(text)
        messages = [Message("system", [Text(system)]), Message("user", [Text(user)])]
        prompt = chat.render(messages, chat.reply.effort.variables("none", {}))
        return chat.reply.opening.into_answer(prompt)

    def _check_size(self) -> None:
        if self.forest.tokens > MAX_TOKENS:
            message = f"The questions come to over {MAX_TOKENS} tokens. Ask fewer at a time."
            raise GatewayError(message, param="questions")
