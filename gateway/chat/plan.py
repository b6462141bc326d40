"""From a chat request to its prompt, its grammar, and the shape of its reply."""

from dataclasses import dataclass

from gateway.chat.prompt import ChatFormat
from gateway.chat.reader import ReplyShape
from gateway.chat.reply_grammar import reply_rule
from gateway.chat.tool_use import read_tool_use
from gateway.constraints.answer import read_answer
from gateway.constraints.builder import Constraint, GrammarBuilder
from schemas.openai.chat import ChatPrompt


@dataclass(frozen=True)
class ChatPlan:
    prompt: str
    constraint: Constraint | None
    shape: ReplyShape
    is_legacy: bool


def plan_chat(chat: ChatFormat, body: ChatPrompt, *, open_reply: bool = True) -> ChatPlan:
    builder = GrammarBuilder()
    answer, use = read_answer(body, builder), read_tool_use(body, builder)
    level = body.reasoning_effort
    # Most templates that think have only the second, a switch.
    effort = {"reasoning_effort": level, "enable_thinking": level != "none"} if level else {}
    prompt = chat.render(
        body.messages,
        effort | body.chat_template_kwargs,
        tools=use.declared,
        instruction=answer.instruction if answer and chat.describes_schemas else None,
        open_reply=open_reply,
    )
    state = chat.thinking.state(chat.source or "", prompt)
    shape = ReplyShape(chat.thinking, state, chat.tool_format, use.callable, answer is not None)
    constraint = None
    if answer or use.is_present:
        start = reply_rule(
            shape,
            answer.rule if answer else None,
            builder,
            must_call=use.must_call,
            parallel=use.parallel,
        )
        fields = [*([answer.param] if answer else []), *(["tools"] if use.callable else [])]
        constraint = builder.build(start, " or ".join(fields) or "tools")
    return ChatPlan(prompt, constraint, shape, use.is_legacy)
