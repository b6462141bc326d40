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


def plan_chat(chat: ChatFormat, conversation: Conversation) -> ChatPlan:
    builder = GrammarBuilder()
    answer = conversation.output and read_answer(conversation.output, builder)
    use = read_tool_use(conversation.tools, conversation.tool_choice, builder)
    reply, level = chat.reply, conversation.reasoning_effort
    prompt = chat.render(
        conversation.messages,
        reply.effort.variables(level, conversation.template_options),
        tools=use.declared,
        instruction=answer.instruction if answer and chat.describes_schemas else None,
        open_reply=conversation.open_reply,
        continue_last=conversation.continue_last,
    )
    start = reply.opening.start(prompt)
    if level == "none" and start.state == "open" and not start.continues:
        # The template has no switch.
        start = reply.opening.start(prompt := reply.opening.into_answer(prompt))
    shape = ReplyShape(
        start.thinking,
        start.state,
        reply.tool_format,
        use.callable,
        has_answer=answer is not None,
        must_call=use.must_call,
        parallel=use.parallel,
        in_text=start.in_text,
        continues=start.continues,
    )
    constraint = None
    if answer or conversation.tools:
        rule = reply_rule(shape, answer.rule if answer else None, builder)
        fields = [*([answer.param] if answer else []), *(["tools"] if use.callable else [])]
        constraint = builder.build(rule, " or ".join(fields) or "tools")
    return ChatPlan(prompt, constraint, shape)
