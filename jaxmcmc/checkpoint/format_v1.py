"""The reader of checkpoint format 1, which jaxmcmc 0.1 wrote. docs/checkpoints.md specifies the format.

This module is frozen. It imports nothing from the package, so no refactoring can make a stored run
unreadable.
"""

import itertools
import json
import math
import zipfile
import zlib
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np

STATE_FILE, INDEX_MEMBER = "state.npz", "index.json"
READ_BUFFER_BYTES = 2**22
RESTORE_ADVICE = "Restore it from a copy, or start again in an empty directory."
# The value of identity["keep"] for a run whose draws are its positions.
NO_KEEP_DIGEST = "48f88eae979493afd3ce29e1ae8659bf2b3803c6351578bcc95e5a66ab5b6dc7"


class StoredRun(NamedTuple):
    attributes: dict[str, Any]  # by the names of the documented attributes of `Result`
    verdict: dict[str, list[str]] | None  # "failures" and "notes"; None if the run is unfinished
    # Under `Moments`: batch means (batch, entry, chain), batch lengths, and each entry's variance.
    batches: tuple[np.ndarray, np.ndarray, np.ndarray] | None
    damaged_files: list[str]  # a description of each; its array is absent from `attributes`


def read_run(directory: Path) -> StoredRun:
    """Verify every file in `directory`, and memory-map the intact draws."""
    state = read_state(directory / STATE_FILE)
    run = build_run(directory, state)
    if state["identity"]["keep"] == NO_KEEP_DIGEST:  # otherwise the position's structure was not recorded
        leaves = state["run"]["driver"]["tiles"]["leaves"]
        run.attributes["last_positions"] = build_positions(state["description"]["draw"], leaves)
    return run


def build_run(directory: Path, state: dict[str, Any]) -> StoredRun:
    description, identity, records = state["description"], state["identity"], state["run"]["records"]
    damaged_files: list[str] = []

    def map_files(prefix: str, *specs: Any) -> list[Any]:
        record, indices = records[prefix], itertools.count()

        def map_leaf(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
            index, shape = next(indices), (record["num_draws"], *shape, identity["num_chains"])
            path = directory / f"{prefix}.{index}.npy"
            try:
                return np.moveaxis(map_draw_file(path, shape, dtype, record["checksums"][index]), -1, 0)
            except ValueError as error:
                damaged_files.append(f"The file of {description['files'][index]!r} is unreadable: {error}")
                return None

        return [build_tree(spec, map_leaf) for spec in specs]

    one_draw, draws, batches = build_tree(description["draw"], jax.ShapeDtypeStruct), None, None
    if records["draws"]:
        num_draws = records["draws"]["num_draws"]
        draws, stats = map_files("draws", description["draw"], description["stats"])
        one_draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), draws)
    else:
        num_draws = int(records["moments"]["counts"].min())
        *rows, logdensity = _compute_chain_means(records["watch"]["stats"])
        named_rows = zip(description["stat_rows"], rows, strict=True)
        stats = {name.replace(":", "_", 1): row for name, row in named_rows if not name.startswith("_")}
        stats |= {"lp": logdensity} if description["has_logdensity"] else {}
        batches = _compute_batches(records["moments"]) if num_draws else None
    attributes = {
        "draws": draws,
        "warmup_draws": map_files("warmup", description["draw"])[0] if records["warmup"] else None,
        "stats": {name: values for name, values in stats.items() if values is not None},
        "seed": decode_seed(description["seed"]),
        **{name: identity[name] for name in ("dtype", "num_chains", "thin")},
        "num_warmup": state["run"]["driver"]["steps"] - num_draws * identity["thin"],
        "num_draws": num_draws,
        "one_draw": one_draw,
        "coords": {name: decode_labels(labels) for name, labels in description["coords"].items()},
        "dims": description["dims"],
    }
    return StoredRun(attributes, state["verdict"], batches, damaged_files)


def read_state(path: Path) -> dict[str, Any]:
    advice = f"{RESTORE_ADVICE} np.load reads any draws.N.npy beside it, shaped (draw, ..., chain)."
    with report_damage(path, f". {advice}"):
        return read_archive(path)


def read_archive(file: Path | IO[bytes]) -> dict[str, Any]:
    """The index with its arrays. A `$record` stays a dict."""
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() is not None:
            raise ValueError("a checksum does not match")

        def decode_object(item: dict[str, Any]) -> Any:
            if not isinstance(name := item.get("$array", item.get("$scalar")), str):
                return item
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            array = array.view(item.get("dtype", array.dtype))
            return array if "$array" in item else array[()]

        return dict(json.loads(archive.read(INDEX_MEMBER), object_hook=decode_object))


def map_draw_file(path: Path, shape: tuple[int, ...], dtype: np.dtype, checksum: int) -> np.ndarray:
    """Verify and map the first `shape[0]` draws. The file may hold more, made after the last save."""
    if 0 in shape:
        return np.empty(shape, dtype)
    with report_damage(path), path.open("rb") as file:
        np.lib.format.read_magic(file)
        stored_shape, *layout = np.lib.format.read_array_header_1_0(file)
        if (stored_shape[1:], layout) != (shape[1:], [False, np.dtype(dtype.str)]):
            raise ValueError("its header has another shape or dtype")
        offset, actual_checksum = file.tell(), 0
        while (remaining := offset + math.prod(shape) * dtype.itemsize - file.tell()) > 0:
            if not (buffer := file.read(min(remaining, READ_BUFFER_BYTES))):
                raise ValueError("it is truncated")
            actual_checksum = zlib.crc32(buffer, actual_checksum)
        if actual_checksum != checksum:
            raise ValueError("its checksum does not match")
    return np.asarray(np.memmap(path, dtype, "r", offset, shape))


@contextmanager
def report_damage(path: Path, suffix: str = "") -> Iterator[None]:
    """Turn any failure to parse `path` into a `ValueError` that names it."""
    try:
        yield
    except PermissionError, MemoryError:
        raise
    except Exception as error:  # zipfile, json and NumPy raise a dozen exception types
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise ValueError(f"{path} is damaged ({cause}){suffix}") from None


def decode_seed(encoded: Any) -> Any:
    if isinstance(encoded, dict):
        return jax.random.wrap_key_data(encoded["key"], impl=encoded["impl"])
    return encoded


def decode_labels(labels: np.ndarray) -> list[Any]:
    kind = labels.dtype.kind  # Python's datetime and timedelta have microsecond resolution
    return list((labels.astype(f"{kind}8[us]") if kind in "mM" else labels).tolist())


def build_positions(spec: Any, chain_leaves: list[np.ndarray]) -> Any:
    """Leaves (chain, ...), from those of the chains' state, (..., chain), which begin with the position's."""
    return fill_tree(spec, (np.moveaxis(leaf, -1, 0) for leaf in chain_leaves))


def fill_tree(spec: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return build_tree(spec, lambda shape, dtype: next(remaining))


def build_tree(spec: Any, build_leaf: Callable[[tuple[int, ...], np.dtype], Any]) -> Any:
    """Leaves are built in file order. A user's pytree class becomes an `OrderedDict` of its fields."""
    if spec is None:
        return None
    if "shape" in spec:
        return build_leaf(tuple(spec["shape"]), np.dtype(spec["dtype"]))
    kind, items = spec["type"], [build_tree(item, build_leaf) for item in spec["items"]]
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    if kind == "namedtuple":
        return _build_namedtuple(spec["name"], tuple(spec["keys"]), *items)
    return (dict if kind == "dict" else OrderedDict)(zip(spec["keys"], items, strict=True))


def _build_namedtuple(name: str, fields: tuple[str, ...], *items: Any) -> Any:
    return _get_namedtuple_type(name, fields)(*items)


@cache
def _get_namedtuple_type(name: str, fields: tuple[str, ...]) -> Any:
    """pickle cannot import a class that is made at run time, so its instances pickle their definition."""
    tuple_type: Any = namedtuple(name, fields, rename=True)  # type: ignore[misc]

    def reduce_instance(instance: Any) -> tuple[Any, ...]:
        return _build_namedtuple, (name, fields, *instance)

    return type(name, (tuple_type,), {"__slots__": (), "__reduce__": reduce_instance})


@np.errstate(all="ignore")
def _compute_chain_means(moments: dict[str, Any]) -> np.ndarray:
    return np.asarray(moments["origin"] + moments["sums"][0] / moments["counts"])


@np.errstate(all="ignore")
def _compute_batches(moments: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`sums[k]` is each chain's sum of (x - origin)^(k + 1). A mark holds the sums at the end of a batch."""
    counts, origin, sums, marks = (moments[name] for name in ("counts", "origin", "sums", "marks"))
    shift = origin - origin[:, :1]  # so that a constant has a variance of exactly 0
    shift -= (sums[0] + shift * counts).sum(axis=-1, keepdims=True) / counts.sum()
    squares = (sums[1] + shift * (2 * sums[0] + shift * counts)).sum(axis=-1)
    variance = np.maximum(squares, 0) / np.float64(counts.sum() - 1)
    if not marks or counts.min() < counts.max():
        started = counts > 0
        return _compute_chain_means(moments)[None][..., started], counts[started].mean()[None], variance
    previous_end, last_end = [0, 0, *(end for end, _ in marks)][-2:]
    if (remainder := counts[0] - last_end) > 0:  # under half a batch, it joins the last batch
        marks = [*(marks[:-1] if 2 * remainder < last_end - previous_end else marks), (counts[0], sums)]
    lengths = np.diff([end for end, _ in marks], prepend=0)
    batch_sums = np.diff([cumulative[0] for _, cumulative in marks], axis=0, prepend=0)
    return origin + batch_sums / lengths[:, None, None], lengths, variance
