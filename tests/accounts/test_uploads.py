"""What a key's uploads may hold of the server's disk."""

import select
from contextlib import ExitStack

from tests.support.accounts import new_key
from tests.support.server import wait_for
from tests.support.wire import begun, error


def begin_recording(holder, megabytes):
    form = "Content-Type: multipart/form-data; boundary=b\r\n"
    return begun(holder, "/v1/audio/transcriptions", b"--b\r\n", megabytes * 2**20, form)


def upload(holder):
    return holder.http.post("/v1/files", data={"purpose": "batch"}, files={"file": b"{}"})


def test_one_keys_uploads_cannot_fill_the_disk(team):
    holder = new_key(team)
    with ExitStack() as stack:
        waiting = [stack.enter_context(begin_recording(holder, 1000)) for _ in range(5)]
        [answered], _, _ = select.select(waiting, [], [], 60)
        assert answered.recv(12) == b"HTTP/1.1 429"
        refusal = upload(holder)
        assert "4000 MB of uploads" in error(refusal, 429)["message"]
        assert refusal.headers["retry-after"] == "5"
        assert upload(new_key(team)).is_success
    wait_for(lambda: upload(holder).is_success)
