"""The options that commands share."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import arg

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.cli.output import Output

if TYPE_CHECKING:
    from fiac_envs.env import Env
    from fiac_jax.algorithms.agent import Agent

Assignments = Annotated[tuple[str, ...], arg(metavar="NAME=VALUE ...")]
Count = Annotated[float, arg(metavar="COUNT")]


@dataclass(kw_only=True)
class Writes:
    out: Annotated[Path | None, arg(metavar="FOLDER")] = None
    """Where to write. By default, a new folder under results/."""
    overwrite: bool = False
    """Replace earlier tables and figures in --out. A saved run is never replaced."""

    def output(self, *files: str) -> Output:
        return Output(self.out, type(self).__name__.lower(), files, self.overwrite)


@dataclass(kw_only=True)
class Task(Writes):
    env: Annotated[str, arg(aliases=("--task",))] = "FrozenLake8x8-v1"
    """HazardGrid, Umbrella, a Gymnasium toy-text id or a gymnax id."""
    reward_noise: Annotated[float | None, arg(aliases=("--noise",), metavar="FLOAT")] = None
    """The standard deviation of the noise added to rewards."""
    set: Assignments = ()
    """Settings of the agent or the environment, such as lam=0.8 or 'network=MLP((32, 32))'."""

    def build(self, *presets: str) -> "tuple[list[Agent], Env]":
        """Build the agents and the environment. A setting goes to each agent that has it."""
        from fiac_envs.make import make_env
        from fiac_jax.algorithms.presets import PRESETS
        from fiac_jax.core.settings import fields_of
        from fiac_jax.training.grid import env_settings

        makers = [PRESETS[checks.named("agent", name, PRESETS)] for name in presets]
        settings = assignments(self.set)
        if self.reward_noise is not None:
            if "reward_noise" in settings:
                raise InputError("give --reward-noise or --set reward_noise, not both")
            settings["reward_noise"] = self.reward_noise
        # A part that is given brings settings of its own.
        parts = {
            name: x
            for name, x in settings.items()
            if name in fields_of(makers[0]()) and fields_of(x)
        }
        plain = [make(**parts) for make in makers]
        for_env = env_settings(settings, plain, make_env(self.env))
        agents = [
            make(**{k: x for k, x in settings.items() if k in agent.keywords and k not in for_env})
            for make, agent in zip(makers, plain, strict=True)
        ]
        return agents, make_env(self.env, **{own: settings[k] for k, own in for_env.items()})


def assignments(texts: tuple[str, ...], as_lists: bool = False) -> dict[str, Any]:
    """Read `name=value` pairs, or with `as_lists`, `name=value,value,...`."""
    values = {}
    for text in texts:
        name, equals, value = text.partition("=")
        name = name.replace("-", "_")
        if not (name and equals and value) or name in values:
            raise InputError(f"expected NAME=VALUE, once for each name, not {text!r}")
        values[name] = [_value(x) for x in value.split(",")] if as_lists else _value(value)
    return values


def _value(text: str) -> Any:
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError):
        return text  # A bare word, such as 8x8.


def _evaluate(node: ast.expr) -> Any:
    """A literal, `optax.NAME`, or a call of a built-in part. Nothing else is ever run."""
    import optax

    from fiac_jax.results.descriptions import PARTS

    match node:
        case ast.Name(id="true" | "false" | "none" as word):
            return ast.literal_eval(word.title())
        case ast.Attribute(value=ast.Name(id="optax"), attr=name):
            return getattr(optax, checks.known("optimiser", name, optax.__all__))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords):
            part = PARTS[checks.known("part", name, PARTS)]
            named = {str(keyword.arg): _evaluate(keyword.value) for keyword in keywords}
            try:
                return part(*map(_evaluate, arguments), **named)
            except TypeError as error:
                raise InputError(f"in {ast.unparse(node)}: {error}") from error
    return ast.literal_eval(node)
