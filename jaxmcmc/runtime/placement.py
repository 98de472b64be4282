"""Put chains on the devices in tiles, and read or replace them from the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.adaptation.jitter import Jitter, apply_jitter
from jaxmcmc.keys import derive_key_data
from jaxmcmc.protocols import Snapshot, Transition
from jaxmcmc.runtime.chunk import Tile
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.draw_buffer import Views
from jaxmcmc.runtime.layout import Layout
from jaxmcmc.runtime.programs import get_programs
from jaxmcmc.trees import PyTree, concatenate_chains


class DeviceChains(NamedTuple):
    """Lists over tile groups. A group is the tiles that one call moves: one on each device."""

    tiles: list[Tile]
    snapshots: list[dict[str, Snapshot]]


class Placement:
    """Host leaves are shaped (..., chain)."""

    def __init__(
        self, transition: Transition, views: Views, seed: Any, layout: Layout, devices: Devices
    ) -> None:
        self.layout, self.devices, self.programs = layout, devices, get_programs(devices, layout)
        self.transition, self.views = devices.replicate((transition, views))
        self.tile_slices = layout.tiles
        self.group_count = -(-len(self.tile_slices) // devices.count)
        self._seed = seed
        self._streams: dict[int, list[Any]] = {}

    def start_chains(self, starts: PyTree, jitter: Jitter) -> DeviceChains:
        """`starts` has one chain if all share a start."""

        def start(jitter: Jitter) -> tuple[DeviceChains, np.ndarray]:
            chains = self._init_chains(starts, jitter, self.group_count)
            return chains, self.gather_logdensity(chains)

        chains = apply_jitter(jitter, self.layout.num_chains, start)
        if self.devices.count == 1:  # an uncommitted tile would make `advance` compile a second time
            return chains._replace(tiles=jax.device_put(chains.tiles, self.devices.members[0]))
        return chains

    def build_placeholders(self, starts: PyTree) -> tuple[Tile, dict[str, Snapshot]]:
        """Zeros shaped like a group on the device and its snapshots on the host, without compiling."""
        shapes = self.programs.init.eval_shape(*self._get_init_arguments(starts, self.build_jitter(), 0))
        tile, snapshots = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return self.devices.place([tile]), snapshots

    def build_jitter(self, redraws_discrete: bool = False) -> Jitter:
        """Without offsets."""
        return Jitter.from_offsets(np.zeros((self.transition.unconstrained_size, 1)), redraws_discrete)

    def get_streams(self, epoch: int) -> list[Any]:
        """For each group, the key data of this epoch followed by the index of each tile's first chain."""
        if epoch not in self._streams:
            key_data, size = derive_key_data(self._seed, epoch + 1)[-1], self.layout.tile_chains
            self._streams[epoch] = [
                self.devices.place_arguments(
                    [np.append(key_data, np.uint32(tile * size)) for tile in self.list_tiles(group)]
                )
                for group in range(self.group_count)
            ]
        return self._streams[epoch]

    def list_tiles(self, group: int) -> range:
        """The last group may be padded with tiles that hold no chain."""
        return range(group * self.devices.count, (group + 1) * self.devices.count)

    def slice_tile(self, tree: PyTree, tile: int) -> PyTree:
        """Copies of the last chain pad a tile; their draws are dropped."""
        columns = np.arange(self.layout.tile_chains) + tile * self.layout.tile_chains
        return jax.tree.map(lambda leaf: leaf.take(columns, axis=-1, mode="clip"), tree)

    def gather(self, chains: DeviceChains, select: Callable[[Tile], PyTree], indices: Any = None) -> PyTree:
        """Part of every tile: for all chains, or for those with the sorted `indices`."""
        if indices is None:
            return self._join_groups(list(map(select, chains.tiles)), self.layout.num_chains)
        tiles, columns = np.divmod(indices, self.layout.tile_chains)
        groups = sorted(set((tiles // self.devices.count).tolist()))
        parts = [part for group in groups for part in self.devices.collect(select(chains.tiles[group]))]
        by_tile = [columns[tiles == tile] for group in groups for tile in self.list_tiles(group)]

        def join_leaves(*leaves: np.ndarray) -> np.ndarray:
            return np.concatenate([leaf[..., own] for leaf, own in zip(leaves, by_tile, strict=True)], -1)

        return jax.tree.map(join_leaves, *parts)

    def gather_logdensity(self, chains: DeviceChains) -> np.ndarray:
        return self.gather(chains, lambda tile: tile.state.logdensity)

    def gather_positions(self, chains: DeviceChains, indices: Any = None) -> PyTree:
        return self.gather(chains, lambda tile: tile.state.position, indices)

    def gather_snapshots(self, chains: DeviceChains) -> dict[str, Snapshot]:
        return self._join_groups(chains.snapshots, self.layout.num_chains)

    def gather_monitored(self, chains: DeviceChains, indices: np.ndarray) -> tuple[np.ndarray, PyTree]:
        """The log density and the monitored values of the chains with the sorted `indices`."""

        def select(tile: Tile) -> PyTree:
            view, position = self.views.monitor, tile.state.position
            return tile.state.logdensity, self.programs.apply_view(view, position) if view else position

        return self.gather(chains, select, indices)

    def evaluate(
        self, positions: PyTree, offsets: np.ndarray | None = None
    ) -> tuple[np.ndarray, dict[str, Snapshot]]:
        """The log density and the snapshots at `positions`, plus any unconstrained `offsets`."""
        count = jax.tree.leaves(positions)[0].shape[-1]
        jitter = self.build_jitter() if offsets is None else Jitter.from_offsets(offsets)
        found = self._init_chains(
            positions, jitter, -(-count // (self.layout.tile_chains * self.devices.count))
        )
        return self._join_groups(
            [(tile.state.logdensity, own) for tile, own in zip(*found, strict=True)], count
        )

    def copy_chains(self, chains: DeviceChains, sources: np.ndarray) -> DeviceChains:
        """Chain k takes the state of chain `sources[k]`, and keeps its own random stream."""
        states = jax.tree.map(lambda leaf: leaf[..., sources], self.gather(chains, lambda tile: tile.state))
        tiles = [tile._replace(state=self._place_group(states, n)) for n, tile in enumerate(chains.tiles)]
        return chains._replace(tiles=tiles)

    def replace_leaves(self, chains: DeviceChains, leaves: list[np.ndarray]) -> DeviceChains:
        """The inverse of `gather(chains, jax.tree.leaves)`."""
        whole = jax.tree.unflatten(jax.tree.structure(chains.tiles[0]), leaves)
        return chains._replace(tiles=[self._place_group(whole, group) for group in range(self.group_count)])

    def _place_group(self, tree: PyTree, group: int) -> PyTree:
        return self.devices.place([self.slice_tile(tree, tile) for tile in self.list_tiles(group)])

    def _join_groups(self, groups: list[PyTree], count: int) -> PyTree:
        sent = list(map(self.devices.send, groups))
        parts = [part for group in sent for part in self.devices.receive(group)]
        return jax.tree.map(lambda leaf: leaf[..., :count], concatenate_chains(*parts))

    def _get_init_arguments(self, positions: PyTree, jitter: Jitter, group: int) -> tuple[PyTree, ...]:
        jitter = jitter._replace(
            offsets=jitter.offsets.astype(jax.dtypes.canonicalize_dtype(float), copy=False)
        )
        own = self.devices.place_arguments(
            [self.slice_tile((jitter, positions), tile) for tile in self.list_tiles(group)]
        )
        return self.transition, *own, self.get_streams(0)[group % self.group_count]

    def _init_chains(self, positions: PyTree, jitter: Jitter, group_count: int) -> DeviceChains:
        groups = [
            self.programs.init(*self._get_init_arguments(positions, jitter, n)) for n in range(group_count)
        ]
        return DeviceChains(*map(list, zip(*groups, strict=True)))
