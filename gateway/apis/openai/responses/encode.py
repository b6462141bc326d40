"""Builds a response from the core's events, with an event of OpenAI's for each change."""

import time
from itertools import count
from typing import Any

from pydantic import BaseModel

from gateway.apis.openai.chat.encode import token_logprobs
from gateway.apis.openai.errors import error_detail
from gateway.apis.openai.responses.history import item_id
from gateway.chat import events
from gateway.errors import GatewayError
from gateway.http.replies import ServerSentEvents
from schemas.common import InputTokensDetails, OutputTokensDetails, TokenUsage
from schemas.openai.chat import TokenLogprob
from schemas.openai.response_items import CallItem, MessageItem, ReasoningItem, Status, Text
from schemas.openai.responses import Failure, Incomplete, ModelResponse, ResponseEvent

_EVENT_STEMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


class ResponseEncoder(ServerSentEvents):
    def __init__(self, response: ModelResponse) -> None:
        self.response = response
        self._numbers = count()
        self._events: list[BaseModel] = []
        self._open: MessageItem | ReasoningItem | CallItem | None = None
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._finish_reason: str | None = None
        self._announce("created")
        self._announce("in_progress")

    def take_events(self) -> list[BaseModel]:
        taken, self._events = self._events, []
        return taken

    def read(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                self._write(MessageItem, "msg", event.text, token_logprobs(event.scores))
            case events.ReasoningDelta():
                self._write(ReasoningItem, "rs", event.text)
            case events.CallStart():
                self._begin(CallItem(id=self._next_id("fc"), call_id=event.id, name=event.name))
            case events.ArgumentsDelta():
                self._add(event.text, [])
            case events.Finish():
                self._finish_reason, self.response.reasoning_cut = event.reason, event.thought_cut
            case events.Usage():
                self.response.usage = _usage(event)
                self.response.timings, self.response.dropped = event.timings, event.dropped

    def heartbeat(self) -> list[BaseModel]:
        """This is the one event that changes nothing."""
        if self.response.status == "in_progress":
            self._announce("in_progress")
        return self.take_events()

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

    def frame(self, message: BaseModel) -> str:
        assert isinstance(message, ResponseEvent)
        return f"event: {message.type}\n{super().frame(message)}"

    def failure(self, error: GatewayError) -> list[BaseModel]:
        detail = error_detail(error)
        self._close("incomplete")
        self.response.status, self.response.error = "failed", Failure(message=detail.message)
        self._announce("failed")
        # The SDK raises only for an event that has an `error` of its own.
        self._emit("error", **detail.model_dump(exclude={"type"}), error=detail.model_dump())
        return self.take_events()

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


def _usage(usage: events.Usage) -> TokenUsage:
    return TokenUsage(
        input_tokens=usage.prompt_tokens,
        input_tokens_details=InputTokensDetails(cached_tokens=usage.cached_tokens),
        output_tokens=usage.completion_tokens,
        output_tokens_details=OutputTokensDetails(reasoning_tokens=usage.reasoning_tokens),
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        estimated=usage.estimated or None,
    )
