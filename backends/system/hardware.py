"""How much of the machine this process may really use."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Compute threads spin while they wait, so one thread too many slows all of them."""
    return max(1, int(min([_physical_cores(), *cpu_quotas()])))


def cpu_quotas(root: Path = CGROUP_ROOT, membership: Path = CGROUP_MEMBERSHIP) -> Iterator[float]:
    """The CPU limits, in cores, of this process's control groups (versions 2 and 1)."""
    for group in _groups(root, membership, ""):
        yield from _ratio(*_read(group / "cpu.max").split())
    for group in _groups(root / "cpu", membership, "cpu"):
        yield from _ratio(_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))


def available_memory(root: Path = CGROUP_ROOT, membership: Path = CGROUP_MEMBERSHIP) -> int:
    """Bytes that can still be used, within the limits of this process's control groups."""
    room = [psutil.virtual_memory().available]
    versions = [
        (_groups(root, membership, ""), "memory.max", "anon"),
        (_groups(root / "memory", membership, "memory"), "memory.limit_in_bytes", "total_rss"),
    ]
    for groups, limit_file, used_key in versions:
        for group in groups:
            if (limit := _read(group / limit_file)).isdigit():
                # Cached files count against the limit too, but give way.
                used = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                room.append(int(limit) - int(used.get(used_key, 0)))
    return max(0, min(room))


def plannable_memory() -> int:
    """macOS counts little as available, and finds more by compressing idle programs."""
    least = psutil.virtual_memory().total * 2 // 3 if sys.platform == "darwin" else 0
    return max(least, available_memory())


def held_memory() -> int:
    """What this process's children hold that the system could not take back, as it can files."""
    held = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = child.memory_info()
            held += memory.rss - getattr(memory, "shared", 0)
    return held


def _groups(mount: Path, membership: Path, controller: str) -> set[Path]:
    """A group is bound by its ancestors' limits as well as its own."""
    groups = {mount}
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            groups.update(mount / path for path in (own, *own.parents))
    return groups


def _ratio(quota: str = "", period: str = "") -> Iterator[float]:
    if quota.isdigit() and period.isdigit():
        yield int(quota) / int(period)


def _physical_cores() -> int:
    """Hyper-threads share a core's vector units, and efficiency cores hold the others back."""
    if sys.platform == "linux":
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if answer.strip().isdigit():
            return int(answer)
    return psutil.cpu_count(logical=False) or 1


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name]
    return _ask_nvidia("uuid")


def free_cuda_memory() -> list[int]:
    """Bytes for each visible GPU, without the seconds that importing torch would take."""
    names, free = _ask_nvidia("uuid"), _ask_nvidia("memory.free")
    sizes = {
        key: int(megabytes) * 2**20
        for at, (name, megabytes) in enumerate(zip(names, free, strict=False))
        for key in (name, str(at))
        if megabytes.isdigit()
    }
    return [sizes[name] for name in visible_gpus() if name in sizes]


def _ask_nvidia(field: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
