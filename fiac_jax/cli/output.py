"""Where and how the commands write: folders, tables, CSV and JSON."""

import dataclasses
import itertools
import json
import math
import platform
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.training.progress import PatientConsole

FORMATS = ("png", "pdf", "svg")
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnax", "gymnasium")
_SUITES = ("brax", "craftax", "jumanji", "navix", "playground")


class Output:
    """A folder for results. Earlier results in it are refused at once, unless `overwrite`."""

    def __init__(
        self,
        command: str,
        files: Sequence[str],
        folder: Path | None,
        overwrite: bool,
        formats: Sequence[str],
    ) -> None:
        """A name in `files` with no suffix is a figure's, which is written in all `formats`."""
        self._formats, self._about = formats, f"{command}_command.json"
        self.record: dict[str, Any] = {}  # what made the results
        files = [
            name + suffix
            for name in (*files, self._about)
            for suffix in ([""] if "." in name else [f".{x}" for x in FORMATS])
        ]
        self._folder = folder and checks.folder("--out", folder)
        self._command, self._files = command, files
        self._written: list[str] = []
        wanted = (self._folder or Path("results")).absolute()
        if self._folder and not overwrite:
            for path in (self._folder / name for name in files):
                if path.exists():
                    raise InputError(
                        f"{path} exists: pass --overwrite to replace it, or another --out"
                    )
        nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise OSError(f"cannot write in {wanted}: {error.strerror}") from error

    def path(self, name: str) -> Path:
        """Where to write `name`. The folder is made now, so a refused command leaves nothing."""
        self._written.append(name)
        return self._made_folder() / name

    def write_json(self, name: str, value: Any) -> None:
        text = json.dumps(_plain(value), indent=1, ensure_ascii=False)
        self.path(name).write_text(text + "\n", encoding="utf-8")

    def write_csv(self, name: str, frame: Any) -> None:
        frame.map(_as_text).to_csv(self.path(name), index=False)

    def write_figure(self, name: str, figure: Any) -> None:
        for suffix in self._formats:
            figure.savefig(self.path(f"{name}.{suffix}"))

    def finish(self) -> None:
        """Remove any earlier result that this call did not replace, and say what it wrote."""
        self.write_json(self._about, self.record | {"versions": _versions()})
        for name in set(self._files) - set(self._written):
            (self._made_folder() / name).unlink(missing_ok=True)
        say(f"Wrote {', '.join(self._written)} in {self._folder}")

    def _made_folder(self) -> Path:
        if self._folder is None:
            self._folder = _new_folder(self._command)
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder


def say(text: Any, wrap: bool = True) -> None:
    _console().print(text, soft_wrap=not wrap)


def show_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], justify: Any = "right"
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for i, name in enumerate(header):
        table.add_column(name, justify=justify if i else "left")
    for row in rows:
        table.add_row(*map(cell, row))
    say(title)
    _console(width=1000).print(table)  # At its own width, so that no number is broken.


def cell(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "[" + ", ".join(f"{x:z.3f}" for x in value) + "]"
    if isinstance(value, float):
        return "–" if math.isnan(value) else f"{value:z.4g}"
    return "–" if value is None else str(value)


def _versions() -> dict[str, str]:
    names = ("fiac-jax", *_PACKAGES, *_SUITES)
    found = {name: x.version for name in names for x in distributions(name=name)}
    return found | {"python": platform.python_version()}


def _console(width: int | None = None) -> Console:
    return PatientConsole(markup=False, highlight=False, emoji=False, width=width)


def _new_folder(command: str) -> Path:
    for number in itertools.count(1):
        try:
            (folder := Path("results", f"{command}-{number}")).mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, Path):
        value = str(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
