"""Keys and the ledger of a running server."""

import sqlite3
import tomllib
from contextlib import closing
from itertools import count

import httpx

from gateway.accounts.ledger import Entry
from tests.support import scripted
from tests.support.postgres import query
from tests.support.scripted import say
from tests.support.server import serving
from tests.support.wire import CHAT, user

ADMIN = "root-secret"
_numbers = count()


def serving_a_team(folder, database=None):
    """Two scripted models behind --api-key. Each test makes keys of its own."""
    config = scripted.config(f'database = "{database}"' if database else "", 'aliases = ["chat"]')
    config += '[models.other]\nsource = "c/d"\nbackend = "scripted"\naliases = ["big"]'
    return serving(folder, config, "--api-key", ADMIN)


def database_of(home):
    config = home / "config.toml"
    return config.exists() and tomllib.loads(config.read_text()).get("server", {}).get("database")


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


class Holder:
    """Someone with a key. It stands in for a Server in the helpers of `wire`."""

    def __init__(self, server, secret, fields=None):
        self.secret = secret
        self.id, self.name = (fields["id"], fields["name"]) if fields else (None, None)
        self.http = httpx.Client(
            base_url=server.origin, headers=bearer(secret), timeout=120, verify=False
        )
        self.client = server.client.with_options(api_key=secret, admin_api_key=secret)

    def ask(self, reply="ok", delay=0.0, **fields):
        body = {"model": "chat", "messages": user(say(reply, delay))} | fields
        return self.http.post(CHAT, json=body)

    def stream(self, reply="x" * 500, delay=0.1, **fields):
        messages = user(say(reply, delay))
        return self.client.chat.completions.create(
            model="chat", messages=messages, stream=True, **fields
        )

    def usage(self):
        return self.http.get("/v1/usage").json()


def new_key(server, **terms):
    body = {"name": f"key {next(_numbers)}"} | terms
    response = server.http.post("/admin/keys", json=body, headers=bearer(ADMIN))
    assert response.status_code == 200, response.text
    return Holder(server, response.json()["key"], response.json())


def connect(home):
    connection = sqlite3.connect(home / "hearthgate.db", isolation_level=None, timeout=30)
    connection.row_factory = sqlite3.Row
    return closing(connection)


def ledger(home, **wanted):
    if url := database_of(home):
        rows = [Entry(*row)._asdict() for row in query(url, "SELECT * FROM requests ORDER BY id")]
    else:
        with connect(home) as connection:
            rows = list(map(dict, connection.execute("SELECT * FROM requests ORDER BY rowid")))
    return [row for row in rows if wanted.items() <= row.items()]


def entry(ended_at, **fields):
    usual = Entry(f"r{next(_numbers)}", ended_at, "generate", "k", "m", "", "/", "ok", *[0] * 8)
    return usual._replace(**fields)
