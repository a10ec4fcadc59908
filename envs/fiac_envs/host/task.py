"""A Gymnasium environment as a task."""

import contextlib
import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_envs.host import spaces
from fiac_envs.host.batch import Maker, mask_in
from fiac_envs.outline import Outline
from fiac_envs.spaces import Value, as_mask

OWN_SETTINGS = ("workers", "action_mask")
_NORMALIZERS = (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward)


class HostTask(Outline):
    """A registered id, a `gymnasium.Env` class, or a function that returns such an environment.

    One environment is built here, reset to see whether it gives action masks, and closed.

    Attributes:
        maker: builds one environment.
        identity: what tells it from another environment with the same spaces and settings.
        workers: the processes that step the environments, this one included. None leaves it open.
    """

    refusal = (
        "a Gymnasium environment runs on the host, so JAX cannot step it: "
        "use train and Policy.evaluate"
    )

    def __init__(self, source: Any, **settings: Any) -> None:
        if isinstance(source, gymnasium.Env | VectorEnv):
            raise InputError(
                "the library builds its own Gymnasium environments, so pass an id after "
                "'gymnasium::', a class, or a function that returns one new environment"
            )
        is_registered = isinstance(source, str)
        self.name = source.partition("::")[2] if is_registered else checks.name_of(source)
        with _named_errors(self.name):
            source = gymnasium.spec(self.name) if is_registered else source
            creator = _creator(source)
        own = _keywords(creator)  # Where a name is also one of ours, it is the environment's.
        workers, wants_mask = (None if x in own else settings.pop(x, None) for x in OWN_SETTINGS)
        # A user's own code stays in this process, where its breakpoints and shared objects work.
        default = None if is_registered and _is_installed(creator) else 1
        self.workers = default if workers is None else checks.integer("workers", workers)
        has_limit = "time_limit" in settings
        limit = settings.pop("time_limit", source.max_episode_steps if is_registered else None)
        self.time_limit = checks.time_limit(limit)
        if has_limit and "time_limit" in own:
            settings["time_limit"] = self.time_limit
        self.settings = (*own, *settings, *OWN_SETTINGS)
        if not is_registered:
            checks.arguments(self.name, creator, settings)
        self.maker = Maker(source, settings, self.time_limit)
        with _named_errors(self.name, *[TypeError] * is_registered), self.maker() as env:
            self._read(env, wants_mask)
            self._read_wrappers(env, has_limit)

    def stacked(self, observations: list[Any]) -> Value:
        """Observations as the environment gave them, as one batch in `observation_space`."""
        empty = create_empty_array(self._original_space, len(observations))
        return self.observation_space.cast(concatenate(self._original_space, observations, empty))

    def _read(self, env: Any, wants_mask: Any) -> None:
        source = self.maker.source
        self.identity = {
            "class": type(env.unwrapped).__name__,
            "id": env.spec and (env.spec.id, env.spec.kwargs),
            "arguments": (source.args, source.keywords) if isinstance(source, partial) else None,
        }
        self._original_space = getattr(env, "observation_space", None)
        self.observation_space = spaces.observations(self._original_space)
        self.action_space = spaces.actions(getattr(env, "action_space", None))
        first = env.reset(seed=0, options=None)
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
            raise InputError(f"{self.name}.reset must return (observation, info), as in Gymnasium")
        obs, info = first
        self.observation_space.one(obs, f"the observation of {self.name}")
        self.is_masked = "action_mask" in info
        if wants_mask is not None:
            self.is_masked = checks.flag("action_mask", wants_mask)
        if self.is_masked:
            as_mask(self.action_space, mask_in(info))

    def _read_wrappers(self, env: Any, is_given: bool) -> None:
        """A function may have put a limit on its environment, which ours cannot lift."""
        limits = []
        while isinstance(env, gymnasium.Wrapper):
            if isinstance(env, gymnasium.wrappers.TimeLimit):
                limits.append(env._max_episode_steps)
            if isinstance(env, _NORMALIZERS) and env.update_running_mean:
                raise InputError(
                    f"leave out {type(env).__name__}: its statistics would be lost in evaluation "
                    "and in saves, and the library normalises observations and returns itself"
                )
            env = env.env
        shortest = min(limits, default=None)
        if is_given and shortest != self.time_limit:
            raise InputError(f"{self.name} has its own limit of {shortest} steps: change it there")
        self.time_limit = shortest


def is_gymnasium(env: Any) -> bool:
    """Whether `env` is a Gymnasium environment, or the class of one."""
    return issubclass(env if inspect.isclass(env) else type(env), gymnasium.Env | VectorEnv)


def _creator(source: Any) -> Any:
    entry = source.entry_point if isinstance(source, EnvSpec) else source
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _keywords(creator: Any) -> tuple[str, ...]:
    """A class that takes any keyword is taken to pass it on to its bases."""
    passes_on = inspect.isclass(creator) and inspect.getfullargspec(creator).varkw
    bases = [kind.__init__ for kind in creator.__mro__] if passes_on else [creator]
    return tuple(name for base in bases for name in checks.keywords_of(base) if name != "self")


def _is_installed(creator: Any) -> bool:
    file = getattr(sys.modules.get(getattr(creator, "__module__", "")), "__file__", None)
    return bool(file) and Path(str(file)).is_relative_to(Path(gymnasium.__file__).parents[1])


@contextlib.contextmanager
def _named_errors(name: str, *others: type[Exception]) -> Any:
    try:
        yield
    except InputError:
        raise
    except (gymnasium.error.Error, ImportError, *others) as error:
        cause = checks.short(error, 300).split(" was raised from")[0]
        raise InputError(f"Gymnasium cannot build {name}: {cause}") from error
