"""The numbers in an environment's `info`. This module must not import JAX: workers use it."""

from collections.abc import Mapping
from typing import Any


def numbers_in(info: Any, prefix: str = "") -> dict[str, Any]:
    """Each single number or flag by its name. Those of a nested dict are named `outer_inner`."""
    found: dict[str, Any] = {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        name = f"{prefix}{key}"
        found |= {name: value} if _is_number(value) else numbers_in(value, f"{name}_")
    return found


def _is_number(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, int | float) or (kind in "biuf" and value.size == 1)
