"""What importing does, and which way imports run."""

import ast
import graphlib
import re
import subprocess
import sys

from tests.breakages import BREAKAGES
from tests.support import ROOT

IMPORT = """
import sys, warnings, jax
before = dict(jax.config.values), list(warnings.filters)
import jaxmcmc
assert (dict(jax.config.values), warnings.filters) == before
print(*sys.modules)
"""


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    loaded = subprocess.check_output([sys.executable, "-c", IMPORT], cwd=ROOT, text=True).split()
    assert not {"arviz", "arviz_stats", "matplotlib", "pandas", "scipy", "tqdm", "xarray"} & set(loaded)


AFTER_ARVIZ = """
import arviz, jaxmcmc as jm
positive = jm.constraints.positive
import numpyro
assert numpyro.distributions.distribution.constraints.positive is positive
"""


def test_numpyro_loads_once_after_arviz():
    assert subprocess.run([sys.executable, "-c", AFTER_ARVIZ], cwd=ROOT).returncode == 0


# A part may import only from itself and from parts before it.
LAYERS = """
    version advice trees jax_compat constants staging resources compile_cache files checks metric keys random
    population proposal batching callbacks cost_model fingerprint meshes program_cache tracing
    partial_evaluation dependence term_evaluation factorization trace_cache indexing transforms saturation
    supports target protocols adaptation kernels diagnostics precision model_info options mapping evidence
    report result runtime checkpoint sampling estimators bridges datasets sampler calibration testing models
    __init__ cli __main__
""".split()  # noqa: SIM905


def read_imports():
    """For each module, those of the package that it imports anywhere."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("jaxmcmc/**/*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                children = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {child if child in files else node.module for child in children}
            elif isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & files.keys()
    return graph


def test_imports_run_one_way():
    def layer(module):
        return LAYERS.index(f"{module}.__init__".split(".")[1])

    graph = read_imports()
    graphlib.TopologicalSorter(graph).prepare()  # a cycle raises
    assert [(name, used) for name in graph for used in graph[name] if layer(used) > layer(name)] == []


def test_only_one_module_imports_arviz():
    users = [
        path.name
        for path in ROOT.glob("jaxmcmc/**/*.py")
        if re.search(r"(import|from) arviz(_stats)?\b", path.read_text(encoding="utf-8"))
    ]
    assert users == ["arviz_compat.py"]


def test_every_breakage_still_applies():
    for (source, _), changes in BREAKAGES.items():
        text = (ROOT / "jaxmcmc" / source).read_text(encoding="utf-8")
        assert [name for name, (old, _) in changes.items() if old not in text] == []
