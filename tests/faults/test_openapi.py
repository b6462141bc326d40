"""schemathesis makes requests from our own OpenAPI document, fitting and not."""

import subprocess
import sys
from pathlib import Path

from tests.support import scripted
from tests.support.accounts import ADMIN
from tests.support.server import serving

# A made-up model would end most requests at a 404, before the code that matters.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "script"
"""


def test_no_request_gets_a_5xx(tmp_path, full):
    config = scripted.config(model="context = 128")
    (tmp_path / "hooks.py").write_text(HOOKS)
    with serving(tmp_path, config, "--api-key", ADMIN) as server:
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
        assert server.log.count("outcome=") > 5
        assert "Traceback" not in server.log
