"""The numbered saves in a checkpoint folder."""

import warnings
from pathlib import Path

from fiac_jax.training import storage
from fiac_jax.training.storage import DamagedError, Saved

_PATTERN = "step_" + "[0-9]" * 19


def save_path(folder: Path, steps: int) -> Path:
    return folder / f"step_{steps:019d}"


def complete_saves(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(folder.glob(_PATTERN), reverse=True)


def unfinished_saves(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_PATTERN}.orbax-checkpoint-tmp*"))


def read_newest(folder: Path) -> tuple[Saved | None, list[Path]]:
    """The newest save that is whole, if the folder has saves, and the damaged ones after it."""
    damaged: dict[Path, DamagedError] = {}
    for path in complete_saves(folder):
        try:
            saved = storage.read(path, "run")
        except DamagedError as error:
            damaged[path] = error
            continue
        for problem in damaged.values():
            warnings.warn(f"falling back to {path.name}, because {problem}", stacklevel=2)
        return saved, list(damaged)
    if damaged:
        raise next(iter(damaged.values()))
    return None, []
