"""Builds a response from the core's events, with an event of OpenAI's for each change."""

import time
from itertools import count
from typing import Any

from pydantic import BaseModel

from gateway.apis.openai.chat.encode import token_logprobs
from gateway.apis.openai.errors import error_detail
from gateway.apis.openai.responses.compaction import sealed_summary
from gateway.apis.openai.responses.history import item_id
from gateway.apis.openai.responses.items import seal, search_arguments
from gateway.apis.openai.responses.tools import Toolset
from gateway.chat import events
from gateway.chat.custom_tools import InputReader
from gateway.errors import GatewayError
from gateway.http.replies import ServerSentEvents
from schemas.common import InputTokensDetails, OutputTokensDetails, TokenUsage
from schemas.openai.chat import TokenLogprob
from schemas.openai.response_items import (
    Call,
    CompactionItem,
    CustomCallItem,
    MessageItem,
    ReasoningItem,
    SearchCallItem,
    Status,
    Text,
)
from schemas.openai.responses import Failure, Incomplete, ModelResponse, ResponseEvent

_EVENT_STEMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_Written = MessageItem | ReasoningItem | Call | CompactionItem


class ResponseEncoder(ServerSentEvents):
    def __init__(
        self, response: ModelResponse, toolset: Toolset, seals_thoughts: bool, compacts: bool
    ) -> None:
        """If it `compacts`, the model's text is a summary, and is the only item."""
        self.response, self._toolset = response, toolset
        self._seals_thoughts, self._compacts = seals_thoughts, compacts
        self._input = InputReader()
        self._numbers = count()
        self._events: list[BaseModel] = []
        self._open: _Written | None = None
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
            case events.TextDelta() if self._compacts:
                self._texts.append(event.text)
            case events.ReasoningDelta() | events.CallStart() | events.ArgumentsDelta() if (
                self._compacts
            ):
                pass
            case events.TextDelta():
                self._write(MessageItem, "msg", event.text, token_logprobs(event.scores))
            case events.ReasoningDelta():
                self._write(ReasoningItem, "rs", event.text)
            case events.CallStart():
                self._begin(self._toolset.call_item(event, self._next_id))
            case events.ArgumentsDelta() if isinstance(self._open, CustomCallItem):
                self._add(self._input.feed(event.text), [])
            case events.ArgumentsDelta():
                self._add(event.text, [])
            case events.Finish():
                self._finish_reason, self.response.reasoning_cut = event.reason, event.thought_cut
            case events.Usage():
                self.response.usage = token_usage(event)
                self.response.timings, self.response.dropped = event.timings, event.dropped

    def heartbeat(self) -> list[BaseModel]:
        """This is the one event that changes nothing."""
        if self.response.status == "in_progress":
            self._announce("in_progress")
        return self.take_events()

    def finish(self) -> None:
        response, was_cut = self.response, self._finish_reason in ("length", "content_filter")
        if self._compacts:
            sealed, was_cut = sealed_summary(self._texts), False
            self._begin(CompactionItem(id=self._next_id("cmp"), encrypted_content=sealed))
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
        self._add(text, logprobs or [])

    def _begin(self, item: _Written) -> None:
        self._close("completed")
        if isinstance(item, MessageItem | Call):
            item.status = "in_progress"
        self.response.output.append(item)
        self._open, self._texts, self._logprobs, self._input = item, [], [], InputReader()
        self._about_item("added")
        if isinstance(item, MessageItem | ReasoningItem):
            self._about_content("content_part.added", part=self._part().model_dump())

    def _add(self, text: str, logprobs: list[TokenLogprob]) -> None:
        assert self._open is not None
        self._texts.append(text)
        self._logprobs += logprobs
        scores = {"logprobs": logprobs} if isinstance(self._open, MessageItem) else {}
        if text and (stem := _EVENT_STEMS.get(self._open.type)):
            self._about_content(f"{stem}.delta", delta=text, **scores)

    def _close(self, status: Status) -> None:
        if (item := self._open) is None:
            return
        if isinstance(item, MessageItem | ReasoningItem):
            item.content = [part := self._part()]
            done = f"{_EVENT_STEMS[item.type]}.done"
            self._about_content(done, **part.model_dump(include={"text", "logprobs"}))
            self._about_content("content_part.done", part=part)
        if isinstance(item, ReasoningItem):
            self._close_thought(item)
        if isinstance(item, Call):
            self._close_call(item)
        if isinstance(item, MessageItem | Call):
            item.status = status
        self._about_item("done")
        self._open = None

    def _close_call(self, item: Call) -> None:
        if isinstance(item, CustomCallItem):
            self._add(self._input.finish(), [])
            item.input = "".join(self._texts)
            self._about_content("custom_tool_call_input.done", input=item.input)
        elif isinstance(item, SearchCallItem):
            item.arguments = search_arguments("".join(self._texts))
        else:
            item.arguments = "".join(self._texts)
            fields = item.model_dump(include={"name", "arguments"})
            self._about_content("function_call_arguments.done", **fields)

    def _close_thought(self, item: ReasoningItem) -> None:
        text = item.content[0].text
        item.encrypted_content = seal(text) if self._seals_thoughts else None
        if self.response.reasoning.summary in (None, "none"):
            return
        # Clients that ask for a summary show nothing else of a thought.
        item.summary = [Text(type="summary_text", text=text)]
        place = {"item_id": item.id, "output_index": len(self.response.output) - 1}
        for what, fields in (
            ("part.added", {"part": Text(type="summary_text")}),
            ("text.delta", {"delta": text}),
            ("text.done", {"text": text}),
            ("part.done", {"part": item.summary[0]}),
        ):
            self._emit(f"response.reasoning_summary_{what}", **place, summary_index=0, **fields)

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
        part = {} if isinstance(self._open, Call) else {"content_index": 0}
        self._emit(f"response.{what}", **place, **part, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append(ResponseEvent(type=kind, sequence_number=next(self._numbers), **fields))


def token_usage(usage: events.Usage) -> TokenUsage:
    return TokenUsage(
        input_tokens=usage.prompt_tokens,
        input_tokens_details=InputTokensDetails(cached_tokens=usage.cached_tokens),
        output_tokens=usage.completion_tokens,
        output_tokens_details=OutputTokensDetails(reasoning_tokens=usage.reasoning_tokens),
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        estimated=usage.estimated or None,
    )
