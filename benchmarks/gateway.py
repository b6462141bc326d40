"""What the gateway itself costs, with a key, all four limits and the ledger in force.

    python -m benchmarks.gateway

The model is the tests' instant backend. The gateway has one core to itself, and the worker and
the client share another. It needs Linux, to pin them.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import uvloop

from benchmarks.peers import OURS, Peer, program
from benchmarks.servers import Server, running
from gateway.accounts import keys, ledger
from gateway.accounts.ledger import Entry
from gateway.accounts.registry import AccountRegistry
from gateway.store.database import Store
from gateway.store.tables import DAY
from schemas.keys import NewKey

ROOT = Path(__file__).parents[1]
BODY = json.dumps({"model": "instant", "messages": [{"role": "user", "content": "Hello!"}]})
LIMITS = dict.fromkeys(("rpm", "tpm", "concurrency", "budget"), 10**12)
CLIENTS, SECONDS, ROUNDS = 64, 3.0, 3
KEYS, MODELS = 20, 3
_USUAL = Entry(
    "", 0, "generate", "", "", "", "/v1/chat/completions", "ok", 900, 600, 200, 0, 1, 50, 900, 960
)


async def latencies(server: Server, secret: str, clients: int) -> list[float]:
    """Over bare sockets, since an HTTP library would cost more than the server does."""
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {secret}"
        f"\r\nContent-Length: {len(BODY)}\r\n\r\n{BODY}"
    ).encode()
    times: list[float] = []
    end = time.perf_counter() + SECONDS

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.base_url).port)
        while (start := time.perf_counter()) < end:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.split(b"content-length: ")[1].split(b"\r")[0])
            body = await reader.readexactly(length)
            if not head.startswith(b"HTTP/1.1 200"):
                raise SystemExit(body.decode())
            times.append(time.perf_counter() - start)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return times


async def accounting(home: Path, secret: str) -> float:
    """The median time of all that one request does about its key, its limits and the ledger."""
    accounts, times = AccountRegistry(Store(home), None), []
    recording = asyncio.create_task(accounts.ledger.run())
    for number in range(2000):
        # Threads fall asleep between real requests too.
        await asyncio.sleep(0.002)
        start = time.perf_counter()
        account = accounts.identify(secret)
        account.check_entry()
        account.enter()
        account.leave(await account.reserve(900, 901, 4096))
        entry = _USUAL._replace(id=f"req_1{number:031x}", ended_at=int(time.time()))
        await accounts.ledger.record(entry._replace(key_id=account.key.id))
        account.headers()
        times.append(time.perf_counter() - start)
    accounts.ledger.stop()
    await recording
    return statistics.median(times)


def fill(store: Store, key_ids: list[str], rows: int, users: int) -> None:
    """Spread evenly over the last 30 days. Each key has `users` values of `user`."""
    chance, now = random.Random(0), int(time.time())
    for first in range(0, rows, 10_000):
        entries = [
            _USUAL._replace(
                id=f"req_0{at:031x}",
                ended_at=now - 30 * DAY + at * 30 * DAY // rows,
                key_id=chance.choice(key_ids),
                model=f"m{chance.randrange(MODELS)}",
                end_user=f"user{chance.randrange(users)}",
            )
            for at in range(first, min(rows, first + 10_000))
        ]
        with store.writing() as connection:
            ledger.write(connection, entries)


def seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(ROUNDS))


def measure(label: str, home: Path, secret: str) -> None:
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests/support/plugins")))
    command = ["env", f"PYTHONPATH={path}", f"HEARTHGATE_HOME={home}", program(OURS)]
    serve = shlex.join([*command, "serve", "x/instant", "--backend", "instant", "--port", "{port}"])
    share = uvloop.run(accounting(home, secret))
    cores = sorted(os.sched_getaffinity(0))
    with running(OURS, Peer(serve), "instant") as server:
        for process in (*server.process.children(), server.process):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {cores[0 if process is server.process else -1]})
        os.sched_setaffinity(0, {cores[-1]})
        alone = [uvloop.run(latencies(server, secret, 1)) for _ in range(ROUNDS)]
        loaded = [len(uvloop.run(latencies(server, secret, CLIENTS))) for _ in range(ROUNDS)]
        os.sched_setaffinity(0, cores)
        query = f"start_time={int(time.time()) - 30 * DAY}&limit=31&group_by=model"
        url = f"{server.base_url}/organization/usage/completions?{query}&group_by=api_key_id"
        report = urllib.request.Request(url, headers={"Authorization": f"Bearer {secret}"})
        cells = [
            f"{statistics.median(map(statistics.median, alone)) * 1000:.2f}",
            f"{share * 1000:.2f}",
            f"{statistics.median(loaded) / SECONDS:.0f}",
            f"{seconds(lambda: urllib.request.urlopen(report).read()):.2f}",
            f"{seconds(lambda: subprocess.check_output([*command, 'usage'])):.2f}",
            f"{server.peak_megabytes()[0]:.0f}",
        ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[0, 1_000_000])
    parser.add_argument("--users", type=int, default=10, help="values of `user` for each key")
    arguments = parser.parse_args()
    print("| Rows | Request, ms | Accounting, ms | Requests/s | Report, s | Command, s | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for rows in arguments.rows:
        with TemporaryDirectory() as folder:
            store = Store(Path(folder))
            with store.writing() as connection:
                terms = [LIMITS | {"name": f"k{at}", "admin": True} for at in range(KEYS)]
                made = [keys.create(connection, NewKey.model_validate(each)) for each in terms]
            fill(store, [key.id for key in made], rows, arguments.users)
            store.close()
            measure(f"{rows:,}", Path(folder), made[0].key)


if __name__ == "__main__":
    main()
