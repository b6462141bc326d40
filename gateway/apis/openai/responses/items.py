"""From the items that a client sends to those that are stored and returned."""

import base64
from typing import Any

from gateway.chat.json_text import read_json
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.store.ids import new_id
from schemas.openai.response_items import (
    Call,
    CallItem,
    CallOutputItem,
    CompactionItem,
    CustomCallItem,
    CustomOutputItem,
    InputImage,
    Item,
    MessageItem,
    Output,
    ReasoningItem,
    SearchCallItem,
    SearchOutputItem,
    SentItem,
    SentPart,
    Text,
    ToolOutput,
    ToolsItem,
)

_SEAL = "hearthgate.1."


def seal(text: str) -> str:
    """For `encrypted_content`. It hides nothing, since a caller may write any prompt anyway."""
    return _SEAL + base64.b64encode(text.encode()).decode()


def unseal(sealed: str) -> str:
    """What another server has sealed gives nothing."""
    try:
        is_ours = sealed.startswith(_SEAL)
        return base64.b64decode(sealed[len(_SEAL) :], validate=True).decode() if is_ours else ""
    except ValueError:
        message = "`input` has an `encrypted_content` that is damaged. Send it as it was given."
        raise GatewayError(message, param="input", code="invalid_encrypted_content") from None


def search_arguments(text: str) -> Any:
    """A call that a token limit cut short has none."""
    try:
        return read_json(text.encode()) or {}
    except ValueError:
        return {}


def as_item(sent: SentItem) -> Item:
    if sent.type.endswith("_call"):
        return _call(sent)
    if sent.type.endswith("_output"):
        return _output(sent)
    if sent.type == "additional_tools":
        return ToolsItem(id=sent.id or new_id("at_"), tools=sent.tools)
    if sent.type == "compaction":
        return _compaction(sent)
    if sent.type == "reasoning":
        thought = _joined(sent.content) or unseal(sent.encrypted_content) or _joined(sent.summary)
        text = Text(type="reasoning_text", text=thought)
        return ReasoningItem(id=sent.id or new_id("rs_"), content=[text])
    content = [_part(part, sent.role == "assistant") for part in budget.each(sent.content)]
    return MessageItem(id=sent.id or new_id("msg_"), role=sent.role or "user", content=content)


def _part(part: SentPart, is_models: bool = False) -> Text | InputImage:
    if part.type == "input_image":
        return InputImage(image_url=part.image_url, file_id=part.file_id, detail=part.detail)
    if is_models:
        return Text(type="output_text", text=part.text + part.refusal, annotations=[])
    return Text(type="input_text", text=part.text + part.refusal)


def _call(sent: SentItem) -> Call:
    call_id = sent.call_id or ""
    if sent.type == "tool_search_call":
        arguments = search_arguments(sent.arguments)
        return SearchCallItem(id=sent.id or new_id("tsc_"), call_id=call_id, arguments=arguments)
    called: dict[str, Any] = {"call_id": call_id, "name": sent.name, "namespace": sent.namespace}
    if sent.type == "custom_tool_call":
        return CustomCallItem(id=sent.id or new_id("ctc_"), input=sent.input, **called)
    return CallItem(id=sent.id or new_id("fc_"), arguments=sent.arguments, **called)


def _output(sent: SentItem) -> Output:
    call_id, has_image = sent.call_id or "", any(p.type == "input_image" for p in sent.output)
    output: ToolOutput = list(map(_part, sent.output)) if has_image else _joined(sent.output, "\n")
    if sent.type == "tool_search_output":
        return SearchOutputItem(id=sent.id or new_id("tso_"), call_id=call_id, tools=sent.tools)
    if sent.type == "custom_tool_call_output":
        return CustomOutputItem(id=sent.id or new_id("ctco_"), call_id=call_id, output=output)
    return CallOutputItem(id=sent.id or new_id("fco_"), call_id=call_id, output=output)


def _compaction(sent: SentItem) -> CompactionItem:
    if not unseal(sent.encrypted_content):
        raise GatewayError(
            "`input` has a `compaction` item from another kind of server, which cannot be read "
            "here. Send the conversation that it replaced, or start a new one.",
            param="input",
            code="invalid_encrypted_content",
        )
    return CompactionItem(id=sent.id or new_id("cmp_"), encrypted_content=sent.encrypted_content)


def _joined(parts: list[SentPart], between: str = "") -> str:
    return between.join(part.text for part in parts)
