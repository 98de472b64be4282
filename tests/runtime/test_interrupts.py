"""Ctrl-C, and the progress bar."""

import re
import signal
import sys
import threading

import jax.numpy as jnp
import pytest

import jaxmcmc as jm
from jaxmcmc.runtime import executor, storage, synchronization
from jaxmcmc.runtime.executor import Executor
from jaxmcmc.runtime.progress import Progress
from tests.support import assert_same, has_diagnostic, standard_normal, walk


@pytest.fixture
def interrupt(monkeypatch):
    """Run a walk that would take minutes, with a real SIGINT once it has passed two million steps."""

    def run(signals=(signal.SIGINT,), **options):
        unsent = list(signals)

        def report(self, step):
            while step > 2_000_000 and unsent:
                signal.raise_signal(unsent.pop())

        monkeypatch.setattr(executor, "SHUTDOWN_TIMEOUT_SECONDS", 60)  # however busy the machine is
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        with monkeypatch.context() as patch:
            patch.setattr(Progress, "report", report)
            with pytest.raises(KeyboardInterrupt) as caught:
                walk(**options)
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
        assert isinstance(caught.value, jm.Interrupted)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("jaxmcmc")]
        return caught.value.result

    return run


def test_an_interrupt_returns_the_finished_draws(interrupt):
    result = interrupt(num_draws=10**6, thin=1000)
    assert 0 < result.num_draws < 10**5
    assert (result.converged, has_diagnostic(result, "interrupted")) == (False, True)
    assert_same(result.draws, walk(num_draws=result.num_draws, thin=1000).draws)


def test_an_interrupt_returns_the_moments(interrupt):
    result = interrupt(num_draws=10**9, keep=jm.Moments())
    assert abs(result.mean) < 5 * result.mcse < 0.1


def test_an_interrupt_in_warmup_has_no_result(interrupt):
    assert interrupt(num_warmup=10**9) is None


@pytest.mark.parametrize(
    ("keep", "signals"),
    [(None, [signal.SIGINT]), (jm.Moments(), [signal.SIGINT]), (None, [signal.SIGTERM] * 2)],
    ids=["draws", "moments", "SIGTERM twice"],
)
def test_an_interrupt_saves_the_draws_that_it_returns(interrupt, keep, signals, tmp_path, monkeypatch):
    monkeypatch.setattr(synchronization, "GRACE_SECONDS", 60)
    result = interrupt(signals, num_draws=10**5, thin=1000, keep=keep, checkpoint=tmp_path)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    loaded = jm.load(tmp_path)
    assert_same((loaded.num_draws, loaded.draws, loaded.mean), (result.num_draws, result.draws, result.mean))
    resumed = walk(num_draws=result.num_draws + 3, thin=1000, keep=keep, checkpoint=tmp_path)
    assert (resumed.num_draws, resumed.converged) == (result.num_draws + 3, True)


@pytest.mark.parametrize("resize_count", [1, 5, 40])
def test_an_interrupt_while_the_draw_store_grows_keeps_all_finished_draws(resize_count, monkeypatch):
    resizes = iter(range(1, 10**6))

    def interrupt_after_resize(frame, event, function):
        if event == "c_return" and function.__name__ == "resize" and next(resizes) == resize_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(storage, "COPY_BYTES", 2**10)
    sys.setprofile(interrupt_after_resize)
    try:
        with pytest.raises(jm.Interrupted) as caught:
            walk(num_draws=None, target_ess=10**6)
    finally:
        sys.setprofile(None)
    result = caught.value.result
    expected = walk(num_draws=result.num_draws)
    assert_same((result.draws, result.stats), (expected.draws, expected.stats))


def test_an_interrupt_just_before_a_restart_in_float64_stops_the_run(tmp_path, monkeypatch):
    exit_block, exits = synchronization.SyncPoint.__exit__, []

    def interrupt_and_exit(self, *details):
        exits.append(details)
        signal.raise_signal(signal.SIGTERM)
        return exit_block(self, *details)

    monkeypatch.setattr(synchronization.SyncPoint, "__exit__", interrupt_and_exit)
    with pytest.raises(jm.Interrupted) as caught:  # the log density outgrows float32 during warm-up
        walk(
            lambda x: 1e4 * jnp.minimum(x, 100) + standard_normal(x - 100),
            checkpoint=tmp_path,
            num_warmup=500,
        )
    assert (len(exits), caught.value.result, jm.load(tmp_path).dtype) == (1, None, "float32")


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_does_not_wait_for_a_call_that_never_ends(number, tmp_path, monkeypatch):
    released, call, first = threading.Event(), Executor._call_program, threading.Lock()

    def stall(self, group, tile, buffer, start, stop, *rest):
        if stop and threading.current_thread() is not threading.main_thread():
            if first.acquire(blocking=False):
                signal.raise_signal(number or signal.SIGINT)
            assert released.wait(120)
        return call(self, group, tile, buffer, start, stop, *rest)

    monkeypatch.setattr(Executor, "_call_program", stall)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(jm.Interrupted):
        walk(checkpoint=tmp_path if number else None)
    signal.signal(signal.SIGINT, previous)
    stalled = [thread for thread in threading.enumerate() if thread.name.startswith("jaxmcmc")]
    assert stalled
    released.set()
    for thread in stalled:
        thread.join()


def test_the_bar_shows_phase_speed_time_left_and_acceptance_in_a_notebook(capsys, monkeypatch):
    def report_and_draw(self, step):
        report(self, step)
        self._bar.refresh()

    report = Progress.report
    monkeypatch.setattr(Progress, "report", report_and_draw)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    walk(num_warmup=4000, num_draws=4000)
    output = capsys.readouterr().err
    for phase in "warm-up", "sampling":
        rates = re.findall(rf"{phase} 100%.*? 4.00k/4.00k, \S+ steps/s, 00:00 left, acceptance (\S+)", output)
        assert abs(float(rates[-1]) - 0.5) < 0.02  # exactly 2 / pi * arctan(2 / scale)
