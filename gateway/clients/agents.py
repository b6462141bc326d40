"""How each coding agent is pointed at a server, with variables and arguments alone."""

import json
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from backends.errors import ConfigError
from gateway.clients.connection import KEY_VARIABLE, Connection

_PROVIDER = "hearthgate"
# What the agents themselves ask for.
_LONGEST_REPLY = 32_000
_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")),
    "CLAUDE_CODE_SUBAGENT_MODEL",
)


@dataclass(frozen=True)
class Setup:
    variables: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Agent:
    title: str
    package: str
    # Below this, its own prompt and the room that it keeps free leave little for the work.
    least_context: int
    set_up: Callable[[Connection], Setup]
    key_variable: str = KEY_VARIABLE
    # These would send it elsewhere, or send this server another service's key.
    unset: tuple[str, ...] = ()

    @property
    def install(self) -> str:
        return f"npm install -g {self.package}"

    def context_warning(self, to: Connection) -> str | None:
        if to.context and to.context >= self.least_context:
            return None
        size = f"{to.context:,} tokens" if to.context else "unknown size"
        return (
            f"The model {to.model!r} has a context of {size}, and {self.title} needs about "
            f"{self.least_context:,}. Set its `context` on the server, or choose another model."
        )

    def as_shell(self, to: Connection, command: list[str], unset: Iterable[str]) -> str:
        lines = [f"unset {name}" for name in unset]
        variables = self.set_up(to).variables
        lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        key = f'"{to.shell_key}"' if to.needs_key else to.shell_key
        return "\n".join([*lines, f"export {self.key_variable}={key}", shlex.join(command)])


def _claude(to: Connection) -> Setup:
    variables = {
        "ANTHROPIC_BASE_URL": to.url,
        **dict.fromkeys(_CLAUDE_MODELS, to.model),
        # Otherwise the `env` of a settings file would win over these.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    if to.context:
        variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(to.context)
        variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(_reply_tokens(to.context))
    return Setup(variables)


def _codex(to: Connection) -> Setup:
    provider = {
        "name": "Hearthgate",
        "base_url": f"{to.url}/v1",
        "env_key": KEY_VARIABLE,
        "wire_api": "responses",
    }
    settings = {
        "model": to.model,
        "model_provider": _PROVIDER,
        **{f"model_providers.{_PROVIDER}.{name}": value for name, value in provider.items()},
        **({"model_context_window": to.context} if to.context else {}),
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
    }
    # These values are the same in JSON as in TOML.
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
    return Setup(arguments=[word for pair in pairs for word in ("-c", pair)])


def _opencode(to: Connection) -> Setup:
    models: dict[str, dict[str, Any]] = {
        name: {"limit": {"context": size, "output": _reply_tokens(size)}} if size else {}
        for name, size in to.contexts.items()
    }
    # It takes images out of a request to any model that is not said to read them.
    modalities = {"input": ["text", "image"], "output": ["text"]}
    for name in to.seeing & models.keys():
        models[name] |= {"attachment": True, "modalities": modalities}
    provider = {
        "name": "Hearthgate",
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": f"{to.url}/v1"},
        "models": models,
    }
    config = _own_opencode_config(to)
    config |= dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/{to.model}")
    # With no other provider, no saved choice of a model can send the work elsewhere.
    config |= {"provider": {_PROVIDER: provider}, "enabled_providers": [_PROVIDER]}
    switches = dict.fromkeys(("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"), "1")
    return Setup({"OPENCODE_CONFIG_CONTENT": json.dumps(config), **switches})


def _own_opencode_config(to: Connection) -> dict[str, Any]:
    try:
        return {**json.loads(to.environment.get("OPENCODE_CONFIG_CONTENT") or "{}")}
    except (ValueError, TypeError):
        raise ConfigError("OPENCODE_CONFIG_CONTENT is set, and is not a JSON object") from None


def _reply_tokens(context: int) -> int:
    """An agent keeps this much of the context free, and compacts sooner for it."""
    return min(_LONGEST_REPLY, context // 4)


AGENTS = {
    "claude": Agent(
        "Claude Code",
        "@anthropic-ai/claude-code",
        64_000,
        _claude,
        key_variable="ANTHROPIC_AUTH_TOKEN",
        unset=(
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_CUSTOM_HEADERS",
            "ANTHROPIC_SMALL_FAST_MODEL",
            "CLAUDE_CODE_OAUTH_TOKEN",
            *(f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "GATEWAY")),
            *(f"CLAUDE_CODE_USE_ANTHROPIC_{cloud}" for cloud in ("AWS", "GOOGLE_CLOUD")),
        ),
    ),
    "codex": Agent("Codex", "@openai/codex", 32_000, _codex),
    "opencode": Agent("opencode", "opencode-ai", 32_000, _opencode),
}
