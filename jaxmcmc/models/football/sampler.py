"""Sample the football posterior."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxmcmc.diagnostics.diagnostic import Diagnostic
from jaxmcmc.kernels.random_walk import RandomWalk
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.models.football import model
from jaxmcmc.models.football.matches import Matches, require_matches
from jaxmcmc.models.football.model import FORMS, PRECISIONS, STRENGTHS, Form
from jaxmcmc.models.football.sections import build_sections
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.result import Result
from jaxmcmc.sampling import sample_model
from jaxmcmc.trees import PyTree

MIN_PINNED_WEIGHT = 0.1  # matches; with less, the pinned team does not fix the other strengths' offset


def sample(
    matches: Matches,
    form: str = "pinned",
    *,
    half_life: float | None = None,
    init: PyTree = None,
    **options: Any,
) -> Result:
    """Sample `home`, `tau_att`, `tau_def`, and every team's `att` and `def`.

    Args:
        matches: From `football.read`.
        form: `"pinned"` holds the first team at 0, and also draws `mu_att` and `mu_def`. `"centred"` has
            strengths that sum to zero and an `intercept`: use it to forecast. `"correlated"` adds the
            `slope` of defence on attack to the prior, which helps if the teams differ widely. `"paper"` has
            no intercept, and its `def` is higher for a worse defence.
        half_life: Weight each match's log likelihood by 2^(-age / half_life), where age is in days before the
            latest match. `None` weights all equally. `football.choose_half_life` finds a good value.
        init: A dict shaped like one draw. By default chains start at 0; with an adaptive kernel such as the
            default, they start around 0 with the precisions around 1.
        **options: Those of `jm.sample`.
    """
    require_matches(matches)
    if not isinstance(form, str) or form not in FORMS:
        raise ValueError(f"form must be one of {', '.join(map(repr, FORMS))}, but got {form!r}.")
    selected_form, data = FORMS[form], model.statistics(matches, half_life)
    if form == "pinned" and len(matches) and (data.at_home + data.elsewhere)[0].sum() < MIN_PINNED_WEIGHT:
        raise ValueError(
            f"the pinned form holds {matches.teams[0]} at 0, but that team has no "
            f"{'recent ' * bool(half_life)}results. Pass --form centred (in Python, form)."
        )
    logdensity, start, settings = configure_model(matches, selected_form, init, options)
    keep = settings.keep_function
    model_info = ModelInfo(
        labels=dict.fromkeys(STRENGTHS, matches.teams[1:]),
        keeps_position=not keep and not selected_form.sums_to_zero,
        coords={} if keep else {"team": matches.teams},
        dims={} if keep else {name: ["team"] for name in STRENGTHS},
    )
    result = sample_model(
        logdensity, start, data, settings.with_view(selected_form.expand_position), model_info
    )
    sections = partial(build_sections, matches=matches, half_life=half_life)
    return replace(
        result,
        diagnostics=result.diagnostics
        + [Diagnostic("disconnected_teams", "note", text) for text in matches.describe_disconnected_teams()],
        sections=None if keep or result.draws is None else sections,
    )


def configure_model(
    matches: Matches, form: Form, init: PyTree, options: dict[str, Any]
) -> tuple[Callable[..., Any], PyTree, Options]:
    """Return the log density, the initial position and the options."""
    settings, team_count = Options.from_keywords(options), len(matches.teams)
    if isinstance(settings.kernel, RandomWalk):
        scale = _reduce_team_values(settings.kernel.scale, team_count, FORMS["pinned"])
        settings = replace(settings, kernel=RandomWalk(scale))
    start = _build_initial_position(init, team_count, form)
    if settings.kernel.is_adaptive:
        from numpyro import distributions

        constraints = dict.fromkeys(PRECISIONS, distributions.constraints.nonnegative)
        settings = replace(settings, constraints=constraints | (settings.constraints or {}))
        start = start | dict.fromkeys(PRECISIONS, 1.0) if init is None else start
    return partial(form.logdensity, is_hosted=not np.all(matches.neutral)), start, settings


def _build_initial_position(init: PyTree, team_count: int, form: Form) -> PyTree:
    zeros: dict[str, Any] = {
        **dict.fromkeys(form.scalars, 0.0),
        **dict.fromkeys(STRENGTHS, np.zeros(team_count - 1)),
    }
    if init is None:
        return zeros
    per_chain = isinstance(init, PerChain)
    values = _reduce_team_values(init.tree if per_chain else init, team_count, form)
    shapes = (
        {name: np.shape(value)[per_chain:] for name, value in values.items()}
        if isinstance(values, dict)
        else None
    )
    if shapes != {name: np.shape(value) for name, value in zeros.items()}:
        raise ValueError(
            f"init must be a dict with a number for each of {', '.join(form.scalars)} and {team_count} "
            f"values for each of att and def, but got {shapes or type(values).__name__}."
        )
    values = {name: np.asarray(value, float) for name, value in values.items()}
    return PerChain(values) if per_chain else values


def _reduce_team_values(values: PyTree, team_count: int, form: Form) -> PyTree:
    """Convert `att` and `def` from one entry per team, as in the draws, to the sampled coordinates."""
    if not isinstance(values, dict):
        return values
    full_length = [name for name in STRENGTHS if np.shape(values.get(name, 0))[-1:] == (team_count,)]
    return {**values, **{name: form.reduce_strengths(np.asarray(values[name])) for name in full_length}}
