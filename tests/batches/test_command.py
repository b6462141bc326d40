"""`hearthgate batch`"""

import json
import re
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from tests.support import scripted
from tests.support.batches import line, said
from tests.support.server import HEARTHGATE, environment, run, wait_for

COMMAND = ["batch", "in.jsonl", "-o", "out.jsonl"]


def read(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def prepare(folder, lines):
    (folder / "config.toml").write_text(scripted.config(model='aliases = ["chat"]'))
    (folder / "in.jsonl").write_text("\n".join(lines))


@pytest.mark.heavy
def test_it_goes_on_after_a_kill_and_says_what_failed(tmp_path):
    names = [f"{n:03}" for n in range(120)]
    prepare(tmp_path, [*(line(name, delay=0.03) for name in names), "oops"])

    def done():
        address = f"file:{tmp_path}/out.jsonl.partial/hearthgate.db?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as store:
            return {row[0] for row in store.execute("SELECT id FROM requests")}

    with subprocess.Popen([HEARTHGATE, *COMMAND], env=environment(tmp_path), cwd=tmp_path) as first:
        early = wait_for(done)
        first.kill()
    assert not (tmp_path / "out.jsonl").exists()
    result = run(*COMMAND, home=tmp_path)
    assert re.fullmatch(
        r"120 of 121 lines done in .* s: .* written, [\d,]+ tokens/s\n", result.stdout
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        1,
        "1 failed: see out.errors.jsonl",
    )
    results = read(tmp_path / "out.jsonl")
    assert said(results) == [(name, name) for name in names]
    assert early < {each["response"]["request_id"] for each in results}
    assert read(tmp_path / "out.errors.jsonl")[0]["error"]["line"] == 121
    assert not (tmp_path / "out.jsonl.partial").exists()


def test_it_refuses_an_empty_file_and_to_overwrite_its_input(tmp_path):
    prepare(tmp_path, [""])
    assert "no requests" in run(*COMMAND, home=tmp_path).stderr
    assert "replace the input" in run(*COMMAND[:3], "in.jsonl", home=tmp_path).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"config.toml", "in.jsonl"}
