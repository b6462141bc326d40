"""Builds a response from a chat's chunks, with an event for each change."""

import time
from itertools import count
from typing import Any

from pydantic import BaseModel

from backends.errors import BackendError
from gateway.apis.openai.responses.history import item_id
from gateway.errors import APIError
from gateway.http.streaming import Framing
from gateway.store.ids import new_id
from schemas.common import TokenUsage
from schemas.openai.chat import ChatChunk, ChunkChoice, TokenLogprob
from schemas.openai.response_items import CallItem, MessageItem, ReasoningItem, Status, Text
from schemas.openai.responses import Failure, Incomplete, ModelResponse, ResponseEvent
from schemas.openai.tools import ToolCallDelta

_EVENT_STEMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


class ResponseWriter(Framing):
    ending = ""

    def __init__(self, response: ModelResponse) -> None:
        self.response = response
        self._numbers = count()
        self._events: list[BaseModel] = []
        self._open: MessageItem | ReasoningItem | CallItem | None = None
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._call_index = -1
        self._finish_reason: str | None = None
        self._announce("created")
        self._announce("in_progress")

    def take_events(self) -> list[BaseModel]:
        events, self._events = self._events, []
        return events

    def read(self, chunk: BaseModel) -> None:
        if isinstance(chunk, TokenUsage):
            self.response.usage = chunk
            return
        assert isinstance(chunk, ChatChunk)
        for choice in chunk.choices:
            self._read_choice(choice)
        response = self.response
        response.timings, response.dropped = chunk.timings, chunk.dropped
        if chunk.usage:
            response.usage = TokenUsage.of(chunk.usage.model_dump())

    def beat(self) -> None:
        """Clients time out on silence, and this is the one event that changes nothing."""
        self._announce("in_progress")

    def finish(self) -> None:
        response, was_cut = self.response, self._finish_reason in ("length", "content_filter")
        if not response.output:
            self._write(MessageItem, "msg", "")
        self._close("incomplete" if was_cut else "completed")
        if was_cut:
            response.status = "incomplete"
            response.incomplete_details = Incomplete(
                reason="max_output_tokens" if self._finish_reason == "length" else "content_filter"
            )
        else:
            response.status, response.completed_at = "completed", int(time.time())

    def last_events(self) -> list[BaseModel]:
        self._announce(self.response.status)
        return self.take_events()

    def event(self, data: BaseModel) -> str:
        assert isinstance(data, ResponseEvent)
        return f"event: {data.type}\n{super().event(data)}"

    def failure(self, error: APIError) -> list[BaseModel]:
        detail = error.reply.error
        self._close("incomplete")
        self.response.status, self.response.error = "failed", Failure(message=detail.message)
        self._announce("failed")
        # The SDK raises only for an event that has an `error` of its own.
        self._emit("error", **detail.model_dump(exclude={"type"}), error=detail.model_dump())
        return self.take_events()

    def _read_choice(self, choice: ChunkChoice) -> None:
        delta = choice.delta
        self._finish_reason = choice.finish_reason or self._finish_reason
        if delta.reasoning_content:
            self._write(ReasoningItem, "rs", delta.reasoning_content)
        if delta.content:
            self._write(
                MessageItem,
                "msg",
                delta.content,
                choice.logprobs.content if choice.logprobs else None,
            )
        for call in delta.tool_calls or []:
            self._read_call(call)

    def _read_call(self, call: ToolCallDelta) -> None:
        """Some upstreams repeat a call's name in each delta, and some give every call index 0."""
        item, name = self._open, call.function.name
        goes_on = (
            isinstance(item, CallItem)
            and call.index == self._call_index
            and call.id in (None, "", item.call_id)
        )
        if not goes_on:
            if not name:
                raise BackendError("the model's tool calls came mixed with each other or with text")
            self._call_index, call_id = call.index, call.id or new_id("call_")
            self._begin(CallItem(id=self._next_id("fc"), call_id=call_id, name=name))
        if call.function.arguments:
            self._add(call.function.arguments, [])

    def _write(
        self,
        kind: type[MessageItem | ReasoningItem],
        prefix: str,
        text: str,
        logprobs: list[TokenLogprob] | None = None,
    ) -> None:
        if not isinstance(self._open, kind):
            self._begin(kind(id=self._next_id(prefix)))
        if text:
            self._add(text, logprobs or [])

    def _begin(self, item: MessageItem | ReasoningItem | CallItem) -> None:
        self._close("completed")
        if not isinstance(item, ReasoningItem):
            item.status = "in_progress"
        self.response.output.append(item)
        self._open, self._texts, self._logprobs = item, [], []
        self._about_item("added")
        if not isinstance(item, CallItem):
            self._about_content("content_part.added", part=self._part().model_dump())

    def _add(self, text: str, logprobs: list[TokenLogprob]) -> None:
        assert self._open is not None
        self._texts.append(text)
        self._logprobs += logprobs
        scores = {"logprobs": logprobs} if isinstance(self._open, MessageItem) else {}
        self._about_content(f"{_EVENT_STEMS[self._open.type]}.delta", delta=text, **scores)

    def _close(self, status: Status) -> None:
        if (item := self._open) is None:
            return
        done = f"{_EVENT_STEMS[item.type]}.done"
        if isinstance(item, CallItem):
            item.arguments = "".join(self._texts)
            self._about_content(done, arguments=item.arguments)
        else:
            item.content = [part := self._part()]
            self._about_content(done, **part.model_dump(include={"text", "logprobs"}))
            self._about_content("content_part.done", part=part)
        if not isinstance(item, ReasoningItem):
            item.status = status
        self._about_item("done")
        self._open = None

    def _part(self) -> Text:
        text = "".join(self._texts)
        if isinstance(self._open, ReasoningItem):
            return Text(type="reasoning_text", text=text)
        return Text(type="output_text", text=text, annotations=[], logprobs=self._logprobs)

    def _next_id(self, prefix: str) -> str:
        return item_id(prefix, self.response.id, len(self.response.output))

    def _announce(self, what: str) -> None:
        self._emit(f"response.{what}", response=self.response.model_dump(by_alias=True))

    def _about_item(self, what: str) -> None:
        *earlier, item = self.response.output
        self._emit(
            f"response.output_item.{what}", output_index=len(earlier), item=item.model_dump()
        )

    def _about_content(self, what: str, **fields: Any) -> None:
        output = self.response.output
        place = {"item_id": output[-1].id, "output_index": len(output) - 1}
        part = {} if isinstance(self._open, CallItem) else {"content_index": 0}
        self._emit(f"response.{what}", **place, **part, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append(ResponseEvent(type=kind, sequence_number=next(self._numbers), **fields))
