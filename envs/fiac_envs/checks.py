"""Checks on what users pass in, with errors that name the cause."""

import difflib
import inspect
import math
import os
import re
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np


class InputError(ValueError, TypeError):
    """A request that cannot be met as given. The message names the cause."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a finite float within `[low, high]`."""
    if not _is_scalar(value, "iuf"):
        raise InputError(f"{name} must be a number, not {short(value)}")
    if not (math.isfinite(value) and low <= value <= high):
        raise InputError(f"{name} must be a finite number{_bounds(low, high)}, not {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a float above 0."""
    if number(name, value) <= 0:
        raise InputError(f"{name} must be above 0, not {value}")
    return float(value)


def integer(name: str, value: Any, low: float = 1, high: float = math.inf) -> int:
    """Return `value` as an int within `[low, high]`. A whole float such as `1e6` is accepted."""
    if not _is_scalar(value, "iuf") or not float(value).is_integer():
        raise InputError(f"{name} must be a whole number, not {short(value)}")
    if not low <= value <= high:
        raise InputError(f"{name} must be a whole number{_bounds(low, high)}, not {value}")
    return int(value)


def seed(name: str, value: Any) -> np.uint32:
    """Return `value` as a seed for `jax.random.key`."""
    return np.uint32(integer(name, value, 0, 2**32 - 1))


def time_limit(value: Any, name: str = "time_limit") -> int | None:
    """Return `value` as a number of steps that an int32 can count, or None."""
    return None if value is None else integer(name, value, high=2**31 - 1)


def key(value: Any) -> Any:
    """Return `value` if it is one JAX random key, typed or raw."""
    dtype, shape = str(getattr(value, "dtype", "")), getattr(value, "shape", None)
    if shape not in ([()] if dtype.startswith("key") else [(2,), (4,)] * (dtype == "uint32")):
        raise InputError(f"this needs a key such as jax.random.key(0), not {short(value)}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, refusing anything that is merely truthy."""
    if not _is_scalar(value, "b"):
        raise InputError(f"{name} must be True or False, not {short(value)}")
    return bool(value)


def folder(name: str, value: Any) -> Path:
    """Return `value` as the path of a local folder."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{name} must be the path of a folder, not {short(value)}")
    # A Path has already folded the two slashes into one. A single letter is a Windows drive.
    if re.match(r"[A-Za-z][\w+.-]+:[/\\]", os.fspath(value)):
        raise InputError(f"{name} must be a local or mounted folder, not the URL {value}")
    return Path(value).expanduser()


def known(
    kind: str, name: Any, valid: Collection[str], synonyms: Mapping[str, str] | None = None
) -> str:
    """Return `name` if it is in `valid`; otherwise raise, listing the nearest valid names."""
    if isinstance(name, str) and name in valid:
        return name
    meanings = {word: meant for word, meant in (synonyms or {}).items() if meant in valid}
    meanings |= {option.lower(): option for option in valid}
    matches = difflib.get_close_matches(str(name).lower(), meanings, cutoff=0.6)
    if close := dict.fromkeys(meanings[match] for match in matches):
        hint = f"did you mean {' or '.join(close)}?"
    else:
        hint = f"choose from {', '.join(sorted(valid))}" if valid else "there are none"
    raise InputError(f"unknown {kind} {name!r}; {hint}")


def named(kind: str, name: str, valid: Collection[str]) -> str:
    """Like `known`, for a name that may be typed in any case."""
    return known(kind, {x.lower(): x for x in valid}.get(name.lower(), name), valid)


def name_of(source: Any) -> str:
    """What to call a class, a function, a partial one, or any other object."""
    source = getattr(source, "func", source)
    name = getattr(source, "__name__", type(source).__name__)
    return name if name.isidentifier() else "environment"


def keywords_of(function: Any) -> tuple[str, ...]:
    """The arguments that a function or a class takes by name."""
    taken = inspect.signature(function).parameters.values()
    return tuple(x.name for x in taken if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY))


def required_by(function: Any) -> set[str]:
    """Those of its arguments that have no default."""
    taken = inspect.signature(function).parameters
    return {name for name in keywords_of(function) if taken[name].default is taken[name].empty}


def arguments(name: str, function: Any, keywords: Mapping[str, Any]) -> None:
    """Raise unless `function`, which builds `name`, can be called with `keywords`."""
    signature = inspect.signature(function)
    if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
        for keyword in keywords:
            known(f"setting of {name}", keyword, [*signature.parameters, "time_limit"])
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise InputError(f"cannot build {name}: {error}") from error


def short(value: Any, width: int = 100) -> str:
    """A value or an error for a message: on one line, and cut between words if it is long."""
    text = str(value) if isinstance(value, Exception) else repr(value)
    first, *rest = textwrap.wrap(
        " ".join(text.split()[:width]), width, break_long_words=False, break_on_hyphens=False
    ) or [""]
    return f"{first} ..." if rest else first


def finite_array(name: str, value: Any) -> np.ndarray:
    """Return a float64 copy of `value`, which must hold finite numbers only."""
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} must hold finite numbers only")
    return array


def distribution(name: str, value: Any) -> np.ndarray:
    """Return `value` as float64 probabilities whose last axis sums to exactly 1."""
    probs = finite_array(name, value)
    if (probs < 0).any():
        raise InputError(f"{name} holds a negative probability, {probs.min():g}")
    totals = probs.sum(axis=-1, keepdims=True)
    wrong = np.argwhere(np.abs(totals - 1) > 1e-5)
    if len(wrong):
        row = wrong[0][:-1].tolist() or ""
        raise InputError(
            f"probabilities must sum to 1, but {name}{row} sums to {totals[tuple(wrong[0])]:g}"
        )
    return probs / totals


def _is_scalar(value: Any, kinds: str) -> bool:
    if not (isinstance(value, int | float) or hasattr(value, "dtype")):
        return False
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in kinds


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
