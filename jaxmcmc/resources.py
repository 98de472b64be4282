"""The memory and CPU cores that a run may use, under the cgroup limits of a container or batch job."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

MEMBERSHIPS, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The names of the limit file and the usage file, by controller. cgroup v2 has the one controller "".
MEMORY_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
# The files that hold the quota and then the period, in microseconds.
CPU_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
NO_LIMIT_BYTES = 2**62  # cgroup v1 reports about 2^63 for no limit


def get_available_bytes() -> int:
    """The machine's available memory, or less under a cgroup limit."""
    import psutil

    free_bytes = [max(0, limit - _read_used_bytes(usage_file)) for limit, usage_file in _read_memory_limits()]
    return min([int(psutil.virtual_memory().available), *free_bytes])


def count_cores() -> int:
    """The cores in this process's affinity mask, or fewer under a cgroup CPU quota."""
    return max(1, min([os.process_cpu_count() or 1, *_read_cpu_quotas()]))


def require_memory(needed: int, what: str, advice: str) -> None:
    if needed > (available := get_available_bytes()):
        raise ValueError(
            f"{what} would need {format_bytes(needed)} of memory, but {format_bytes(available)} "
            f"is free. {advice}"
        )


def format_bytes(count: float) -> str:
    units = ("bytes", "kB", "MB", "GB", "TB", "PB")
    power = min((len(str(int(count))) - 1) // 3, len(units) - 1)
    return f"{count / 1000**power:,.1f} {units[power]}"


@cache
def _read_memory_limits() -> list[tuple[int, Path]]:
    """Each memory limit on this process, in bytes, with the usage file of its cgroup."""
    return [
        (int(limit), directory / usage_name)
        for controller, (limit_name, usage_name) in MEMORY_FILES.items()
        for directory in _find_cgroups(controller)
        if (limit := _read_text(directory / limit_name)).isdecimal() and int(limit) < NO_LIMIT_BYTES
    ]


@cache
def _read_cpu_quotas() -> list[int]:
    """Each CPU quota on this process, in whole cores. No quota is written as "max" or "-1"."""
    fields = (
        " ".join(_read_text(directory / name) for name in names).split()
        for controller, names in CPU_FILES.items()
        for directory in _find_cgroups(controller)
    )
    return [int(pair[0]) // int(pair[1]) for pair in fields if len(pair) == 2 and pair[0].isdecimal()]


def _find_cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup directory and its ancestors. A container sees its own cgroup as the root."""
    for line in _read_text(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            yield from (CONTROL_GROUPS / controller / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_used_bytes(usage_file: Path) -> int:
    """The usage without the page cache, which the kernel reclaims on demand."""
    stat = dict(line.split() for line in _read_text(usage_file.with_name("memory.stat")).splitlines())
    cached = (stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return max(0, int(_read_text(usage_file) or 0) - sum(map(int, cached)))


def _read_text(path: Path) -> str:
    """Empty for a missing or unreadable file: sandboxes expose only some cgroup files."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
