"""The built-in choices for `network=`. The library adds the encoding before and the heads after.

A torso with no memory maps `[batch, ...]` to `[batch, ...]`. One with memory is a Flax
`RNNCellBase`, which maps `(carry, [batch, ...])` to `(carry, [batch, ...])`.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.networks.products import dense, hidden_layer

_KERNEL = 3


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, tuple | list):
        raise InputError(f"{name} must be a tuple such as (64, 64), not {checks.short(sizes)}")
    return tuple(map(functools.partial(checks.integer, f"each of {name}"), sizes))


class MLP(nn.Module):
    """A tanh torso with orthogonal weights: `[batch, ...]` → `[batch, widths[-1]]`.

    The paper's is `MLP((256, 256, 256), layer_norm=True)`.
    """

    widths: tuple[int, ...] = (64, 64)
    layer_norm: bool = False

    def __post_init__(self) -> None:
        self.widths = _sizes("widths", self.widths)
        self.layer_norm = checks.flag("layer_norm", self.layer_norm)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = as_rows(x)
        for width in self.widths:
            x = hidden_layer(width)(x)
            x = jnp.tanh(nn.LayerNorm()(x) if self.layer_norm else x)
        return x


class CNN(nn.Module):
    """A ReLU torso for images `[batch, height, width]` or `[batch, height, width, channels]`.

    In a dict observation, each image has its own convolutions, and other parts join after them.

    Attributes:
        channels: of each 3×3 convolution. There is no padding, unless an image is too small.
        width: of the dense layer that follows them.
        stride: of every convolution. Large frames need 2.
    """

    channels: tuple[int, ...] = (16,)
    width: int = 128
    stride: int = 1
    reads_parts = True

    def __post_init__(self) -> None:
        self.channels = _sizes("channels", self.channels)
        self.width, self.stride = (checks.integer(x, getattr(self, x)) for x in ("width", "stride"))
        super().__post_init__()

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        parts = jax.tree.leaves(obs)
        if not any(x.ndim in (3, 4) for x in parts):
            raise InputError(
                "a CNN needs an image, of shape (height, width) or (height, width, channels), "
                f"and the observation has {', '.join(str(x.shape[1:]) for x in parts)}"
            )
        joined = [as_rows(self._convolved(x) if x.ndim in (3, 4) else x) for x in parts]
        return nn.relu(hidden_layer(self.width)(jnp.concatenate(joined, axis=-1)))

    def _convolved(self, x: Array) -> Array:
        x = x if x.ndim == 4 else x[..., None]
        for channels in self.channels:
            # Vmapped over seeds, XLA's own convolution becomes a grouped one, which is far slower.
            patches = _patches(x, self.stride)
            x = nn.relu(hidden_layer(channels)(patches.reshape(-1, patches.shape[-1])))
            x = x.reshape(*patches.shape[:-1], channels)
        return x


class GRU(nn.RNNCellBase):
    """A torso with memory: an encoder, a gated recurrent unit, and a layer that reads it out.

    That layer has LayerNorm and ReLU, so large values need not saturate a critic's memory.

    Attributes:
        width: of the memory, and of the output.
        encoder: any torso with no memory, such as `CNN()`. It reads each observation first.
    """

    width: int = 64
    encoder: nn.Module = MLP((64,))

    def __post_init__(self) -> None:
        self.width = checks.integer("width", self.width)
        if not isinstance(self.encoder, nn.Module) or isinstance(
            self.encoder, nn.RNNCellBase | Table
        ):
            raise InputError(
                "encoder must be a network with no memory, such as MLP((64,)), "
                f"not {checks.short(self.encoder)}"
            )
        super().__post_init__()

    def setup(self) -> None:
        self.from_input = dense(3 * self.width)
        # The form that `dense` gives a small batch has a slow gradient inside a scan.
        self.from_memory = nn.Dense(3 * self.width, kernel_init=nn.initializers.orthogonal())
        self.to_output, self.norm = hidden_layer(self.width), nn.LayerNorm()

    def __call__(self, carry: Array, x: Any) -> tuple[Array, Array]:
        carry = self.recur(carry, self.read(x))
        return carry, self.write(carry)

    def read(self, x: Any) -> Array:
        """The work before the recurrence. Like `write`, it can run on all steps at once."""
        return self.from_input(as_rows(self.encoder(x)))

    def recur(self, carry: Array, read: Array) -> Array:
        x_reset, x_keep, x_new = jnp.split(read, 3, axis=-1)
        h_reset, h_keep, h_new = jnp.split(self.from_memory(carry), 3, axis=-1)
        reset, keep = nn.sigmoid(x_reset + h_reset), nn.sigmoid(x_keep + h_keep)
        return keep * carry + (1 - keep) * jnp.tanh(x_new + reset * h_new)

    def write(self, carry: Array) -> Array:
        return nn.relu(self.norm(self.to_output(carry)))

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        return jnp.zeros((input_shape[0], self.width), jnp.float32)


class Table(nn.Module):
    """In place of a torso on a finite MDP: a coefficient for each state and output, from zero."""


def as_rows(x: Array) -> Array:
    """`[batch, ...]` → `[batch, size]`."""
    return x.reshape(x.shape[0], -1)


def _patches(images: Array, stride: int) -> Array:
    """`[batch, height, width, channels]` → `[batch, rows, columns, 9 × channels]`."""
    missing = [(0, max(_KERNEL - size, 0)) for size in images.shape[1:3]]
    images = jnp.pad(images, [(0, 0), *missing, (0, 0)])
    height, width = (size - _KERNEL + 1 for size in images.shape[1:3])
    offsets = [(row, column) for row in range(_KERNEL) for column in range(_KERNEL)]
    shifted = [images[:, i : i + height : stride, j : j + width : stride] for i, j in offsets]
    return jnp.concatenate(shifted, axis=-1)
