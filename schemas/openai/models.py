"""GET /v1/models and GET /health"""

from typing import Literal

from pydantic import BaseModel, Field

from schemas.common import Omitted


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "hearthgate"
    alias_of: Omitted[str] = None
    parent: Omitted[str] = Field(None, description="An adapter's base model.")
    state: str = Field(
        description="unloaded, loading, ready, restarting, crashing, unloading or failed."
    )
    # The rest is unknown until the model's files are on this machine.
    task: Literal["generate", "embed", "rerank", "transcribe", "translate", "speak"] | None = None
    backend: str | None = None
    device: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    bytes: int | None = Field(None, description="The size of the weights.")
    quantization: str | None = None
    context: int | None = Field(None, description="The most tokens in a prompt and its reply.")
    # The same, under the names that clients know from OpenRouter, Groq, Mistral and vLLM.
    context_length: Omitted[int] = None
    context_window: Omitted[int] = None
    max_context_length: Omitted[int] = None
    max_model_len: Omitted[int] = None
    capabilities: list[str] = Field(
        [],
        description="Of completion, chat, tools, vision, thinking, insert, embedding, rerank, "
        "transcription, translation and speech.",
    )
    voices: Omitted[list[str]] = Field(None, description="Of a model that speaks, once loaded.")
    dimensions: Omitted[int] = None
    tool_format: Omitted[str] = Field(None, description="The syntax of its tool calls.")
    thinking: Omitted[str] = Field(
        None, description="The marks around its reasoning, if its template has any."
    )


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
    models: list[None] = Field(
        [], description="Codex needs it. An entry would replace Codex's own instructions."
    )


class Health(BaseModel):
    status: Literal["ok", "degraded"] = Field("ok", description="Degraded while a replica is down.")
