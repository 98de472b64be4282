"""The functions of `chunk`, compiled for a run's devices."""

from functools import cache
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxmcmc.program_cache import BoundedJit
from jaxmcmc.runtime import chunk
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.layout import Layout

CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # improves cache locality
    # By default XLA passes sums to YNNPACK, together with the arithmetic that it could have fused.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# With WHILE a loop runs inside a CUDA graph. Otherwise the host reads its condition at every iteration.
GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"
}


class Programs(NamedTuple):
    init: Any
    advance: Any
    apply_view: Any
    take_rows: Any


def get_programs(devices: Devices, layout: Layout) -> Programs:
    return _build_programs(
        devices, layout.num_threads * devices.count > devices.num_hosts, layout.skip_optimization
    )


@cache
def get_compiler_options(platform: str, disable_intra_op_threads: bool) -> dict[str, Any]:
    """XLA options that affect only speed, or none if XLA rejects them.

    `disable_intra_op_threads` is for callers that already use every core.
    """
    options = dict({"cpu": CPU_OPTIONS, "gpu": GPU_OPTIONS}.get(platform, {}))
    if platform == "cpu" and disable_intra_op_threads:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    try:
        probe = BoundedJit((lambda x: x) if platform == "cpu" else _run_probe_loop, compiler_options=options)
        probe(2).block_until_ready()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


@cache
def _build_programs(devices: Devices, disable_intra_op_threads: bool, skip_optimization: bool) -> Programs:
    options = get_compiler_options(devices.members[0].platform, disable_intra_op_threads)
    # `chunk.init_tile` runs only a few times.
    init_options = {"xla_backend_optimization_level": 0} if skip_optimization and options else {}
    return Programs(
        BoundedJit(devices.shard_function(chunk.init_tile, 1), compiler_options=options | init_options),
        BoundedJit(
            devices.shard_function(chunk.advance_tile, 3),
            static_argnames="shapes",
            donate_argnames="buffer",
            compiler_options=options,
        ),
        BoundedJit(devices.shard_function(chunk.apply_view, 1)),
        BoundedJit(devices.shard_function(chunk.take_rows, 0), static_argnames="rows"),
    )


def _run_probe_loop(steps: jax.Array) -> jax.Array:
    return lax.fori_loop(0, steps, lambda _, total: 2 * total, steps)
