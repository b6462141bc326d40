"""A route that FastAPI builds only when a request first has its path.

Building all of them, with their validators, would be a third of the server's start.
"""

from collections.abc import Callable, Collection
from functools import cached_property

from starlette.routing import BaseRoute, Match, compile_path
from starlette.types import Receive, Scope, Send


class LazyRoute(BaseRoute):
    def __init__(self, path: str, methods: Collection[str], build: Callable[[], BaseRoute]) -> None:
        self.path, self.methods, self._build = path, methods, build
        self.path_regex, _, _ = compile_path(path)

    @cached_property
    def built(self) -> BaseRoute:
        return self._build()

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if not self.path_regex.match(scope["path"]):
            return Match.NONE, {}
        match, found = self.built.matches(scope)
        # Two APIs may have the same path, and the request has been given to one of them.
        if match is Match.FULL and self not in scope["state"]["api"].routes:
            return Match.NONE, {}
        return match, found

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.built.handle(scope, receive, send)
