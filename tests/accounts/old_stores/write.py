"""Has an old release write a store, and records what that release then says is in it.

    python -m tests.accounts.old_stores.write COMMIT FORMAT [postgres]

0001 is from 44ce91a38fc05c1c7011ea784729863844ad0df2, 0002 from
6edee8ee55f71fd8dee306940725ad40ed414797, and 0004 from
f70356fd9446d9968175fc5e5be69776fe63077a. Add each new format once it is released.
"""

import json
import lzma
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from gateway.chat.formats.generic import GENERIC
from tests.support import postgres, scripted
from tests.support.accounts import ADMIN, Holder, connect, new_key
from tests.support.batches import finished, line, progress, submit
from tests.support.scripted import say
from tests.support.server import HEARTHGATE, ROOT, run, serving
from tests.support.wire import user

HERE = Path(__file__).parent
USAGE = ["usage", "--since", "2020-01-01", "--by", "day,key,model,user", "--format", "json"]
_TOOL = {"type": "function", "name": "f", "parameters": {"type": "object", "x": [10**30, 1e-7]}}


def _responses(holder):
    def create(**fields):
        return holder.client.responses.create(model="chat", **fields)

    thought = [{"type": "reasoning_text", "text": "é\n\0\u2028" * 50_000}]
    items = [{"type": "reasoning", "content": thought}, *user(say("one two"))]
    first = create(input=items, top_logprobs=2, metadata={"a": '"output":[]'}, instructions="Hi")
    chain = [first]
    for turn in range(8):
        chain.append(
            create(input=say(f"<think>hm</think>{turn}"), previous_response_id=chain[-1].id)
        )
    call = create(input=say(GENERIC.spell([("f", {})])), tools=[_TOOL])
    result = {
        "type": "function_call_output",
        "call_id": call.output[0].call_id,
        "output": say("ok"),
    }
    others = [
        call,
        create(input=[result], previous_response_id=call.id),
        create(input=say("branch"), previous_response_id=first.id),
        create(input=[{"id": first.output[0].id}, *user(say("referring"))]),
        create(instructions=say("no input")),
    ]
    holder.client.responses.delete(chain.pop(3).id)
    for made in chain + others:
        yield f"/v1/responses/{made.id}", None
        for query in ("limit=100", "limit=2&order=asc"):
            yield f"/v1/responses/{made.id}/input_items?{query}", None
        later = {"model": "chat", "input": "And?", "previous_response_id": made.id}
        yield "/v1/responses/input_tokens", later


def _batches(holder):
    batch, _, _ = finished(holder.client, submit(holder.client, [line("a"), "bad", line("b")]))
    holder.client.files.create(file=b"\0\xff" * 600_000, purpose="batch")
    yield f"/v1/batches/{batch.id}", None
    for file in holder.client.files.list():
        yield f"/v1/files/{file.id}", None
        yield f"/v1/files/{file.id}/content", None


def answer(holder, path, body):
    reply = holder.http.request("POST" if body else "GET", path, json=body)
    assert reply.is_success, reply.text
    return reply.content.hex() if path.endswith("/content") else reply.json()


def _fill(server, version):
    ada, bob, gone = new_key(server, budget=10**6, models=["chat"]), *map(new_key, [server] * 2)
    for holder in (ada, bob, gone):
        assert holder.ask(user="é").is_success
    admin = Holder(server, ADMIN)
    admin.http.delete(f"/admin/keys/{gone.id}")
    asked, unfinished = [(admin, "/admin/keys", None)], None
    if version != "0001":
        asked += [(h, *each) for h in (ada, bob) for each in (*_responses(h), *_batches(h))]
    answers = [(h.secret, path, body, answer(h, path, body)) for h, path, body in asked]
    if version != "0001":
        lines = [line("quick"), line("slow", "x" * 10, 0.2)]
        progress(bob.client, batch := submit(bob.client, lines, window="999d"), 1)
        unfinished = bob.secret, batch.id
    return {"answers": answers, "revoked": gone.secret, "unfinished": unfinished}


def main(commit, version, kind="sqlite"):
    with ExitStack() as stack:
        old, home = (Path(stack.enter_context(TemporaryDirectory())) for _ in range(2))
        source = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=source, cwd=old, check=True)
        settings = "" if version == "0001" else "retention_days = 36500"
        if kind == "postgres":
            url = stack.enter_context(postgres.running()).new_database()
            settings += f'\ndatabase = "{url}"'
        config = scripted.config(settings, 'aliases = ["chat"]').replace("lookup = false", "")
        options = {"command": HEARTHGATE, "PYTHONPATH": f"{old}:{old}/tests/support/plugins"}
        with serving(home, config, "--api-key", ADMIN, **options) as server:
            record = _fill(server, version)
        record["usage"] = json.loads(run(*USAGE, home=home, **options).stdout)
        if kind == "postgres":
            dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
            # Comments and psql's own commands.
            kept = [each for each in dump.split("\n") if not each.startswith(("--", "\\"))]
            data = "\n".join(kept).encode()
        else:
            with connect(home) as store:
                store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            data = (home / "hearthgate.db").read_bytes()
    (HERE / f"{version}-{kind}.xz").write_bytes(lzma.compress(data))
    (HERE / f"{version}-{kind}.json.xz").write_bytes(lzma.compress(json.dumps(record).encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
