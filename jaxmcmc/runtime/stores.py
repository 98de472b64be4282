"""The stores of a run's draws and warm-up draws, and the check that the run fits in them."""

from jaxmcmc.resources import require_memory
from jaxmcmc.runtime.job import Job
from jaxmcmc.runtime.layout import Layout
from jaxmcmc.runtime.storage import StorageBackend
from jaxmcmc.trees import count_bytes, count_entries

STORE_LESS = "Raise thin and lower num_draws, or store less with keep=f or keep=jm.Moments()."


class Stores:
    def __init__(self, job: Job, layout: Layout, backend: StorageBackend) -> None:
        """Raises if the run cannot fit."""
        options, num_chains = job.options, layout.num_chains
        self.backend, self._num_warmup, self._warmup_capacity = backend, options.num_warmup, 0
        self.warmup = self.draws = None
        needed = 0
        if options.keep_warmup:
            self.warmup = backend.create_store("warmup", (job.kept, None), layout)
            needed += self.warmup.bytes_per_draw * (options.num_warmup or 0)
        if not options.moments_only:
            self.draws = backend.create_store("draws", (job.kept, job.stats.describe_draw()), layout)
            # Beside target_ess, num_draws is a cap that the run may never reach.
            needed += self.draws.bytes_per_draw * ((options.target_ess is None and options.num_draws) or 4)
        advice = STORE_LESS + (" keep_warmup stores every warm-up state too." if self.warmup else "")
        backend.require_capacity(needed, f"The draws of {num_chains:,} chains", advice)

        per_draw = sum(store.bytes_per_draw for store in (self.warmup, self.draws) if store)
        per_chain = 3 * job.transition.replica_count * count_bytes(job.position) + 64 * (
            2 + len(job.stats.names)
        )
        per_chain += 64 * count_entries(job.kept) * options.moments_only
        needed = (
            backend.count_memory_bytes(needed, layout, per_draw)
            + num_chains * per_chain
            + layout.working_bytes
        )
        require_memory(needed, f"{num_chains:,} chains", "Lower num_chains.")

    def reserve_warmup(self, step_count: int) -> None:
        if (store := self.warmup) and step_count > self._warmup_capacity:
            needed = (step_count - store.num_draws) * store.bytes_per_draw
            self.backend.require_capacity(needed, "keep_warmup", f"Set num_warmup. {STORE_LESS}")
            store.reserve(step_count, spare_up_to=self._num_warmup or 2 * step_count)
            self._warmup_capacity = step_count
