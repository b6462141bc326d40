"""The workloads. Each round has new text, and every server gets the same text in a round."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks.agent_traffic import sitting
from benchmarks.texts import Body, words

TICKET_SCHEMA = {
    "type": "object",
    "properties": {
        "customer_sentiment_category": {"enum": ["positive", "neutral", "negative"]},
        "responsible_department_name": {"enum": ["billing", "shipping", "technical", "sales"]},
        "ticket_priority_level": {"enum": ["low", "medium", "high"]},
        "requires_human_escalation": {"type": "boolean"},
        "contains_personal_information": {"type": "boolean"},
        "customer_requests_refund": {"type": "boolean"},
    },
    "additionalProperties": False,
}
TICKET_SCHEMA["required"] = list(TICKET_SCHEMA["properties"])  # type: ignore[call-overload]


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: Callable[[random.Random], list[Body]]
    # How the requests are sent and what is timed: see `benchmarks.client`.
    kind: Literal["chats", "embeddings", "conversations", "interruption", "start", "agent"] = (
        "chats"
    )

    @property
    def embeds(self) -> bool:
        return self.kind == "embeddings"


def chat(rng: random.Random, tokens: int, system: str | None = None) -> Body:
    question = {"role": "user", "content": f"{words(rng, 8)}. Write a long story about this."}
    return {
        "messages": [{"role": "system", "content": system}, question] if system else [question],
        "max_tokens": tokens,
        "temperature": 0.8,
        "top_p": 0.95,
    }


def _shared_prefix(rng: random.Random) -> list[Body]:
    system = words(rng, 900)
    return [chat(rng, 16, system) for _ in range(16)]


def _ticket(rng: random.Random) -> Body:
    schema = {"name": "ticket", "schema": TICKET_SCHEMA, "strict": True}
    return {
        "messages": [
            {"role": "user", "content": f"Classify this ticket as JSON: {words(rng, 20)}"}
        ],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "max_tokens": 400,
        "temperature": 0.8,
        "top_p": 0.95,
    }


def _texts(rng: random.Random) -> Body:
    return {"input": [words(rng, rng.randint(8, 60)) for _ in range(64)]}


def _conversation(rng: random.Random) -> Body:
    """Ten questions, each sent with the replies to those before it."""
    turns = [chat(rng, 16) for _ in range(10)]
    return turns[0] | {"messages": [turn["messages"][0] for turn in turns]}


def _interruption(rng: random.Random) -> list[Body]:
    return [chat(rng, 1, words(rng, 4000)), *(chat(rng, 2000) for _ in range(8))]


WORKLOADS = {
    "single": Workload(1, lambda rng: [chat(rng, 128) for _ in range(2)]),
    "concurrent": Workload(16, lambda rng: [chat(rng, 64) for _ in range(16)]),
    "shared-prefix": Workload(8, _shared_prefix),
    "json-schema": Workload(1, lambda rng: [_ticket(rng) for _ in range(4)]),
    "embeddings": Workload(4, lambda rng: [_texts(rng) for _ in range(4)], "embeddings"),
    "conversation": Workload(
        8, lambda rng: [_conversation(rng) for _ in range(8)], "conversations"
    ),
    "long-prompt": Workload(9, _interruption, "interruption"),
    "start": Workload(1, lambda rng: [chat(rng, 1)], "start"),
    "agent": Workload(1, sitting, "agent"),
}
