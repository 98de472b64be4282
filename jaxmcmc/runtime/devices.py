"""The devices of a run, on this host and on any others, and the transfer of arrays to and from them.

A call advances one tile on each device. With several devices, its arrays have a leading axis that is sharded.
"""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmcmc.resources import count_cores
from jaxmcmc.trees import PyTree

BY_TILE, SHARED = PartitionSpec("tile"), PartitionSpec()
MESSAGE_BYTES = 2**12  # of a JSON value that hosts exchange
MAX_ERROR_LENGTH = 600  # characters; at six bytes for each escaped one, it fits `MESSAGE_BYTES`
MIN_PINNED_BYTES = 2**16


class Hardware(NamedTuple):
    """What the layout needs to know of the devices."""

    on_cpu: bool
    num_devices: int
    num_threads: int  # that make calls independently
    device_bytes: float  # of one accelerator's memory

    @property
    def worker_count(self) -> int:
        """The number of tiles that advance concurrently."""
        return self.num_devices * self.num_threads


@dataclass(frozen=True)
class Devices:
    members: tuple[Any, ...]

    @classmethod
    def find_available(cls) -> Devices:
        """Every device of every host, unless `jax.default_device` names one."""
        default = jax.default_device.value
        return cls(tuple(jax.devices(default)) if isinstance(default, str | None) else (default,))

    def limit_count(self, count: int) -> Devices:
        """Every host must take part in every call, so only a single-host run can omit devices."""
        return Devices(self.members[:count]) if self.num_hosts == 1 else self

    @property
    def count(self) -> int:
        return len(self.members)

    @cached_property
    def num_hosts(self) -> int:
        return len({device.process_index for device in self.members})

    @property
    def is_first_host(self) -> bool:
        return bool(self.members[0].process_index == jax.process_index())

    @property
    def on_cpu(self) -> bool:
        return bool(self.members[0].platform == "cpu")

    def describe_hardware(self) -> Hardware:
        limits = [
            (device.memory_stats() or {}).get("bytes_limit", np.inf) for _, device in self._local_members
        ]
        threads = count_cores() if self.on_cpu and self.count == 1 else 1
        return Hardware(self.on_cpu, self.count, threads, min(self.gather_from_hosts(min(limits))))

    def shard_function(self, function: Callable[..., PyTree], num_shared: int) -> Callable[..., PyTree]:
        """Map a function of one tile over all devices. Its first `num_shared` arguments are replicated."""
        if self.count == 1:
            return function

        @wraps(function)
        def call_sharded(*args: PyTree, **static: Any) -> PyTree:
            def call_on_shard(shared: tuple, per_tile: tuple) -> PyTree:
                results = function(*shared, *jax.tree.map(lambda leaf: leaf[0], per_tile), **static)
                return jax.tree.map(lambda leaf: leaf[None], results)

            mapped = jax.shard_map(
                call_on_shard, mesh=self._mesh, in_specs=(SHARED, BY_TILE), out_specs=BY_TILE, check_vma=False
            )
            return mapped(args[:num_shared], args[num_shared:])

        return call_sharded

    def replicate(self, tree: PyTree) -> PyTree:
        if self.count == 1:
            return jax.device_put(tree, self.members[0])
        sharding = NamedSharding(self._mesh, SHARED)

        def replicate_leaf(leaf: Any) -> jax.Array:
            copies = [jax.device_put(leaf, device) for _, device in self._local_members]
            return jax.make_array_from_single_device_arrays(np.shape(leaf), sharding, copies)

        return jax.tree.map(replicate_leaf, tree)

    def place(self, trees: list[PyTree]) -> PyTree:
        """A copy of one NumPy tree on each device."""
        if self.count == 1:
            return jax.device_put(trees[0], self.members[0], may_alias=False)
        sharding = NamedSharding(self._mesh, BY_TILE)

        def place_leaves(*leaves: np.ndarray) -> jax.Array:
            shards = [
                jax.device_put(leaves[n][None], device, may_alias=False) for n, device in self._local_members
            ]
            return jax.make_array_from_single_device_arrays((self.count, *leaves[0].shape), sharding, shards)

        return jax.tree.map(place_leaves, *trees)

    def place_arguments(self, trees: list[PyTree]) -> PyTree:
        """Like `place`, for values that are only passed to calls. One CPU reads NumPy arrays faster."""
        return trees[0] if self.count == 1 and self.on_cpu else self.place(trees)

    def send(self, tree: PyTree) -> PyTree:
        """Start copying `tree` to every host, without blocking. `receive` takes what this returns."""
        if self.num_hosts > 1:
            return jax.copy_to_host_async(_build_all_gather(self._mesh)(tree))
        return tree if self.on_cpu else jax.tree.map(_start_host_copy, tree)

    def receive(self, sent: PyTree) -> list[PyTree]:
        """Each device's part, in NumPy."""
        if self.count == 1:
            return [jax.tree.map(np.asarray, sent)]

        def split_leaf(leaf: jax.Array) -> list[np.ndarray]:
            shards = sorted(leaf.addressable_shards, key=lambda shard: shard.index[0].start or 0)
            return [
                part
                for shard in shards[: 1 if self.num_hosts > 1 else None]
                for part in np.asarray(shard.data)
            ]

        leaves, structure = jax.tree.flatten(sent)
        by_leaf = list(map(split_leaf, leaves))
        return [
            jax.tree.unflatten(structure, [leaf[index] for leaf in by_leaf]) for index in range(self.count)
        ]

    def collect(self, tree: PyTree) -> list[PyTree]:
        return self.receive(self.send(tree))

    def gather_from_hosts(self, value: Any) -> list[Any]:
        """A small JSON value from every host. Decisions based on it are the same on all hosts."""
        if self.num_hosts == 1:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), np.uint8)
        return [json.loads(row.tobytes()) for row in process_allgather(message)]

    def resolve_seed(self, seed: Any) -> Any:
        """`seed`, or if that is None a random seed that is the same on every host."""
        random_seed = self.gather_from_hosts(secrets.randbits(63))[0]
        return random_seed if seed is None else seed

    @contextmanager
    def synchronize_hosts(self) -> Iterator[None]:
        """A barrier at the end of the block. If one host raises in it, all do."""
        try:
            yield
        except Exception as error:
            self.gather_from_hosts(str(error)[:MAX_ERROR_LENGTH])
            raise
        for host, message in enumerate(self.gather_from_hosts(None)):
            if message is not None:
                raise ValueError(f"On host {host}: {message}")

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.members), ("tile",))

    @cached_property
    def _local_members(self) -> list[tuple[int, Any]]:
        return [
            (n, device)
            for n, device in enumerate(self.members)
            if device.process_index == jax.process_index()
        ]


@cache
def _build_all_gather(mesh: Mesh) -> Callable[[PyTree], PyTree]:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, SHARED))


def _start_host_copy(leaf: jax.Array) -> jax.Array:
    """A copy into pinned memory is twenty times as fast, and NumPy then reads it in place."""
    if leaf.nbytes < MIN_PINNED_BYTES:
        return jax.copy_to_host_async(leaf)
    return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"))
