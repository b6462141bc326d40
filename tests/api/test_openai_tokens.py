"""The download of cl100k_base, where it hangs or fails."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import tiktoken

from gateway.inference import cl100k as openai_tokens
from gateway.inference.upstream import estimates

TEXT = "international " * 10


def estimate(text):
    return asyncio.run(estimates.estimate(SimpleNamespace(encode=asyncio.to_thread), [text]))


def test_a_download_that_hangs_holds_up_no_other_work(monkeypatch):
    real, arrived, tries = tiktoken.get_encoding("cl100k_base"), threading.Event(), []

    def hang(name):
        tries.append(name)
        arrived.wait(60)
        return real

    async def scene():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        decodings = (openai_tokens.decode_cl100k([[9906]], asyncio.to_thread) for _ in range(8))
        waiting = asyncio.gather(*decodings)
        await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.to_thread(arrived.set), 20)
        return await waiting

    monkeypatch.setattr(tiktoken, "get_encoding", hang)
    monkeypatch.setattr(openai_tokens, "cl100k", openai_tokens.Download())
    assert (asyncio.run(scene()), tries) == ([["Hello"]] * 8, ["cl100k_base"])


def test_estimates_go_by_length_until_a_later_download_works(monkeypatch):
    real, tries = tiktoken.get_encoding("cl100k_base"), []

    def fail_once(name):
        tries.append(name)
        if len(tries) == 1:
            raise OSError("no route")
        return real

    monkeypatch.setattr(tiktoken, "get_encoding", fail_once)
    monkeypatch.setattr(estimates, "cl100k", openai_tokens.Download())
    assert [estimate(TEXT) for _ in range(2)] == [len(TEXT) // 4] * 2
    assert len(tries) == 1
    monkeypatch.setattr(openai_tokens, "_RETRY_SECONDS", 0)
    assert estimate(TEXT) == len(real.encode(TEXT))
