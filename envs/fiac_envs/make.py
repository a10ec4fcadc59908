"""Building tasks: by name, from a user's environment, or from another task."""

import inspect
from typing import Any

import gymnasium

from fiac_envs import catalogue, checks
from fiac_envs.adapters.foreign import Adapter
from fiac_envs.adapters.own import OwnTask
from fiac_envs.checks import InputError
from fiac_envs.env import Env
from fiac_envs.finite import tasks
from fiac_envs.finite.mdp import FiniteMDP
from fiac_envs.host import task as host
from fiac_envs.outline import Outline
from fiac_envs.probes import CodeVersion
from fiac_envs.suites.task import suite_task
from fiac_envs.task import Recipe, Task

COMMON_SETTINGS = ("reward_noise", "time_limit", "ends_at_limit")


def make_env(name_or_env: Any, reward_noise: float | None = None, **params: Any) -> Task:
    """Build an environment, or change the settings of one.

    Args:
        name_or_env: a name such as `"Umbrella"`, `"CartPole-v1"`, `"brax::hopper"` or
            `"gymnasium::LunarLander-v3"` (`fiac envs` lists them); your own `Env`; an environment
            of gymnax or another JAX suite; a `gymnasium.Env` class; a function that returns any of
            those; or an environment that this library built.
        reward_noise: the standard deviation of Gaussian noise added to every reward that an agent
            learns from (0 unless given). Metrics are free of it.
        **params: `time_limit`; `ends_at_limit`, which says that the limit is part of the task, so
            that no value follows it; and the task's own keywords, such as `length` for Umbrella,
            `action_mask` for Taxi, or those of the environment's constructor and params.

    Returns:
        An environment for `train`. Your own code is read as it stands now.

    Example:
        >>> make_env("FrozenLake-v1", reward_noise=0.5, time_limit=50).time_limit
        50
    """
    if reward_noise is not None:
        params["reward_noise"] = reward_noise
    task = versioned(build(catalogue.registered(name_or_env), **params))
    task.check_time_limit()
    task.check_code()
    return task


def build(source: Any, **params: Any) -> Task:
    """`make_env` without the checks that run the environment."""
    noise = {"reward_noise": source.reward_noise} if isinstance(source, Task) else {}
    if "reward_noise" in params:
        noise = {"reward_noise": checks.number("reward_noise", params.pop("reward_noise"), low=0)}
    earlier, changed = source, params.keys()
    if isinstance(source, Task):
        if not (params or source.version) or type(source) is Outline:
            return source.replace(**noise)
        source, given = source.recipe or (source, {})
        params = given | params
    source = catalogue.canonical(source) if isinstance(source, str) else source
    if isinstance(earlier, OwnTask) and changed <= set(COMMON_SETTINGS) - set(earlier.settings):
        task: Task = earlier.with_limit(params)
    else:
        task = _adapted(source, {k: x for k, x in params.items() if k != "ends_at_limit"})
    ends = checks.flag("ends_at_limit", params.get("ends_at_limit", task.ends_at_limit))
    if ends and task.time_limit is None:
        raise InputError(f"ends_at_limit needs a time_limit, and {task.name} has none")
    return task.replace(**noise, ends_at_limit=ends, recipe=Recipe(source, params))


def as_it_stands(env: Any) -> Task:
    """`env` as a task of its code as that stands now, which may have changed since `make_env`."""
    if not isinstance(env, Env):
        raise InputError(f"env must be an Env or come from make_env, not be {checks.short(env)}")
    return build(env)


def versioned(task: Task) -> Task:
    """Name the version of a user's code by what it does, so that equal code shares its traces."""
    if isinstance(task, Adapter) and task.version:
        return task.replace(version=CodeVersion.of([task.probe()]))
    return task


def _adapted(source: Any, params: dict[str, Any]) -> Task:
    is_name = isinstance(source, str)
    if isinstance(source, FiniteMDP) or (is_name and source in tasks.NAMES):
        return tasks.finite_task(source, **params)
    if isinstance(source, Env) or (inspect.isclass(source) and issubclass(source, Env)):
        return OwnTask(source, **params)
    if suite := catalogue.suite_of(source):
        return suite_task(suite, source, **params)
    if host.is_gymnasium(source) or (is_name and source.startswith("gymnasium::")):
        return host.HostTask(source, **params)
    if callable(source):
        return _from_function(source, params)
    from fiac_envs.adapters.gymnax import GymnaxTask  # Slow to import, and it starts JAX's backend.

    return GymnaxTask(source, **params)


def _from_function(function: Any, params: dict[str, Any]) -> Task:
    """The function gets the settings that it takes, and what it returns gets the rest."""
    keywords, ours = checks.keywords_of(function), (*COMMON_SETTINGS, *host.OWN_SETTINGS)
    takes_any = inspect.getfullargspec(function).varkw is not None
    own = {k: x for k, x in params.items() if k in keywords or (takes_any and k not in ours)}
    checks.arguments(checks.name_of(function), function, own)
    made = function(**own)
    if isinstance(made, gymnasium.Env):
        made.close()
        return host.HostTask(function, **params)
    task = build(made, **{name: x for name, x in params.items() if name not in own})
    return task.replace(settings=(*keywords, *task.settings))
