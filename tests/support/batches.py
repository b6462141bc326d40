"""Makes batch files, and follows batches through the SDK."""

import json

from tests.support.scripted import say
from tests.support.server import wait_for
from tests.support.wire import CHAT, user


def line(name, reply=None, delay=0.0, url=CHAT, **fields):
    body = {"model": "chat", "messages": user(say(reply or name, delay))} | fields
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def submit(client, lines, endpoint=CHAT, window="24h"):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window)


def progress(client, batch, lines):
    wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed >= lines)


def finished(client, batch, seconds=120):
    """The batch, and the lines of its output and of its error file."""

    def ended():
        now = client.batches.retrieve(batch.id)
        return now.status in ("completed", "failed", "cancelled", "expired") and now

    batch = wait_for(ended, seconds)
    texts = [
        client.files.content(id_).text if id_ else ""
        for id_ in (batch.output_file_id, batch.error_file_id)
    ]
    return batch, *([json.loads(each) for each in text.splitlines()] for text in texts)


def said(results):
    return [
        (each["custom_id"], each["response"]["body"]["choices"][0]["message"]["content"])
        for each in results
    ]
