"""The coordinates in which an adaptation sees the chains."""

from typing import Any

from jaxmcmc.adaptation.mode_frames import ModeFrames
from jaxmcmc.adaptation.reparameterization.fit import convert_to_latent
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.protocols import AdaptationSummary, Snapshot


def select_transform(summary: AdaptationSummary, positions: Any) -> Any:
    """The map from latent to unconstrained coordinates, for chains at these unconstrained `positions`."""
    if summary.mixture:
        return ModeFrames.from_positions(summary.mixture, positions)
    return summary.transform or Reparameterization()


def convert_snapshot(summary: AdaptationSummary, snapshot: Snapshot) -> Snapshot:
    return convert_to_latent(select_transform(summary, snapshot.position), snapshot)
