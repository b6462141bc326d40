"""POST /api/pull and /api/copy, and DELETE /api/delete"""

import hashlib
import re
from collections.abc import AsyncIterator

from fastapi import Response

from gateway.apis.ollama.framing import JSON_LINES
from gateway.errors import GatewayError, quoted, renaming
from gateway.http.replies import Stream
from gateway.http.routing import CurrentManager, CurrentSettings, Router
from gateway.http.streaming import StreamResponse
from gateway.models.files import Progress
from gateway.models.manager import ModelManager
from schemas.ollama.common import OllamaError
from schemas.ollama.models import CopyRequest, NamedModel, PullRequest, PullStatus

# Ollama's own, for a model that has been pulled.
IDLE_SECONDS = 300
_HUB_NAME = re.compile(
    r"(?!library/|ollama\.com/)(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(\w[\w.-]*/\w[\w.-]*(?::[\w-]+)?)",
    re.IGNORECASE | re.ASCII,
)
_SUCCESS = PullStatus(status="success")

router = Router(errors=OllamaError)


@router.post("/api/pull", response_model=PullStatus)
async def ollama_pull(
    body: PullRequest, manager: CurrentManager, settings: CurrentSettings
) -> PullStatus | Response:
    """Adds a model from Hugging Face. Its progress is streamed, unless `stream` is false."""
    pull = _Pull(manager, _untagged(body.model))
    if body.stream:
        stream = Stream(pull.steps(), JSON_LINES, heartbeat=lambda: [pull.latest])
        return StreamResponse(stream, settings.heartbeat_seconds)
    async for _ in pull.steps():
        pass
    return pull.latest


@router.post("/api/copy", response_class=Response)
async def ollama_copy(body: CopyRequest, manager: CurrentManager) -> None:
    """Gives a model a second name."""
    with renaming({"id": "destination"}):
        await manager.copy(body.source, _untagged(body.destination))


@router.delete("/api/delete", response_class=Response)
async def ollama_delete(body: NamedModel, manager: CurrentManager) -> None:
    """Removes a name, and with a model's last name the files that were downloaded for it."""
    # A copy has to be named exactly, or its model would be taken for what is meant.
    names = manager.catalog.find(body.model).names
    same = (name for name in names if _untagged(name) == _untagged(body.model))
    await manager.remove(next(same, body.model), delete_files=True)


@router.post("/api/create", include_in_schema=False)
@router.post("/api/blobs/{digest}", include_in_schema=False)
@router.post("/api/push", include_in_schema=False)
# Ollama's command asks who is signed in before it pushes.
@router.post("/api/me", include_in_schema=False)
async def not_offered() -> None:
    advice = "Give a model its file and its settings in config.toml, or with POST /admin/models"
    message = f"Ollama's `create` and `push` are not offered. {advice}."
    raise GatewayError(message, code="unsupported_parameter")


class _Pull:
    def __init__(self, manager: ModelManager, name: str) -> None:
        """What is wrong with the name is raised here, before a stream has begun."""
        self.latest = PullStatus(status="pulling manifest")
        self._progress = None
        if not manager.catalog.has_name(name):
            fields = {"source": hub_source(name), "idle_timeout": IDLE_SECONDS}
            with renaming({"id": "model", "source": "model"}):
                self._progress = manager.add(name, fields)

    async def steps(self) -> AsyncIterator[list[PullStatus]]:
        yield [self.latest]
        if self._progress:
            async for progress in self._progress:
                self.latest = _worded(progress)
                yield [self.latest]
        self.latest = _SUCCESS
        yield [self.latest]


def hub_source(name: str) -> str:
    if match := _HUB_NAME.fullmatch(name):
        return match[1]
    raise GatewayError(
        f"Models come from Hugging Face here, and not from Ollama's registry, so {quoted(name)} "
        "cannot be pulled. Pull a repository of that model as hf.co/OWNER/NAME or "
        "hf.co/OWNER/NAME:Q4_K_M, and then copy it to this name."
    )


def _untagged(name: str) -> str:
    return name.strip().removesuffix(":latest")


def _worded(progress: Progress) -> PullStatus:
    if not (progress.file and progress.total):
        return PullStatus(status=progress.status)
    return PullStatus(
        status=f"{progress.status} {progress.file}",
        # Clients draw one bar for each digest.
        digest="sha256:" + hashlib.sha256(progress.file.encode()).hexdigest(),
        total=progress.total,
        completed=progress.completed or 0,
    )
