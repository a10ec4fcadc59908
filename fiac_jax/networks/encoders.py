"""How a value of each kind of space is shown to a network."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs.spaces import Box, Dict, Discrete, Space, Value
from fiac_jax.networks.actions import UnitBox
from fiac_jax.networks.torsos import GRU, MLP

STATE_EMBEDDING = 32


def as_vector(space: Space, x: Value, width: int, name: str) -> Array:
    """`[..., size]`. A lone index is embedded in `width` numbers; one among parts is one-hot."""
    if isinstance(space, UnitBox):
        return space.to_unit(space.flatten(x))
    if not isinstance(space, Discrete):
        return space.flatten(x)
    # This gain gives entries of unit size, like a standardised observation, for any table.
    init = nn.initializers.orthogonal(math.sqrt(max(space.n, width)))
    return nn.Embed(space.n, width, embedding_init=init, name=name)(x)


def for_torso(torso: nn.Module, space: Space, obs: Value) -> Any:
    """Observations as `torso` reads them: as vectors, as frames, or part by part."""
    if not isinstance(space, Discrete) and getattr(encoder_of(torso), "reads_parts", False):
        return _parts(space, obs)
    vector = as_vector(space, obs, STATE_EMBEDDING, "embedding")
    return vector.reshape(*vector.shape[:-1], *input_shape(torso, space))


def input_shape(torso: nn.Module, space: Space) -> tuple[int, ...]:
    """The shape in which `torso` gets one observation, unless it takes parts."""
    if _is_frame(space) and not _takes_only_vectors(torso):
        return space.shape
    return (STATE_EMBEDDING if isinstance(space, Discrete) else space.size,)


def reads_frames(torso: nn.Module, space: Space) -> bool:
    """Whether `torso` needs observations in their own shape, and cannot read just any vector."""
    encoder = encoder_of(torso)
    if isinstance(encoder, MLP | nn.RNNCellBase) or isinstance(space, Discrete):
        return False
    return _is_frame(space) or getattr(encoder, "reads_parts", False)


def reads_images(torso: nn.Module, space: Space) -> bool:
    """Whether `torso` is taken to convolve: it reads parts, or is a user's own and gets frames."""
    reads_parts = getattr(encoder_of(torso), "reads_parts", False)
    return reads_frames(torso, space) and (reads_parts or len(space.shape) == 3)


def encoder_of(torso: nn.Module) -> nn.Module:
    """The module that reads each observation."""
    return torso.encoder if isinstance(torso, GRU) else torso


def _parts(space: Space, obs: Value) -> Any:
    """Each part as floats: an index one-hot, and bytes from 0 to 1."""
    if isinstance(space, Dict):
        return {name: _parts(part, obs[name]) for name, part in space.parts}
    if not (isinstance(space, Box) and space.shape):
        return space.flatten(obs)
    return jnp.float32(obs) / (
        np.clip(np.max(space.high), 1, 255).item() if space.dtype == np.uint8 else 1
    )


def _is_frame(space: Space) -> bool:
    return len(space.shape) > 1


def _takes_only_vectors(torso: Any) -> bool:
    try:
        return isinstance(torso, nn.RNNCellBase) and torso.num_feature_axes == 1
    except NotImplementedError:
        return False
