import ast
import graphlib
import inspect

import fiac_jax as fj
from fiac_jax.algorithms.presets import PRESETS, declared
from tests.helpers import ROOT, run_python

FOLDERS = ("core", "networks", "critics", "algorithms", "results", "training", "auditing", "lesson")
LAYERS = ["fiac_envs", *(f"fiac_jax.{folder}" for folder in (*FOLDERS, "cli"))]


def test_imports_run_downwards_with_no_circle():
    imports = {}
    for depth, layer in enumerate(LAYERS):
        root = ROOT / "envs" if depth == 0 else ROOT
        paths = list((root / layer.replace(".", "/")).rglob("*.py"))
        assert paths
        for path in paths:
            names = imports[".".join(path.relative_to(root).with_suffix("").parts)] = set()
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.Import):
                    names |= {x.name for x in node.names}
                elif isinstance(node, ast.ImportFrom):
                    names |= {node.module, *(f"{node.module}.{x.name}" for x in node.names)}
            for name in (name for name in names if name.startswith("fiac")):
                assert name.startswith(tuple(LAYERS[: depth + 1])), f"{path} imports {name}"
    graphlib.TopologicalSorter(imports).prepare()  # It raises on a circle.


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in fj.__all__:
        assert getattr(fj, name).__doc__ and f"`{name}" in manual, name


def test_importing_leaves_jax_alone():
    code = """
        import sys, jax
        before = dict(jax.config.values)
        from fiac_jax import *
        fiac(), make_env("FrozenLake-v1")
        assert all(jax.config.values[name] == value for name, value in before.items())
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once the backend has started.
        print("gymnax" in sys.modules, jax.device_count())
    """
    assert run_python(code).split() == ["False", "3"]


def test_the_manuals_table_of_settings_is_the_declared_one():
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    for preset in PRESETS.values():
        for name, (default, doc) in declared(preset()).items():
            assert f"| `{name}` | {doc} |" in manual
            assert inspect.signature(preset).parameters[name].default == default
