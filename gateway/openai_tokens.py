"""Turns OpenAI's token ids back into text. LangChain sends them whatever the model is."""

import asyncio
import logging

import tiktoken

from backends.logs import one_line
from gateway.errors import APIError

log = logging.getLogger(__name__)

_DOWNLOAD_SECONDS = 30


async def decode_cl100k(inputs: list[list[int]]) -> list[str]:
    encoding = await _encoding()
    try:
        return await asyncio.to_thread(lambda: [encoding.decode(tokens) for tokens in inputs])
    except (KeyError, OverflowError) as error:
        raise APIError(
            "`input` has a token id outside cl100k_base, which token arrays are read as. For the "
            'model\'s own ids, set `token_arrays = "native"` in its settings.',
            param="input",
        ) from error


async def _encoding() -> tiktoken.Encoding:
    try:
        loading = asyncio.to_thread(tiktoken.get_encoding, "cl100k_base")
        return await asyncio.wait_for(loading, _DOWNLOAD_SECONDS)
    except (OSError, ValueError) as error:
        log.warning("cannot load cl100k_base: %s", one_line(error) or "timed out")
        raise APIError(
            "Token arrays are read with tiktoken's cl100k_base vocabulary, which this server could "
            "not download. Send text (in LangChain: check_embedding_ctx_length=False), or start "
            "the server with TIKTOKEN_CACHE_DIR set to a folder that holds the vocabulary.",
            param="input",
            code="tokenizer_unavailable",
        ) from error
