"""Runs llama.cpp's converter in a child process, and follows its progress."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from backends.artifacts.progress import Progress, meter, report
from backends.llamacpp.convert.official.job import ConverterError, Job, Report
from backends.llamacpp.convert.official.support import lacking
from backends.system.logs import one_line

log = logging.getLogger(__name__)

_PROGRAM = "backends.llamacpp.convert.official.program"
_PACKAGES = {"google": "protobuf", "yaml": "pyyaml"}
_OF_THE_MACHINE = ("OSError", "MemoryError", "ImportError")


def run(job: Job) -> None:
    report(Progress("converting", job.name))
    # -P keeps the working folder, which may be the model's own, off the path of imports.
    command = [sys.executable, "-P", "-m", _PROGRAM]
    # Some of the converter's classes would download other repos.
    variables = os.environ | ({} if job.trust_remote_code else {"HF_HUB_OFFLINE": "1"})
    pipe = subprocess.PIPE
    with TemporaryFile() as output:
        with subprocess.Popen(command, 0, None, pipe, pipe, output, env=variables) as child:
            assert child.stdin is not None and child.stdout is not None  # noqa: PT018
            # It ends when its input closes, so it cannot outlive this process.
            child.stdin.write(msgspec.json.encode(job) + b"\n")
            last = _follow(child.stdout, job.name)
            child.wait()
        output.seek(0)
        log.debug("llama.cpp's converter said:\n%s", output.read().decode(errors="replace"))
    if last.missing_package:
        package = last.missing_package.partition(".")[0]
        raise ConverterError(str(lacking([_PACKAGES.get(package, package)])))
    if last.error or child.returncode or not Path(job.output).exists():
        cause = one_line(last.error or f"it ended with status {child.returncode}")[:400]
        raise ConverterError(
            f"llama.cpp's converter failed on {job.name} ({cause}). Serve a GGUF repo of it",
            is_lasting=bool(last.error) and not cause.startswith(_OF_THE_MACHINE),
        )


def _follow(lines: Iterable[bytes], name: str) -> Report:
    last, bar, written = Report(), None, 0
    with ExitStack() as stack:
        for line in (line for line in lines if line.startswith(b"{")):
            last = msgspec.json.decode(line, type=Report)
            if last.total:
                if bar is None:
                    bar = stack.enter_context(meter("converting", name)(total=last.total))
                bar.update(last.written - written)
                written = last.written
    return last
