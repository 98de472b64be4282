import numpy as np
import pytest

from experiments.benchmarks.suite import accuracy, large, posteriordb
from tests.support import SHARED, needs_shared, slow_except

SEEDS = range(3)
FAMILY = 2 * 100 * len(SEEDS)  # a mean and a standard deviation for each of the reference entries


@needs_shared
@pytest.mark.parametrize("name", slow_except(posteriordb.MODELS, "eight_schools", "garch", "kidiq", "sblrc"))
def test_the_defaults_match_the_reference(name):
    posterior = posteriordb.read(name, SHARED / "posteriordb")
    limit, reference = accuracy.compute_z_limit(FAMILY), posterior.reference
    for seed in SEEDS:
        result = posterior.sample(seed=seed)
        assert result.converged, result.problems
        assert result.dtype == ("float64" if name == "gp_pois_regr" else "float32")
        values = accuracy.compute_reported(posterior, result.draws)
        assert accuracy.compute_z_scores(values, reference).max() < limit
    assert (
        accuracy.compute_z_scores(reference.mean + 1.1 * (values - reference.mean), reference).max() > limit
    )


@pytest.mark.slow
def test_a_rotated_gaussian_with_condition_number_a_million_gets_a_dense_metric():
    posterior = large.gaussian(150)
    result = posterior.sample(seed=0)
    assert result.converged
    assert accuracy.check_draws(posterior, result.draws, posterior.reference)[1]
    assert np.mean(result.stats["n_steps"]) < 8
