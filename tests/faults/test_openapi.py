"""schemathesis makes requests from our own OpenAPI document, fitting and not."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import scripted
from tests.support.accounts import ADMIN
from tests.support.server import serving

pytestmark = pytest.mark.heavy

# Nearly every made-up body has an unknown model or some other fault, and would end before the code
# that matters. So every other one keeps one made-up field, among fields that are right.
HOOKS = """
import itertools
import schemathesis

RIGHT = {"prompt": "Hi", "input": "Hi", "inputs": "Hi", "max_tokens": 4}
RIGHT["messages"] = [{"role": "user", "content": "Hi"}]
turns = itertools.count()

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and case.body and not case.path.startswith("/admin"):
        turn, fields = next(turns), list(case.body.items())
        if turn % 2:
            case.body = RIGHT | dict([fields[turn // 2 % len(fields)]])
        if case.path != "/v1/files":
            case.body["model"] = "script"
"""


def test_no_request_gets_a_5xx(tmp_path, full):
    config = scripted.config(model="context = 128")
    (tmp_path / "hooks.py").write_text(HOOKS)
    # A made-up source must not be looked for on the hub.
    with serving(tmp_path, config, "--api-key", ADMIN, HF_HUB_OFFLINE="1") as server:
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            *(f"{server.origin}/openapi.json", "--header", f"Authorization: Bearer {ADMIN}"),
            *("--checks", "not_a_server_error", "--seed", "1", "--generation-database", "none"),
            *("--phases", "coverage,fuzzing" if full else "fuzzing"),
            *("--max-examples", "100" if full else "5", "--suppress-health-check", "all"),
        ]
        variables = {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        print(result.stdout[-6000:])
        assert result.returncode == 0, result.stderr
        print(reached := server.log.count("outcome="), "requests reached the model")
        assert reached > 5
        assert "Traceback" not in server.log
