"""cgroup limits, read from mock files."""

import os

import pytest

from jaxmcmc import resources
from jaxmcmc.runtime.devices import Devices
from tests.support import walk


@pytest.fixture
def mock_cgroup(tmp_path, monkeypatch):
    def clear_caches():
        resources._read_memory_limits.cache_clear()
        resources._read_cpu_quotas.cache_clear()

    def write_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(resources, "MEMBERSHIPS", tmp_path / "membership")
        monkeypatch.setattr(resources, "CONTROL_GROUPS", tmp_path)
        clear_caches()

    yield write_files
    clear_caches()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 500_000_000, "memory.current": 400_000_000}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 100_000_000}),
    ],
)
def test_a_memory_limit_applies_without_usage_statistics(membership, files, mock_cgroup):
    mock_cgroup(membership, files)
    assert walk().num_draws == 200
    with pytest.raises(ValueError, match=r"100\.0 MB is free"):
        walk(num_draws=200_000)


@pytest.mark.parametrize(
    ("membership", "files", "thread_count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "800000 100000"}, 4),
        ("2:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": 250_000, "cpu/cpu.cfs_period_us": 100_000}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 64),
    ],
)
def test_the_threads_fit_a_cpu_quota(membership, files, thread_count, mock_cgroup, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    mock_cgroup(membership, files)
    hardware = Devices.find_available().limit_count(1).describe_hardware()
    assert hardware.num_threads == (thread_count if hardware.on_cpu else 1)


@pytest.mark.parametrize(
    ("membership", "directory", "names"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", ".", ("memory.max", "memory.current", "active_file")),
        (
            "4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
    ids=["a job's parent", "a container", "a container under version 1"],
)
def test_a_run_beyond_a_memory_limit_needs_a_checkpoint(membership, directory, names, mock_cgroup, tmp_path):
    limit_name, usage_name, cache_name = names
    files = {limit_name: 500_000_000, usage_name: 450_000_000, "memory.stat": f"{cache_name} 50000000"}
    files["one/memory.max"] = "max"
    mock_cgroup(f"1:cpu:/\n{membership}", {f"{directory}/{name}": text for name, text in files.items()})
    with pytest.raises(ValueError, match=r"153\.6 MB of memory, but 100\.0 MB is free.*checkpoint"):
        walk(num_draws=200_000)
    if directory == "jobs":  # once is enough for a run this long
        assert walk(num_draws=200_000, checkpoint=tmp_path / "run").draws.shape == (64, 200_000)
