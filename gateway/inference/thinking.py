"""Tells the engine where a reply's thought begins and ends, and how long it may run."""

from backends.base import Thinking
from gateway.chat.conversation import Conversation
from gateway.chat.reader import ReplyShape
from gateway.models.served import ServedModel


def thinking_for(
    model: ServedModel, conversation: Conversation, shape: ReplyShape
) -> Thinking | None:
    """None if the reply is not expected to have a thought."""
    asked, settings = conversation.thinking, model.settings
    budget = settings.thinking_budget if asked.budget is None else asked.budget
    style, state = shape.thinking, shape.thinking_state
    # A model whose template knows nothing of thinking may think anyway, but not inside an answer.
    may_think = state == "unasked" and budget is not None and not conversation.output
    if state not in ("open", "may") and not may_think:
        return None
    may_call = conversation.tools and conversation.tool_choice.mode != "none"
    # A gap with more than spacing opens a text, which would leave the model no way to call.
    gap = "" if may_call and style.gap.strip() else style.gap
    words = f"\n\n{model.escaper.escape(asked.closing_words)}" if asked.closing_words else ""
    return Thinking(
        opener="" if state == "open" else style.opener,
        ends=(style.closer, *(end for end in shape.thought_ends if end != style.closer)),
        closing=f"{words}\n{style.closer}{gap}",
        budget=budget,
        keep_answer_room=_either(asked.keep_answer_room, settings.keep_answer_room),
        loop_guard=_either(asked.loop_guard, settings.loop_guard),
    )


def _either(asked: bool | None, usual: bool) -> bool:
    return usual if asked is None else asked
