"""What the admin routes are handed."""

from typing import Annotated

from fastapi import Depends, Request

from gateway.models.manager import ModelManager


async def _manager(request: Request) -> ModelManager:
    manager: ModelManager = request.app.state.models
    return manager


CurrentManager = Annotated[ModelManager, Depends(_manager)]
