"""The saved form of runs and policies: arrays and JSON in an Orbax folder, and never pickle."""

import contextlib
import errno
import json
import logging
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.results import format_1, format_2

FORMAT_VERSION = 4
# Each leads to the next format. What needs the task is left to `training.restoring`.
_MIGRATIONS = (format_1.migrate, format_2.migrate)
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class DamagedError(InputError):
    """A saved folder is incomplete, or no longer holds what was written."""


class Saved(NamedTuple):
    kind: str  # "run" or "policy"
    settings: dict[str, Any]  # JSON
    arrays: dict[str, np.ndarray]
    written_in: int = FORMAT_VERSION  # the format; what is read has been migrated


def write(path: Path, saved: Saved) -> None:
    """Create the folder `path`, all at once or not at all. Every process must call this."""
    header = {
        "format": FORMAT_VERSION,
        "kind": saved.kind,
        "checksum": checksum_of(saved.settings, saved.arrays),
        "settings": saved.settings,
    }
    try:
        with _orbax() as ocp:
            ocp.save(path.resolve(), saved.arrays, custom_metadata=header)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise OSError(
            f"could not save {path}, and nothing saved earlier was touched: "
            f"{_system_error(error) or checks.short(error, 200)}"
        ) from error


def read(path: Path, kind: str) -> Saved:
    """Read a folder made by `write`, and check that it is whole. It waits for no other process."""
    if not path.is_dir():
        raise InputError(f"there is no saved {kind} at {path}")
    try:
        with _orbax() as ocp, _alone(ocp):
            header: Any = ocp.metadata(path.resolve()).custom_metadata
            version, found, settings = header["format"], header["kind"], header["settings"]
            arrays: Any = ocp.load(path.resolve())
    except MemoryError:
        raise
    except Exception as error:  # Orbax has no one error for a damaged file.
        if cause := _system_error(error) or _unreadable(path):
            raise OSError(f"could not read {path}, which may well be whole: {cause}") from error
        raise DamagedError(
            f"{path} is damaged, or is not a saved {kind}: {checks.short(error, 200)}"
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}"
        )
    if found != kind:
        raise InputError(f"{path} holds a {found}, not a {kind}")
    if header.get("checksum") != checksum_of(settings, arrays):
        raise DamagedError(f"{path} is damaged: its checksum does not match")
    for migrate in _MIGRATIONS[version - 1 :]:
        settings, arrays = migrate(kind, settings, arrays)
    return Saved(kind, settings, arrays, version)


def flatten(prefix: str, tree: Any) -> dict[str, np.ndarray]:
    """Name each array of `tree` by its path. Orbax refuses empty arrays, so those are left out."""
    leaves = jax.tree.leaves_with_path(tree)
    return {name_of(prefix, path): np.asarray(leaf) for path, leaf in leaves if leaf.size}


def unflatten(prefix: str, shapes: Any, saved: Saved, leading: tuple[int, ...] = ()) -> Any:
    """Fill a tree of `shapes` from the arrays under `prefix`, which must match it exactly."""

    def refuse(name: str, found: str, expected: str) -> InputError:
        return InputError(
            f"the saved {saved.kind} does not fit the parts given: {name} is {found} there "
            f"and {expected} here"
        )

    unused = {name for name in saved.arrays if name.startswith(f"{prefix}.")}

    def fill(path: Any, leaf: Any) -> np.ndarray:
        name, shape = name_of(prefix, path), (*leading, *leaf.shape)
        array = saved.arrays.get(name) if leaf.size else np.zeros(shape, leaf.dtype)
        if array is None or (array.shape, array.dtype) != (shape, leaf.dtype):
            found = "absent" if array is None else f"{array.dtype} of shape {array.shape}"
            raise refuse(name, found, f"{leaf.dtype} of shape {shape}")
        unused.discard(name)
        return array

    tree = jax.tree.map_with_path(fill, shapes)
    if unused:
        raise refuse(min(unused), f"of shape {saved.arrays[min(unused)].shape}", "absent")
    return tree


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax, kept from logging the errors that it raises, and from configuring the root logger."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        logging.root.addHandler(handler := logging.NullHandler())
        stack.callback(logging.root.removeHandler, handler)
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(drop)
            stack.callback(logger.removeFilter, drop)
        from orbax.checkpoint import v1 as ocp  # Slow to import.

        with _without_stragglers():
            yield ocp


@contextlib.contextmanager
def _without_stragglers() -> Iterator[None]:
    """After a failure, each array still in flight would print that its event loop has closed."""
    earlier, heard = sys.unraisablehook, [True]

    def hook(unraisable: Any) -> None:
        if "Event loop is closed" in str(unraisable.exc_value):
            heard.append(True)
        else:
            earlier(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    except Exception:
        while heard:
            heard.clear()
            time.sleep(0.5)
        raise
    finally:
        sys.unraisablehook = earlier


def _alone(ocp: Any) -> Any:
    context, process = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host = process
    context.multiprocessing.active_processes = {process}
    return context


def _system_error(error: BaseException | None) -> str | None:
    """What the operating system refused, if anything but a missing file lies behind `error`."""
    if error is None:
        return None
    reported = re.search(r"os_error_code='(\d+)'", str(error))  # By TensorStore.
    code = int(reported[1]) if reported else getattr(error, "errno", None)
    if code and code not in _MISSING:
        return os.strerror(code)
    return _system_error(error.__cause__ or error.__context__)


def _unreadable(folder: Path) -> str | None:
    try:
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                file.read(1)
    except OSError as error:
        return _system_error(error)
    return None


def name_of(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}" if path else prefix


def checksum_of(settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(
            np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, checksum
        )
    return checksum
