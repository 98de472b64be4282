"""SIGKILL and a full disk leave the last save usable."""

import errno
import os
import resource
import signal

import pytest

import jaxmcmc as jm
from tests.checkpoint.kills import enable_frequent_saves, kill_and_resume
from tests.support import assert_same, collect_outputs, slow_except, walk


@pytest.mark.parametrize(
    ("name", "fraction"),
    [*(pytest.param("grid", fraction, marks=pytest.mark.slow) for fraction in (0.2, 0.8)), ("hmc", 0.4)],
)
def test_a_killed_run_resumes_to_the_same_bits(name, fraction, tmp_path):
    saved = kill_and_resume(name, tmp_path / "run", fraction, tmp_path / "cache")
    assert saved.seed == 0


@pytest.fixture
def frequent_saves(monkeypatch):
    enable_frequent_saves(monkeypatch)


@pytest.mark.parametrize("max_bytes", [300_000, 1000], ids=["in the draws", "in the state"])
def test_a_failed_write_leaves_the_last_save_intact(max_bytes, tmp_path, frequent_saves):
    """A limit on the size of files makes the system refuse a write partway, as a full disk does."""
    first, limits = walk(checkpoint=tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match="The same call resumes"):
            walk(num_draws=5000 if max_bytes > 1000 else 200, checkpoint=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(jm.load(tmp_path).draws[:, :200], first.draws)
    assert_same(walk(num_draws=5000, checkpoint=tmp_path).draws, walk(num_draws=5000).draws)


@pytest.mark.parametrize("first_failure", slow_except(range(0, 12, 2), 0, 4, 10))
def test_a_failed_fsync_leaves_the_last_save_intact(first_failure, tmp_path, monkeypatch, frequent_saves):
    call_indices, fsync = iter(range(10**6)), os.fsync

    def fsync_until_full(descriptor):
        if next(call_indices) >= first_failure:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(OSError, match="No space left"):
            walk(checkpoint=tmp_path, keep_warmup=True)
    assert_same(
        collect_outputs(walk(checkpoint=tmp_path, keep_warmup=True)), collect_outputs(walk(keep_warmup=True))
    )
