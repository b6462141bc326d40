"""A real Ray cluster on loopback, which reports to no one."""

import json
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.server import environment

# For the nodes and the gateway. The first keeps Ray on loopback, even when it is told 127.0.0.1.
VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
VARIABLES |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


# `ray start` would not add a node that stays on loopback, and Ray's own class for tests does.
_PROGRAM = """
import json, sys
from ray.cluster_utils import Cluster

cluster = Cluster(enable_token_auth=True)
options = {"include_dashboard": False, "node_ip_address": "127.0.0.1"}
nodes = [cluster.add_node(num_cpus=int(sys.argv[1]), **options) for _ in range(2)]
raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
print(json.dumps([cluster.address, raylets]), flush=True)
sys.stdin.read()
"""


class Cluster(NamedTuple):
    address: str
    # The process that each node's workers descend from. The first is the head's.
    nodes: list[psutil.Process]
    root: psutil.Process


def kill(node):
    """Every process of it at once, as a machine that loses power."""
    for process in [node, *node.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def running(cpus):
    """Two nodes, with `cpus` each."""
    # Ray gives a node a fixed 30 s, which a first start on a busy machine can miss.
    for _ in range(3):
        with _started(cpus) as cluster:
            if cluster:
                yield cluster
                return
    raise RuntimeError("Ray did not start")


@contextmanager
def _started(cpus):
    """Gives None if it does not come up."""
    # Not pytest's folder: Ray's socket paths have to be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, socket.socket() as deaf:
        # With reports off, Ray's head still sends one that says so. This port takes no connection.
        deaf.bind(("127.0.0.1", 0))
        report_url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        # And without this file in its home, it asks three clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        own = {"HOME": folder, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_REPORT_URL": report_url}
        command, pipe = [sys.executable, "-c", _PROGRAM, str(cpus)], subprocess.PIPE
        variables = environment(folder, **VARIABLES, **own)
        with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True) as holder:
            root = psutil.Process(holder.pid)
            try:
                said = next((json.loads(x) for x in holder.stdout if x.startswith('["')), None)
                yield said and Cluster(said[0], list(map(psutil.Process, said[1])), root)
            finally:
                kill(root)
