"""Telling whether a user's code has changed, by tracing it afresh and running it on seeded inputs.

JAX keeps a trace for as long as an object stays the same, and so misses a changed attribute or
global. Reading bytecode would miss them too.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

_traced_as = jax.make_user_context("")
_fresh_names = itertools.count()
_outputs_by_program: dict[tuple[str, str], Any] = {}


@jax.tree_util.register_static
class CodeVersion(str):
    """Stands for what a user's code did when it was last read. It is empty for built-in parts."""

    @classmethod
    def of(cls, probes: Iterable["Probe"]) -> "CodeVersion":
        return cls("".join(probe.program for probe in probes))

    @classmethod
    def fresh(cls) -> "CodeVersion":
        """A version of which JAX has no trace."""
        return cls(f"fresh {next(_fresh_names)}")

    def active(self) -> Any:
        """A context in which JAX reuses only the traces that it made of this version."""
        return _traced_as(_traced_as.value + self)


class Probe:
    """`function(*inputs)`, traced as the code stands now.

    Attributes:
        program: a digest of the traced program.
        constants: a digest of the set of its constants, which the order of statements leaves alone.
    """

    def __init__(self, function: Callable[..., Any], *inputs: Any) -> None:
        self._inputs = inputs
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x)), inputs
        )
        with CodeVersion.fresh().active(), jax.default_matmul_precision("highest"):
            self._lowered = jax.jit(lambda *inputs: function(*inputs)).lower(*shapes)
        text = self._lowered.as_text()
        self.program = _digest([text.encode()])
        self.constants = _digest(sorted(set(re.findall(rb"dense<([^>]*)>", text.encode()))))

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the program and its inputs. If two are equal, so are the outputs."""
        inputs = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self._inputs))
        return _digest([self.program.encode(), *inputs])

    @property
    def outputs(self) -> Any:
        key = (self.identity, str(self._lowered.out_tree))
        if key not in _outputs_by_program:
            _outputs_by_program[key] = jax.device_get(self._lowered.compile()(*self._inputs))
        return _outputs_by_program[key]


def seeded(*shape: int, seed: int = 0) -> np.ndarray:
    """Numbers from 0 to 1, from the one generator that NumPy promises never to change."""
    return np.random.RandomState(seed).uniform(size=shape).astype(np.float32)


def seeded_like(shapes: Any, seed: int = 0) -> Any:
    """Values for a tree of shapes, of the size that keeps a layer's outputs near 1."""

    def fill(i: int, leaf: Any) -> np.ndarray:
        fan_in = np.prod(leaf.shape[:-1])
        return (3 * (seeded(*leaf.shape, seed=seed + i) - 0.5) / fan_in**0.5).astype(leaf.dtype)

    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, itertools.starmap(fill, enumerate(leaves)))


def differ(first: Any, second: Any) -> bool:
    """Whether two arrays differ by more than another CPU or release of JAX could explain."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    typical = np.abs(first[np.isfinite(first)]).sum() / max(first.size, 1)
    return first.shape != second.shape or not np.allclose(
        first, second, rtol=1e-3, atol=1e-3 * typical + 1e-12, equal_nan=True
    )


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b" ".join(pieces)).hexdigest()[:16]
