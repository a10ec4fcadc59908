"""Stored measurements, each with the settings and the code that made it."""

import functools
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import fiac_envs
import fiac_jax as fj
from fiac_jax.results.descriptions import describe, describe_agent

RESULTS = Path(__file__).parent / "results"


@functools.cache
def code_version():
    """The release, a digest of the library's source, and JAX's version."""
    digest = hashlib.sha256()
    for package in (fiac_envs, fj):
        for path in sorted(Path(package.__file__).parent.rglob("*.py")):
            digest.update(path.read_text(encoding="utf-8").encode())
    return f"{version('fiac-jax')}+{digest.hexdigest()[:8]}, JAX {version('jax')}"


def is_stale(record):
    return record.get("code", code_version()) != code_version()


class Results:
    """Measurements by name, kept in a JSON file, so that a stopped benchmark resumes."""

    def __init__(self, name):
        self.path = RESULTS / f"{name}.json"
        self.entries = json.loads(self.path.read_text()) if self.path.exists() else {}
        self._reported = set()

    def get(self, key, measure, **given):
        """The record that `measure` returns. It is made again if anything `given` has changed."""
        given = {
            name: describe_agent(x) if isinstance(x, fj.Agent) else describe(x)
            for name, x in given.items()
        }
        if self.entries.get(key, {}).get("given") != given:
            print(f"measuring {key}", flush=True)
            self.entries[key] = {"code": code_version(), "given": given} | measure()
            self._write()
        record = self.entries[key]
        if is_stale(record) and record["code"] not in self._reported:
            self._reported.add(record["code"])
            print(
                f"† {self.path.name} holds results of other code ({record['code']}) than this "
                f"({code_version()}). Delete the file to measure them again."
            )
        return record

    def _write(self):
        lines = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in self.entries.items())
        self.path.parent.mkdir(exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        partial.replace(self.path)
