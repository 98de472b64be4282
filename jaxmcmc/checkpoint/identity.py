"""The identity of a call. A checkpoint resumes only under a call with the same identity."""

import hashlib
import re
from typing import Any

import jax
import numpy as np

from jaxmcmc.keys import derive_key_data
from jaxmcmc.runtime.job import Job
from jaxmcmc.supports import get_constraints
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, flatten_with_names, uses_float64
from jaxmcmc.version import VERSION

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
SETTINGS = ("num_chains", "num_warmup", "thin", "keep_warmup", "moments", "dtype")
# Each depends on those before it, so only the first that differs is reported.
PROGRAMS = {
    "init": "init",
    "constraints": "constraints",
    "model": "the model (logdensity, or an array that it reads)",
    "transition": "the kernel's settings or functions",
    "keep": "keep",
}


def identify_call(job: Job, num_chains: int) -> dict[str, Any]:
    options, target = job.options, job.target
    return {
        "versions": {"jax": jax.__version__, "jaxmcmc": VERSION},
        "num_chains": num_chains,
        "num_warmup": options.num_warmup,
        "thin": options.thin,
        "keep_warmup": bool(options.keep_warmup),
        "moments": options.moments_only,
        "dtype": "float64" if uses_float64() else "float32",
        "seed": compute_digest(derive_key_data(options.seed, 2)),
        "replicas": job.transition.replica_count,
        "kernel": type(options.kernel).__name__,
        "data": {
            name: compute_digest(leaf) for name, leaf in flatten_with_names(job.original_data, "data").items()
        },
        "init": compute_digest((job.original_starts, job.shares_start)),
        "constraints": compute_digest(get_constraints(target.supports)),
        "model": compute_digest(job.density),
        "transition": compute_digest((job.transition, _describe_adaptations(job))),
        "keep": compute_digest(job.views),
    }


def _describe_adaptations(job: Job) -> list[Any]:
    """Their classes and attributes, which the traced transition does not hold."""
    adaptations = (part.adaptation for part in job.transition.adaptive_parts.values())
    return [(type(adaptation).__name__, getattr(adaptation, "__dict__", {})) for adaptation in adaptations]


def list_differences(saved: dict[str, Any], current: dict[str, Any], seeds: tuple[Any, Any]) -> list[str]:
    display_names = {"moments": "keep=jm.Moments"}
    differences = [
        f"{display_names.get(name, name)} ({saved[name]} there, {current[name]} here)"
        for name in (*SETTINGS, "kernel")
        if saved[name] != current[name]
    ]
    if saved["seed"] != current["seed"]:
        differences.append("seed ({} there, {} here)".format(*seeds) if isinstance(seeds[0], int) else "seed")
    if names := sorted({name for name, _ in saved["data"].items() ^ current["data"].items()}):
        return [*differences, "data" if names == ["data"] else f"data ({', '.join(names[:5])})"]
    changed = next((name for name in PROGRAMS if saved[name] != current[name]), None)
    is_explained = saved["dtype"] != current["dtype"] or (
        saved["kernel"] != current["kernel"] and changed == "transition"
    )
    if changed is None or is_explained:
        return differences
    cause = PROGRAMS[changed]
    if changed != "init" and saved["versions"] != current["versions"]:
        versions = " and ".join(f"{name} {number}" for name, number in saved["versions"].items())
        cause += f", perhaps only because it was traced by {versions}"
    return [*differences, cause]


def compute_digest(tree: PyTree) -> str:
    """A SHA-256 of the arrays and traced operations, which is the same in every process."""
    digest = hashlib.sha256()

    def update_digest(value: Any) -> None:
        if isinstance(value, Traced):
            value = value.program.fingerprint, value.program.out_structure, tuple(value.captured)
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            value = array.dtype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if isinstance(value, tuple):
            digest.update(b"(%d" % len(value))
            for item in value:
                update_digest(item)
        else:
            is_raw = isinstance(value, bytes | memoryview)
            digest.update(value if is_raw else ADDRESS.sub("", repr(value)).encode())

    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Traced))
    update_digest((structure, *leaves))
    return digest.hexdigest()
