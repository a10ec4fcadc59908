"""The future-informed critic F(s, a, z), where z is a feature of what happened after step t."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.core.arrays import Memory, Params, Scalar, over_steps, take
from fiac_jax.core.returns import targets
from fiac_jax.core.settings import instance, internal, optional, setting
from fiac_jax.core.trajectory import Trajectory
from fiac_jax.critics.critic import Assessment, Critic, Prediction
from fiac_jax.critics.features import Feature
from fiac_jax.critics.state import StateCritic
from fiac_jax.networks.encoders import as_vector, encoder_of, reads_frames
from fiac_jax.networks.network import has_memory, head, unroll
from fiac_jax.networks.products import dense
from fiac_jax.networks.torsos import MLP, Table, as_rows
from fiac_jax.networks.window import Window, WindowEncoder


class FutureCritic(Critic):
    """F(s, a, z), learned by SARSA(λ). With no feature it is Q(s, a).

    Averaged over z, F is Q(s, a), so it gives the true policy gradient. A separate V(s), regressed
    on the same targets, is the baseline, and the bootstrap at a time limit or the rollout's end.
    V never sees z: z depends on the action, and a baseline must not. With a recurrent network, s
    stands for the history of observations.
    """

    feature: Feature = setting(
        Window(states=20, actions=20),
        optional(instance((Window, Callable), "a Window, a FinalReward() or a function")),
        "What F sees of the future. `window=K` is short for `Window(states=K, actions=K)`.",
        static=True,
    )
    embed: int = setting(
        16,
        checks.integer,
        "The width of F's embeddings, and of each step of a window.",
        static=True,
    )
    has_value: bool = internal(True)

    @property
    def td_safe(self) -> bool:
        return self.feature is None or getattr(self.feature, "td_safe", False)

    @property
    def needs_sequences(self) -> bool:
        return self.feature is not None

    def for_agent(self, baseline: bool, episodic: bool) -> Critic:
        # With no baseline to subtract, and whole episodes that never bootstrap, V has no use.
        return self.replace(has_value=baseline or not episodic)

    def init(self, key: Array, network: nn.Module, trajectory: Trajectory) -> Params:
        if isinstance(network, Table):
            raise InputError("a Table holds V(s) only: give this critic a network such as MLP()")
        future_key, value_key = jax.random.split(key)
        params = {"future": self._f(network).init(future_key, None, trajectory)}
        if self.has_value:
            params["value"] = StateCritic().init(value_key, network, trajectory)
        return params

    def predict(
        self, params: Params, network: nn.Module, trajectory: Trajectory, memory: Memory = None
    ) -> Prediction:
        f_memory, v_memory = memory or (None, None)
        f_memory, f = self._f(network).apply(params["future"], f_memory, trajectory)
        v = Prediction(None, None)
        if "value" in params:
            v = StateCritic().predict(params["value"], network, trajectory, v_memory)
        return v._replace(
            action_value=trajectory.value_scale * f,
            memory=(f_memory, v.memory) if has_memory(network) else None,
        )

    def assess(
        self, prediction: Prediction, trajectory: Trajectory, gamma: Scalar, lam: Scalar
    ) -> Assessment:
        f = jnp.asarray(prediction.action_value)
        next_v = 0.0 if prediction.next_value is None else prediction.next_value
        # SARSA bootstraps on the next step's F. Where there is no next step, V(s′) stands in.
        bootstrap = jnp.where(trajectory.stops, next_v, jnp.roll(f, -1, axis=0))
        return Assessment(
            targets(trajectory, bootstrap, gamma, lam), q=f, baseline=prediction.value
        )

    def _f(self, network: nn.Module) -> Any:
        return FutureNetwork(network, self.feature, self.embed)


class FutureNetwork(nn.Module):
    """F at every step, `[T, N]`: a network on the encodings of s, a and z, side by side.

    Usually the torso is that network. A convolutional or recurrent torso needs observations as its
    input, so it encodes s, and a default `MLP` reads that encoding beside those of a and z.
    """

    torso: nn.Module
    feature: Feature
    embed: int

    @nn.compact
    def __call__(self, memory: Memory, trajectory: Trajectory) -> tuple[Memory, Array]:
        space, shape = trajectory.observation_space, trajectory.reward.shape
        sees_frames = reads_frames(self.torso, space)
        if sees_frames:
            frames = unroll(
                encoder_of(self.torso), space, None, trajectory.next_obs, trajectory.first
            )
            next_state = over_steps(
                lambda x: dense(self.embed, name="frames")(as_rows(x)), frames[1]
            )
        else:
            both = jax.tree.map(lambda *x: jnp.stack(x), trajectory.obs, trajectory.next_obs)
            state, next_state = as_vector(space, both, self.embed, "states")
        memories, trunk = None, self.torso
        if sees_frames or has_memory(self.torso):
            memories, state = unroll(self.torso, space, memory, trajectory.obs, trajectory.first)
            trunk = MLP(name="joined")
        taken = trajectory.action_space.clip(trajectory.action)
        action = as_vector(trajectory.action_space, taken, self.embed, "actions")

        columns = [state, action]
        if isinstance(self.feature, Window):
            columns += WindowEncoder(self.feature, self.embed, name="window")(
                trajectory, next_state, action
            )
        elif self.feature is not None:
            columns.append(_checked(self.feature(trajectory), shape))
        joined = jnp.concatenate([x.reshape(trajectory.reward.size, -1) for x in columns], axis=-1)
        return take(memories, -1), head(trunk(joined), 1).reshape(shape)


def _checked(z: Array, shape: tuple[int, ...]) -> Array:
    if getattr(z, "shape", ())[:2] != shape:
        found = getattr(z, "shape", type(z).__name__)
        raise InputError(f"a feature must return one array [T, N, ...] = {[*shape]}, not {found}")
    return jnp.float32(z)
