"""GET /v1/connect"""

import asyncio
from typing import Annotated

from fastapi import Query, Request

from gateway.apis.openai.models import card
from gateway.clients.agents import AGENTS
from gateway.clients.connection import Connection, chat_contexts, seeing_models
from gateway.clients.sdks import SDKS, curl
from gateway.http.routing import CurrentAccount, CurrentAccounts, CurrentCatalog, Router
from schemas.console import ClientSetup, ClientSetupList

router = Router("any key")

Address = Annotated[
    str | None,
    Query(
        pattern=r"^https?://[!-~]+$",
        max_length=2048,
        description="Where clients reach this server, without /v1. By default, as this call did.",
    ),
]


@router.get("/v1/connect")
async def list_client_setups(
    request: Request,
    account: CurrentAccount,
    accounts: CurrentAccounts,
    catalog: CurrentCatalog,
    model: str | None = None,
    url: Address = None,
) -> ClientSetupList:
    """Settings for each SDK and coding agent that can use `model`. They never hold a key."""
    allowed = account.key.models
    target = catalog.find(model, allowed)
    cards = await asyncio.gather(*(card(each, each.id) for each in catalog.permitted(allowed)))
    contexts = chat_contexts(listed := [each.model_dump() for each in cards])
    address = (url or str(request.base_url)).rstrip("/")
    to = Connection(
        address, target.id, contexts, not accounts.is_open, seeing=seeing_models(listed)
    )
    if target.id in contexts:
        return ClientSetupList(data=[*_sdks(to, ["chat"]), *_agents(to)])
    return ClientSetupList(data=_sdks(to, next(e for e in cards if e.id == to.model).capabilities))


def _sdks(to: Connection, capabilities: list[str]) -> list[ClientSetup]:
    programs = [(sdk.title, sdk.install, sdk.program(to, capabilities)) for sdk in SDKS]
    return [
        ClientSetup(title=title, kind="sdk", install=install, code=code)
        for title, install, code in [("curl", None, curl(to, capabilities)), *programs]
        if code
    ]


def _agents(to: Connection) -> list[ClientSetup]:
    return [
        ClientSetup(
            title=agent.title,
            kind="agent",
            install=agent.install,
            code=agent.as_shell(to, [name, *agent.set_up(to).arguments], agent.unset),
            warning=agent.context_warning(to),
        )
        for name, agent in AGENTS.items()
    ]
