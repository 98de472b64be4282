"""The posteriors by name."""

from pathlib import Path

from experiments.benchmarks.suite import everyday, large, posteriordb
from experiments.benchmarks.suite.posterior import Posterior

FOOTBALL = "football"
GROUPS = {
    "posteriordb": tuple(posteriordb.MODELS),
    "everyday": everyday.MODELS,
    "large": tuple(large.MODELS),
    FOOTBALL: (FOOTBALL,),
}
GROUP_BY_NAME = {name: group for group, names in GROUPS.items() for name in names}
READERS = {"posteriordb": posteriordb.read, "everyday": everyday.read}  # of the groups that need a directory

type Directories = dict[str, str | None]  # by group


def load(name: str, directories: Directories) -> Posterior:
    if (group := GROUP_BY_NAME.get(name)) is None:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(GROUPS | GROUP_BY_NAME)}")
    if group not in READERS:
        return large.football_per_match() if name == FOOTBALL else large.MODELS[name]()
    if (directory := directories[group]) is None:
        raise ValueError(f"{name} needs its data: pass --{group} DIR")
    return READERS[group](name, Path(directory))
