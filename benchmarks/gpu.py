"""Runs the GPU tests, then times a model of random weights, all within a limit of time.

    python -m benchmarks.gpu

It downloads nothing. Where Hearthgate is installed it measures through the HTTP server. With only
torch, transformers, triton, numpy and pytest, it times the engine in process.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec

# Each part is a process of its own, so that one which hangs or spoils the GPU loses only itself.
_PARTS = [sys.executable, "-m", "benchmarks.gpu_parts"]
_TESTS_SHARE = 0.35
_LAST_WORDS_SECONDS = 15
_SERVER = "import gateway.server, benchmarks.servers, compressed_tensors"
_ENTRY_POINTS = "from importlib.metadata import version; version('hearthgate')"
_LLAMA_ON_GPU = "import llama_cpp; assert llama_cpp.llama_supports_gpu_offload()"


def run(name: str, command: list[str], deadline: float) -> bool:
    if (seconds := deadline - time.monotonic()) <= 0:
        print(f"{name}: no time was left", flush=True)
        return False
    with subprocess.Popen(command, start_new_session=True) as child:
        try:
            problem = f"failed with status {status}" if (status := child.wait(seconds)) else ""
        except subprocess.TimeoutExpired:
            problem = f"stopped after {seconds:.0f} s"
            # An interrupted pytest still says which tests have failed so far, and why.
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_LAST_WORDS_SECONDS)
        finally:
            # With any server that it started.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if problem:
        print(f"{name}: {problem}", flush=True)
    return not problem


def works(program: str) -> bool:
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def test_command() -> list[str]:
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload"]
    # Most of their time goes to compiling kernels, on one core each.
    if find_spec("xdist") and (workers := min(8, (os.cpu_count() or 1) // 2)) > 2:
        command += ["-p", "xdist.plugin", "-n", str(workers)]
    return [*command, "--confcutdir", "tests/gpu", "tests/gpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["8B", "1B", "tiny"], default="8B")
    parser.add_argument("--streams", type=int, default=256, help="how many saturate it")
    parser.add_argument("--minutes", type=float, default=9.5, help="when it stops at the latest")
    parser.add_argument("--weights", nargs="+", choices=["fp8", "bfloat16", "int4", "gguf"])
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--in-process", action="store_true", help="even if the server would run")
    given = parser.parse_args()
    start, seconds = time.monotonic(), 60 * given.minutes
    deadline = start + seconds
    results = [given.skip_tests or run("tests", test_command(), start + _TESTS_SHARE * seconds)]
    has_server = not given.in_process and works(f"{_ENTRY_POINTS}; {_SERVER}")
    has_llama = has_server and (given.shape == "tiny" or works(_LLAMA_ON_GPU))
    with tempfile.TemporaryDirectory() as folder:
        options = [given.shape, str(given.streams), folder if has_server else ""]
        results.append(run("setting up", [*_PARTS, "start", *options], deadline))
        for weights in given.weights or ["fp8", "bfloat16", "int4", "gguf"]:
            if weights == "gguf" and not has_llama:
                print("gguf: skipped, as it needs the server and a llama.cpp built for a GPU")
            else:
                results.append(run(weights, [*_PARTS, weights, *options], deadline))
    print(f"\nIt took {time.monotonic() - start:.0f} s.")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
