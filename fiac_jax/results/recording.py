"""One episode as a GIF."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.host.batch import mask_in
from fiac_envs.host.task import HostTask
from fiac_envs.task import Task

# (observation, action mask) → the action. It keeps its own memory and randomness.
Act = Callable[[Any, Any], Any]

_SIDES = (240, 640)  # Frames are scaled until their longer side is within these.
_LAST_FRAME_MS = 1000


def gif_path(path: Any) -> Path:
    file = Path(path).expanduser()
    if file.suffix.lower() != ".gif":
        raise InputError(f"a recording is a GIF, so its name must end in .gif, not be {file.name}")
    return file


def write_gif(path: Path, env: Task, act: Act, key: Array, max_steps: int, fps: Any) -> None:
    """With no `fps`, the episode takes about ten seconds, at 4 to 50 frames a second."""
    from PIL import Image

    def picture(frame: Any) -> Image.Image:
        if frame is None:
            raise InputError(f"{env.name} cannot be drawn: an Env needs a render(state) for that")
        array = np.asarray(frame)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] not in (3, 4):
            raise InputError(
                f"{env.name} must render uint8 [height, width, 3], not {array.dtype} {array.shape}"
            )
        image, side = Image.fromarray(array[..., :3]), max(array.shape[:2])
        image = image.resize(
            np.multiply(image.size, -(-_SIDES[0] // side)).tolist(), Image.Resampling.NEAREST
        )
        image.thumbnail((_SIDES[1], _SIDES[1]))
        return image.quantize()

    source = _on_host if isinstance(env, HostTask) else _in_jax
    with contextlib.closing(source(env, act, key)) as frames:
        try:
            first, *others = map(picture, itertools.islice(frames, max_steps + 1))
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"{env.name} cannot be drawn: {checks.short(error, 200)}") from error
    durations = [1000 / (fps or np.clip(len(others) / 10, 4, 50))] * len(others) + [_LAST_FRAME_MS]
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, "GIF", save_all=True, append_images=others, duration=durations, loop=0)


def _in_jax(env: Task, act: Act, key: Array) -> Generator:
    state = jax.jit(type(env).reset)(env, key)
    for time in itertools.count():
        yield env.render(state)
        state, is_over = _step(env, key, state, act(*_seen(env, state)), time)
        if is_over:
            yield env.render(state)
            return


@jax.jit
def _seen(env: Task, state: Any) -> tuple[Any, Any]:
    return env.observe(state), env.action_mask(state)


@jax.jit
def _step(env: Task, key: Array, state: Any, action: Array, time: int) -> tuple[Any, Array]:
    moved = env.transition(env.draw(jax.random.fold_in(key, time + 2), ()), state, action, time)
    onward = jax.tree.map(lambda new, old: new.astype(old.dtype), moved.state, state)
    return onward, jnp.logical_or(moved.terminated, moved.truncated)


def _on_host(env: Any, act: Act, key: Array) -> Generator:
    keywords = env.maker.keywords | {"render_mode": "rgb_array"}
    maker = (
        dataclasses.replace(env.maker, keywords=keywords)
        if "render_mode" in env.settings
        else env.maker
    )
    with maker() as game:
        if game.render_mode != "rgb_array":
            raise InputError(f'{env.name} cannot be drawn: it needs render_mode="rgb_array"')
        obs, info = game.reset(seed=int(jax.random.bits(key, dtype=np.uint32)))
        yield game.render()
        is_over = False
        while not is_over:
            action = act(obs, mask_in(info) if env.is_masked else None)
            obs, _, terminated, truncated, info = game.step(
                np.asarray(action, game.action_space.dtype)[()]
            )
            is_over = terminated or truncated
            yield game.render()
