"""OpenAI's cl100k_base vocabulary. LangChain sends its token ids whatever the model is."""

import asyncio
import logging
import math
import threading
import time

import tiktoken

from backends.system.logs import one_line
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.inference.preparation import Prepare

log = logging.getLogger(__name__)

_DOWNLOAD_SECONDS = 30
# For those who can do without it: how long they wait at first, and how often they try again.
_PATIENCE_SECONDS, _RETRY_SECONDS = 5, 60


class Download:
    """One try at a time, on a thread of its own: one that hangs must not fill the shared pool."""

    def __init__(self) -> None:
        self._encoding: tiktoken.Encoding | None = None
        self._is_running = False
        self._first_began, self._began = math.inf, -math.inf

    async def needed(self) -> tiktoken.Encoding | None:
        self._start()
        return await self._wait_until(self._began + _DOWNLOAD_SECONDS)

    async def at_hand(self) -> tiktoken.Encoding | None:
        if time.monotonic() > self._began + _RETRY_SECONDS:
            self._start()
        return await self._wait_until(self._first_began + _PATIENCE_SECONDS)

    def _start(self) -> None:
        if not (self._encoding or self._is_running):
            self._is_running, self._began = True, time.monotonic()
            self._first_began = min(self._first_began, self._began)
            threading.Thread(target=self._load, daemon=True).start()

    def _load(self) -> None:
        try:
            self._encoding = tiktoken.get_encoding("cl100k_base")
        except (OSError, ValueError) as error:
            log.warning("cannot load cl100k_base: %s", one_line(error))
        finally:
            self._is_running = False

    async def _wait_until(self, deadline: float) -> tiktoken.Encoding | None:
        while self._is_running and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return self._encoding


cl100k = Download()


async def decode_cl100k(inputs: list[list[int]], prepare: Prepare) -> list[str]:
    if (encoding := await cl100k.needed()) is None:
        raise GatewayError(
            "Token arrays are read with tiktoken's cl100k_base vocabulary, which this server could "
            "not download. Send text (in LangChain: check_embedding_ctx_length=False), or start "
            "the server with TIKTOKEN_CACHE_DIR set to a folder that holds the vocabulary.",
            param="input",
            code="tokenizer_unavailable",
        )
    try:
        texts: list[str] = await prepare(lambda: list(map(encoding.decode, budget.each(inputs))))
        return texts
    except (KeyError, OverflowError) as error:
        raise GatewayError(
            "`input` has a token id outside cl100k_base, which token arrays are read as. For the "
            'model\'s own ids, set `token_arrays = "native"` in its settings.',
            param="input",
        ) from error
