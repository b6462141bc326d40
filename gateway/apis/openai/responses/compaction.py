"""Replaces a conversation with the model's own summary of it."""

from msgspec.structs import replace

from gateway.apis.openai.responses.items import seal
from gateway.chat.conversation import Conversation, Message, Text, ToolChoice
from gateway.errors import GatewayError
from schemas.openai.response_items import Item, MessageItem, ToolsItem

SUMMARY_TOKENS = 2048
_REQUEST = (
    "Stop here and write a summary of this conversation, which will take its place. Whoever goes "
    "on will see only the instructions, the user's messages and your summary. Say what has been "
    "done, what was found and decided, and what is left to do. Keep the names, paths and numbers "
    "that will be needed. Call no tools."
)


def for_summary(conversation: Conversation) -> Conversation:
    """Its prompt begins as the conversation's did, so the cache has nearly all of it."""
    settings = conversation.settings
    return replace(
        conversation,
        messages=[*conversation.messages, Message("user", [Text(_REQUEST)])],
        tool_choice=ToolChoice("none", always_lists=True),
        output=None,
        thinking=replace(conversation.thinking, keep_answer_room=True),
        settings=replace(settings, max_tokens=settings.max_tokens or SUMMARY_TOKENS),
        # A conversation that no longer fits is the one that most needs this.
        truncate=True,
        # An agent's whole task is one turn, which must not go as one.
        ends_with_aside=True,
    )


def sealed_summary(texts: list[str]) -> str:
    if not (summary := "".join(texts).strip()):
        message = "The model wrote no summary. Keep the conversation as it is, and try again."
        raise GatewayError(message, kind="failed", code="compaction_failed")
    return seal(summary)


def kept(items: list[Item]) -> list[Item]:
    """What stands before the summary, word for word."""
    return [
        item
        for item in items
        if isinstance(item, ToolsItem)
        or (isinstance(item, MessageItem) and item.role != "assistant")
    ]
