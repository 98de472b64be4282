"""What a result needs beside its numbers, as plain data: the shape of a draw, its labels and the seed."""

from typing import Any

from jaxmcmc.files.archives import encode_labels, encode_seed
from jaxmcmc.files.pytrees import describe_tree
from jaxmcmc.runtime.job import Job
from jaxmcmc.trees import flatten_with_names


def describe_job(job: Job) -> dict[str, Any]:
    stats = job.stats
    return {
        "seed": encode_seed(job.options.seed),
        "draw": describe_tree(job.kept),
        "position": describe_tree(job.position),
        "stats": describe_tree(stats.describe_draw()),
        "files": [*flatten_with_names(job.kept), *flatten_with_names(stats.describe_draw())],  # for messages
        "stat_rows": stats.names,
        "has_logdensity": stats.has_logdensity,
        "coords": {name: encode_labels(values) for name, values in job.model_info.coords.items()},
        "dims": {name: list(dims) for name, dims in job.model_info.dims.items()},
    }
