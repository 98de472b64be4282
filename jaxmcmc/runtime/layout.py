"""How a run's chains are split into tiles, and its steps into blocks and calls, to suit the devices."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from jaxmcmc.resources import format_bytes
from jaxmcmc.runtime.devices import Hardware
from jaxmcmc.tracing import Cost

# Budgets in array elements. On a CPU they keep a step in the L2 cache and a draw buffer in L3.
TILE_ELEMENTS = 2**17
NOISE_ELEMENTS = 2**16
BUFFER_ELEMENTS = 2**21
GROUP_ELEMENTS = 2**13
SYNC_ELEMENTS = 2**22, 2**25  # of all chains' draws that wait to be written to disk: preferred, and maximum
LOOP_ELEMENTS = 2**26  # the maximum size of a tile that is enlarged to amortise its loops
PRODUCT_ELEMENTS = 2**21  # the same, to amortise reading a matrix
MAX_SYNC_ROWS = 2**30  # draws; in effect no limit
MAX_SUMMED_STEPS = 2**18  # steps; a float32 sum over more would lose digits
# XLA unrolls a row of fewer chains, and then leaves a gradient's simplest operations unvectorised.
VECTOR_CHAINS, VECTOR_WIDTH = 64, 2**12  # chains, for arrays up to this many elements per chain

# Work, in the array elements of `Cost.work`.
CALL_WORK = 2**28  # about a tenth of a second, which bounds the latency of Ctrl-C and the progress bar
LOOP_WORK = 2**15  # of one iteration of a loop, over a tile
MIN_THREADED_WORK = 2**27  # a shorter run ends before a second thread has repaid its overhead
MIN_OPTIMIZED_WORK = 2**17  # of a step; below it, optimising the init program takes longer than it saves
STEP_WORK = 2**16  # the fixed cost of a step, for any number of chains
WARMUP_DRAWS = 25  # the cost of one chain's adaptive warm-up, in effective draws

ACCELERATOR_STEP_FACTOR = 2**9  # times `STEP_WORK`
ACCELERATOR_FACTOR = 32  # times a CPU's budgets, since a GPU needs few, large launches
ACCELERATOR_BUFFER_ELEMENTS, ACCELERATOR_GROUP_ELEMENTS = 2**23, 2**20
ACCELERATOR_CALL_WORK, ACCELERATOR_LAUNCH_WORK = 2**36, 2**23  # the second for each step and loop iteration
MIN_ACCELERATOR_CHAINS = 1024  # that adapt, if a step is so cheap that its time is that of the launches
ACCELERATOR_CHAINS, ACCELERATOR_ENTRIES = 2**16, 2**20  # the default maximum on each device
# For each element of a chain's state and of its widest array: float64, in a few live copies.
DEVICE_BYTES = 64


@dataclass(frozen=True)
class Layout:
    """Nothing here depends on the number of draws, so a longer run compiles nothing new."""

    num_chains: int
    tile_chains: int  # chains that one call advances on each device
    block_steps: int  # steps whose noise is generated at once
    call_steps: int  # the maximum steps in one call
    buffer_rows: int  # draws held on the device
    group_rows: int  # draws reduced at once
    sync_rows: int  # the maximum draws between synchronisation points
    skip_optimization: bool  # of the init program
    num_threads: int
    working_bytes: int  # approximate host memory in use during the calls

    def count_buffer_rows(self, thin: int) -> int:
        """Heavily thinned draws are transferred a few at a time, so that Ctrl-C loses little."""
        return min(self.buffer_rows, self.sync_rows, max(1, self.call_steps // thin))

    @property
    def tiles(self) -> list[slice]:
        starts = range(0, self.num_chains, self.tile_chains)
        return [slice(start, min(start + self.tile_chains, self.num_chains)) for start in starts]

    def get_saved_fields(self) -> dict[str, Any]:
        """The fields that affect rounding. A resumed run keeps them on any machine."""
        return {
            name: value
            for name, value in asdict(self).items()
            if name not in ("num_threads", "working_bytes")
        }


def compute_step_work(entries: int, step: Cost) -> int:
    """The work of one chain's transition: the user's functions, and each entry's noise and bookkeeping."""
    return step.work + 16 * entries


def choose_num_chains(hardware: Hardware, entries: int, step: Cost) -> int:
    """Enough chains to fill the vector units and to compare; fewer when a step is expensive."""
    budget = 2**20 if hardware.on_cpu else 2**28
    loop_chains = min(_count_loop_chains(step) * hardware.worker_count, 2**9 * budget // (step.work + 1))
    count = max(budget // compute_step_work(entries, step), loop_chains)
    if hardware.on_cpu:
        return _floor_power_of_two(count, 4, 256)
    count = min(
        count, max(ACCELERATOR_ENTRIES // (entries + 2), 256), _count_fitting_chains(hardware, entries, step)
    )
    return _floor_power_of_two(count, 4, ACCELERATOR_CHAINS) * hardware.num_devices


def choose_adaptive_num_chains(hardware: Hardware, entries: int, step: Cost, target_ess: float) -> int:
    """Balance the cost of warm-up, which each chain pays, against a step's fixed cost, which all share."""
    work, on_cpu = compute_step_work(entries, step), hardware.on_cpu
    fixed_work = (
        (STEP_WORK + 2**9 * step.loops) * hardware.worker_count * (1 if on_cpu else ACCELERATOR_STEP_FACTOR)
    )
    optimum = math.sqrt(target_ess / WARMUP_DRAWS * fixed_work / work)
    min_count = 64 if work <= 2**22 or not on_cpu else 16 if work <= 2**28 else 4
    if on_cpu and target_ess * work >= MIN_THREADED_WORK and step.width <= VECTOR_WIDTH:
        min_count = max(min_count, VECTOR_CHAINS * min(hardware.worker_count, 4))
    if not on_cpu and work * MIN_ACCELERATOR_CHAINS <= fixed_work:
        min_count = MIN_ACCELERATOR_CHAINS
    count = _floor_power_of_two(
        int(1.4 * min(optimum, target_ess / 32)), min_count, 1024 if on_cpu else 2**14
    )
    if on_cpu:
        return count
    return _floor_power_of_two(
        _count_fitting_chains(hardware, entries, step) * hardware.worker_count, 4, count
    )


def plan_layout(
    hardware: Hardware,
    num_chains: int,
    entries: int,
    step: Cost,
    keep: Cost,
    hmc_ess: float | None = None,
    disk_entries: int = 0,
) -> Layout:
    """The tile and block sizes can affect rounding, so they do not depend on `keep`.

    `hmc_ess` is the planned ESS of a run of HMC, which takes few steps and so needs a fast set-up.
    `disk_entries` counts the entries that one draw of one chain writes to disk.
    """
    on_cpu, threads = hardware.on_cpu, min(hardware.num_threads, num_chains)
    factor = 1 if on_cpu else ACCELERATOR_FACTOR
    if hmc_ess and max(hmc_ess, 64 * num_chains) * compute_step_work(entries, step) < MIN_THREADED_WORK:
        threads = 1
    worker_count = threads * hardware.num_devices
    max_tile = (
        _count_cached_chains(entries, step, bool(hmc_ess))
        if on_cpu
        else _count_fitting_chains(hardware, entries, step)
    )
    tile = _divide_up(num_chains, worker_count * _divide_up(num_chains, worker_count * max_tile))
    tile = 16 * _divide_up(tile, 16) if tile > 16 and threads > 1 else tile
    if (state_bytes := 16 * (entries + 4) * num_chains / hardware.num_devices) > hardware.device_bytes / 2:
        raise ValueError(
            f"{num_chains:,} chains would need {format_bytes(2 * state_bytes)} on each device, which has "
            f"{format_bytes(hardware.device_bytes)}. Lower num_chains."
        )

    if on_cpu:
        call_work, fixed_work = CALL_WORK, 256
        buffer_elements, group_elements = BUFFER_ELEMENTS, GROUP_ELEMENTS
    else:
        call_work, fixed_work = ACCELERATOR_CALL_WORK, ACCELERATOR_LAUNCH_WORK * (1 + step.loops)
        buffer_elements = int(min(ACCELERATOR_BUFFER_ELEMENTS, hardware.device_bytes / 4 / DEVICE_BYTES))
        group_elements = ACCELERATOR_GROUP_ELEMENTS
    call_steps = min(
        max(1, call_work // (tile * compute_step_work(entries, step) + fixed_work)), MAX_SUMMED_STEPS
    )
    row_elements = tile * (entries + 2 + keep.width)
    max_block_steps, max_rows = (1, 64) if hmc_ess else (1024, 2**16)
    buffer_rows = _floor_power_of_two(min(buffer_elements // row_elements, call_steps), 1, max_rows)
    return Layout(
        num_chains=num_chains,
        tile_chains=tile,
        block_steps=_floor_power_of_two(
            factor * NOISE_ELEMENTS // (tile * (entries + 1)), 1, max_block_steps
        ),
        call_steps=call_steps,
        buffer_rows=buffer_rows,
        group_rows=_floor_power_of_two(group_elements // row_elements, 1, min(buffer_rows, 1024)),
        sync_rows=_count_sync_rows(buffer_rows, num_chains * disk_entries, on_cpu),
        skip_optimization=bool(on_cpu and hmc_ess and step.work < MIN_OPTIMIZED_WORK),
        num_threads=threads,
        working_bytes=on_cpu * 16 * worker_count * tile * (entries + step.width),
    )


def _count_sync_rows(buffer_rows: int, disk_elements: int, on_cpu: bool) -> int:
    """An accelerator overlaps copies with steps only between sync points, so it gets several buffers."""
    if not disk_elements:
        return MAX_SYNC_ROWS
    preferred, maximum = (budget * (1 if on_cpu else 8) // disk_elements for budget in SYNC_ELEMENTS)
    return max(1, min(max(preferred, buffer_rows * (1 if on_cpu else 4)), maximum))


def _count_cached_chains(entries: int, step: Cost, is_hmc: bool) -> int:
    """The maximum tile size on a CPU."""
    min_count = 32 if step.width <= 2**16 else 1  # rows this long fill the vector units by themselves
    if is_hmc and step.width <= VECTOR_WIDTH:
        min_count = VECTOR_CHAINS
    if step.products > step.work // 16:  # but a matrix should be read once for many chains
        min_count = max(min_count, _floor_power_of_two(PRODUCT_ELEMENTS // step.width, 1, 32))
    return max(
        _floor_power_of_two(TILE_ELEMENTS // (4 * entries + step.width), min_count, 1024),
        _count_loop_chains(step),
    )


def _count_fitting_chains(hardware: Hardware, entries: int, step: Cost) -> int:
    """The maximum tile size on an accelerator."""
    return int(min(max(1, hardware.device_bytes / DEVICE_BYTES / (entries + step.width)), 2**24))


def _count_loop_chains(step: Cost) -> int:
    """Enough chains to fill the vector units inside a long loop, and to share its iterations' fixed cost."""
    if step.loops < 16:
        return 1
    count = _floor_power_of_two(LOOP_WORK * step.loops // step.work, 128, 1024)
    return min(count, _floor_power_of_two(LOOP_ELEMENTS // step.width, 1, 1024))


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _floor_power_of_two(limit: int, minimum: int, maximum: int) -> int:
    return min(max(1 << max(limit.bit_length() - 1, 0), minimum), maximum)
