"""From a conversation to its prompt, its grammar, and the shape of its reply."""

from dataclasses import dataclass

from gateway.chat.conversation import Conversation
from gateway.chat.prompt import ChatFormat
from gateway.chat.reader import ReplyShape
from gateway.chat.reply_grammar import reply_rule
from gateway.chat.tool_use import read_tool_use
from gateway.constraints.answer import read_answer
from gateway.constraints.builder import Constraint, GrammarBuilder


@dataclass(frozen=True)
class ChatPlan:
    prompt: str
    constraint: Constraint | None
    shape: ReplyShape


def plan_chat(chat: ChatFormat, conversation: Conversation, *, open_reply: bool = True) -> ChatPlan:
    builder = GrammarBuilder()
    answer = conversation.output and read_answer(conversation.output, builder)
    use = read_tool_use(conversation.tools, conversation.tool_choice, builder)
    level = conversation.reasoning_effort
    # Most templates that think have only the second, a switch.
    effort = {"reasoning_effort": level, "enable_thinking": level != "none"} if level else {}
    prompt = chat.render(
        conversation.messages,
        effort | conversation.template_options,
        tools=use.declared,
        instruction=answer.instruction if answer and chat.describes_schemas else None,
        open_reply=open_reply,
    )
    state = chat.reply.thinking.state(chat.source or "", prompt)
    shape = ReplyShape(
        chat.reply.thinking, state, chat.reply.tool_format, use.callable, answer is not None
    )
    constraint = None
    if answer or conversation.tools:
        start = reply_rule(
            shape,
            answer.rule if answer else None,
            builder,
            must_call=use.must_call,
            parallel=use.parallel,
        )
        fields = [*([answer.param] if answer else []), *(["tools"] if use.callable else [])]
        constraint = builder.build(start, " or ".join(fields) or "tools")
    return ChatPlan(prompt, constraint, shape)
