"""Runs `hearthgate` in a fork of a process that has already done the gateway's imports.

Those imports take most of a start, and the tests start it hundreds of times. The fork
gets its own arguments, variables, folder, output and session, and then runs the command's `main`.
This file is also the program of the process that is forked.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module

_IMPORTED = ("gateway.cli", "gateway.server", "gateway.app", "alembic.command", "alembic.config")


class Forker:
    def __init__(self, variables):
        """Its process ends with this one, which closes the socket."""
        self._control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, env=variables, stdin=theirs)

    def start(self, command, *, env, cwd, stdout, stderr):
        ours, theirs = socket.socketpair()
        with theirs:
            files = [each.fileno() for each in (theirs, stdout, stderr)]
            socket.send_fds(self._control, [b"."], files)
        ours.sendall(json.dumps([command, env, str(cwd)]).encode() + b"\n")
        return Fork(command, ours)


class Fork:
    """As much of a `subprocess.Popen` as the tests use."""

    def __init__(self, command, connection):
        self.args, self.returncode = command, None
        replies = connection.makefile()
        self.pid = int(replies.readline())

        def await_status():
            with connection, replies:
                self.returncode = int(replies.readline())

        self._waiter = threading.Thread(target=await_status, daemon=True)
        self._waiter.start()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._waiter.join(timeout)
        if self._waiter.is_alive():
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _fork_on_request():
    """Returns only in a fork that is to run the command."""
    with socket.socket(fileno=0) as control:
        while files := socket.recv_fds(control, 1, 3)[1]:
            if os.fork() == 0:
                return files
            for file in files:
                os.close(file)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
    os._exit(0)


def _become(connection, stdout, stderr):
    """Forks again, so that each command has a parent to report how it ended."""
    with socket.socket(fileno=connection) as test, test.makefile() as requests:
        sys.argv, variables, folder = json.loads(requests.readline())
        if pid := os.fork():
            test.sendall(b"%d\n" % pid)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(OSError):
                test.sendall(b"%d\n" % status)
            os._exit(0)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    # Closing the control socket freed descriptor 0, so this takes it.
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    for number, file in enumerate((stdout, stderr), 1):
        os.dup2(file, number)
        os.close(file)


if __name__ == "__main__":
    gc.disable()
    for name in _IMPORTED:
        import_module(name)
    # A collection in a fork would copy every page that it looked at.
    gc.freeze()
    gc.enable()
    _become(*_fork_on_request())
    sys.exit(import_module("gateway.cli").main())
