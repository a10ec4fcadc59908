import ast

import fiac_jax as fj
from tests.helpers import ROOT, run_python

LAYERS = [
    "fiac_envs",
    *(f"fiac_jax.{x}" for x in ("core", "agents", "training", "analysis", "cli")),
]


def test_imports_run_one_way():
    for depth, layer in enumerate(LAYERS):
        folder = ROOT / ("envs/fiac_envs" if depth == 0 else layer.replace(".", "/"))
        paths = list(folder.glob("*.py"))
        assert paths
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                names = [x.name for x in node.names] if isinstance(node, ast.Import) else []
                names += [node.module] if isinstance(node, ast.ImportFrom) else []
                for name in (name for name in names if name.startswith("fiac")):
                    assert name.startswith(tuple(LAYERS[: depth + 1])), f"{path} imports {name}"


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
