"""The connection to one upstream."""

import asyncio
import codecs
import logging
import os
import re
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json, to_json

from backends.errors import ConfigError
from backends.system.logs import one_line
from gateway.errors import GatewayError, quoted
from gateway.models.upstream_errors import broken, from_body, from_reply
from gateway.settings import ModelSettings
from schemas.uploads import UploadedFile

log = logging.getLogger(__name__)

# Of a whole reply, or of one event.
MAX_REPLY_BYTES = 2**28
_LONGEST_ERROR, _CONNECT_SECONDS = 2**16, 10
_LONGEST_LISTING = 2**22
_FIELD_NAME = re.compile(r"[\w.\[\]-]+", re.ASCII)


class Upstream:
    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name = name
        self._settings, self.patience = settings, settings.upstream_timeout
        self._url = (settings.base_url or "").rstrip("/")
        self._secret = os.environ.get(settings.api_key_env or "", "").strip()
        if settings.api_key_env and not re.fullmatch(r"[!-~]+", self._secret):
            # Its value is not shown, in case it is the key itself.
            raise ConfigError(f"[models.{name}] the variable that `api_key_env` names holds no key")
        address = urlsplit(self._url)
        is_direct = urllib.request.proxy_bypass(address.hostname or "")
        self._proxy = None if is_direct else urllib.request.getproxies().get(address.scheme)

    async def post(self, path: str, fields: dict[str, Any]) -> aiohttp.ClientResponse:
        """Nothing of the caller's goes along but the body. The result has to be closed."""
        body = to_json(fields | {"model": self._settings.source})
        return await self._send(path, body, "application/json")

    async def post_form(
        self, path: str, fields: dict[str, Any], file: BinaryIO
    ) -> aiohttp.ClientResponse:
        """As `post`. `file` is the UploadedFile among `fields`, opened."""
        form = aiohttp.FormData(quote_fields=False)
        for name, value in (fields | {"model": self._settings.source}).items():
            if not _FIELD_NAME.fullmatch(name):
                raise GatewayError(f"{quoted(name)} cannot be the name of a form's field.")
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, UploadedFile):
                    # Upstreams tell a format by the name's ending, and need no more of it.
                    ending = re.search(r"(\.[A-Za-z0-9]{1,8})?\Z", each.name[-9:])
                    form.add_field(name, file, filename=f"audio{ending[0] if ending else ''}")
                else:
                    form.add_field(name + "[]" * isinstance(value, list), each)
        body = form()
        return await self._send(path, body, body.content_type)

    async def _send(self, path: str, body: object, media_type: str) -> aiohttp.ClientResponse:
        async with self.within(self.patience):
            response = await self._client.post(
                self._url + path,
                data=body,
                headers={"Content-Type": media_type},
                allow_redirects=False,
                proxy=self._proxy,
            )
            if response.status == 200:
                return response
            async with response:
                text = await self._read(response, _LONGEST_ERROR)
        raise from_reply(self.name, response.status, response.headers, self._masked(text))

    async def listing(self, seconds: float) -> dict[str, Any]:
        """Its list of models."""
        async with (
            self.within(seconds),
            self._client.get(
                f"{self._url}/models", allow_redirects=False, proxy=self._proxy
            ) as response,
        ):
            return self._parse(await self._read(response, _LONGEST_LISTING))

    async def whole(self, response: aiohttp.ClientResponse) -> dict[str, Any]:
        async with self.within(self.patience):
            return self._parse(await self._read(response, MAX_REPLY_BYTES))

    async def text(self, response: aiohttp.ClientResponse) -> str:
        async with self.within(self.patience):
            return (await self._read(response, MAX_REPLY_BYTES)).decode(errors="replace")

    async def events(self, response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
        """Up to [DONE] or the end. Wait for each `within` a time."""
        held, data = bytearray(), list[bytes]()
        async for packet in response.content.iter_any():
            held += packet
            if len(held) + sum(map(len, data)) > MAX_REPLY_BYTES:
                raise broken(self.name, "sent an event that has no end")
            if b"\n" in packet:
                *lines, held = held.split(b"\n")
                for text in _data_of(lines, data):
                    if text == b"[DONE]":
                        return
                    yield self._parse(text)

    async def close(self) -> None:
        """A request that found its model just before a reload replaced it can still connect."""
        if client := vars(self).pop("_client", None):
            await client.close()

    @cached_property
    def _client(self) -> aiohttp.ClientSession:
        headers = {"User-Agent": "hearthgate"}
        headers |= {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        return aiohttp.ClientSession(
            headers=headers,
            # The model's queue is the limit. Many servers close a connection after 5 idle seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            # One caller's cookie would go along with the next caller's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
        )

    async def _read(self, response: aiohttp.ClientResponse, most: int) -> bytes:
        data = bytearray()
        async for packet in response.content.iter_any():
            data += packet
            if len(data) > most:
                break
        return bytes(data).removeprefix(codecs.BOM_UTF8)

    def _parse(self, data: bytes) -> dict[str, Any]:
        try:
            body = from_json(data)
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise broken(self.name, "sent something that is not a JSON object")
        if body.get("error"):
            raise from_body(self.name, from_json(self._masked(data)))
        return body

    def _masked(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        # A key as short as "x" is a placeholder, and masking it would spoil the text.
        return text.replace(self._secret, "[key]") if len(self._secret) >= 8 else text

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """A limit on silence would not do: servers that are stuck still send pings or spaces."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError as error:
            raise broken(self.name, "did not answer in time", 504) from error
        except aiohttp.ClientError as error:
            # The cause has the address, which callers need not know.
            log.warning("%s: %s: %s", self.name, type(error).__name__, one_line(error))
            is_absent = isinstance(error, aiohttp.ClientConnectorError)
            raise broken(self.name, "cannot be reached" if is_absent else "broke off") from error


def _data_of(lines: list[bytearray], data: list[bytes]) -> Iterator[bytes]:
    """The data of each event that these lines end. `data` keeps that of one that they do not."""
    for line in (each.removeprefix(codecs.BOM_UTF8) for each in lines):
        if line.startswith(b"data:"):
            data.append(bytes(line[5:].strip()))
        elif data and not line.strip():
            if text := b"\n".join(data).strip():
                yield text
            data.clear()
