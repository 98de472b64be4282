"""Write docs/api.md from the signatures and docstrings. Run: python -m tests.api_page"""

import inspect
import re

import jaxmcmc as jm
from jaxmcmc import testing
from jaxmcmc.checks import get_signature
from jaxmcmc.models import football, grid, hmm, ising
from tests.support import ROOT

HEAD = """# Reference

Every public name, with its signature and arguments. The [other pages](../README.md#manual) have examples.
`jm.constraints` is `numpyro.distributions.constraints`.
"""
MODULES = {
    jm: [name for name in jm.__all__ if name not in ("models", "random", "testing")],
    jm.random: ["categorical", "gamma", "log_gamma", "dirichlet", "beta"],
    testing: [
        "check_invariance",
        "Invariance",
        "step_from",
        "within_error",
        "mean_is",
        "follows",
        "counts_follow",
    ],
    football: football.__all__,
    hmm: hmm.__all__,
    grid: ["sample", "logdensity", "exact_marginals"],
    ising: ising.__all__,
}
METHODS = {
    jm.Result: ["summary", "estimates", "map", "to_arviz", "report"],
    jm.Sampler: ["from_numpyro", "from_pymc", "sample"],
    jm.Kernel: ["init_state", "take_step", "build_adaptation", "bind"],
    jm.Adaptation: ["init_state", "update_state", "finish_window", "get_params"],
    football.Matches: ["from_results", "select_played"],
    football.Backtest: ["compute_scores", "to_frame"],
    football.Prediction: ["likely_scores"],
}
RESULTS = (
    jm.Result,
    testing.Invariance,
    football.Prediction,
    football.Season,
    football.Backtest,
    hmm.Tagging,
    hmm.Simulation,
)


def format_entry(name, value):
    docstring = inspect.getdoc(value)
    signature = ""
    if value not in RESULTS and not (isinstance(value, type) and issubclass(value, BaseException)):
        parameters = [
            each.replace(annotation=each.empty)
            for each in get_signature(value).parameters.values()
            if each.name != "self" and not each.name.startswith("_")
        ]
        signature = str(inspect.Signature(parameters))
    block = re.search(r"(?m)^(?:Args|Attributes):\n((?:    .*\n?)+)", docstring)
    arguments = re.findall(r"(?m)^    (\S[^:]*): (.*(?:\n        .*)*)", block[1]) if block else []
    bullets = "\n".join(f"- `{argument}`: {' '.join(text.split())}" for argument, text in arguments)
    summary = " ".join(docstring.split("\n\n")[0].split())
    return (
        "\n\n".join(filter(None, [f"### {name}", signature and f"`{name}{signature}`", summary, bullets]))
        + "\n"
    )


def render_page():
    entries = [HEAD]
    for module, names in MODULES.items():
        entries.append(f"## {module.__name__}\n")
        for name in sorted(names, key=lambda name: (name[0].isupper(), name)):
            entries.append(format_entry(name, value := getattr(module, name)))
            entries += [
                format_entry(f"{name}.{each}", getattr(value, each)) for each in METHODS.get(value, [])
            ]
    return "\n".join(entries)


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(render_page(), encoding="utf-8")
