"""The options that commands share."""

import ast
import decimal
import importlib
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from tyro.conf import Suppress, UseAppendAction, arg
from tyro.constructors import PrimitiveConstructorSpec

from fiac_envs import checks
from fiac_envs.checks import InputError
from fiac_jax.cli.output import Output

if TYPE_CHECKING:
    from fiac_envs import task
    from fiac_jax.algorithms.agent import Agent
    from fiac_jax.results.run import Run

_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_T = TypeVar("_T")


def count(text: str) -> int:
    """Read a whole number as people write one: 500000, 5e5, 500k, 0.5M or 500,000."""
    found = re.fullmatch(
        r"(\d{1,3}(?:[,_ ]\d{3})+|\d*\.?\d+(?:e\+?\d\d?)?) ?([kmgb]?)", text.strip().lower()
    )
    # 1.000 is a thousand in much of the world, and one in the rest.
    if found and not re.fullmatch(r"\d+\.\d{3}", text):
        number = decimal.Decimal(re.sub("[,_ ]", "", found[1])) * _FACTORS[found[2]]
        if number == int(number):
            return int(number)
    raise ValueError(f"{text!r} is not a count such as 500000, 5e5, 500k or 500,000")


Count = Annotated[
    int,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="COUNT",
        instance_from_str=lambda words: count(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    ),
]
# An option that takes several values, and that may be given again to add more.
Repeatable = UseAppendAction[tuple[tuple[_T, ...], ...]]
Assignments = Annotated[Repeatable[str], arg(metavar="NAME=VALUE ...")]
EnvName = Annotated[str, arg(aliases=("--task",))]
DEFAULT_ENV = "FrozenLake8x8-v1"


def joined(repeats: tuple[tuple[_T, ...], ...], default: tuple[_T, ...] = ()) -> tuple[_T, ...]:
    return tuple(value for values in repeats for value in values) if repeats else default


@dataclass(kw_only=True)
class Writes:
    out: Annotated[Path | None, arg(metavar="FOLDER")] = None
    """Where to write. By default, a new folder under results/."""
    overwrite: bool = False
    """Replace earlier tables and figures in --out. A saved run is never replaced."""

    figures: Annotated[Repeatable[Literal["png", "pdf", "svg"]], arg(metavar="FORMAT ...")] = ()
    """The formats to write figures in: png (the default), pdf or svg."""
    typed: Suppress[tuple[str, ...]] = ()  # the command's own words

    def output(self, *files: str) -> Output:
        formats = list(dict.fromkeys(joined(self.figures, ("png",))))
        output = Output(type(self).__name__.lower(), files, self.out, self.overwrite, formats)
        options = {name: x for name, x in vars(self).items() if name != "typed"}
        output.record |= {"command": shlex.join(["fiac", *self.typed]), "options": options}
        return output


@dataclass(kw_only=True)
class Configures(Writes):
    reward_noise: Annotated[float | None, arg(aliases=("--noise",), metavar="FLOAT")] = None
    """The standard deviation of the noise added to rewards."""
    set: Assignments = ()
    """Settings of the agent or the environment, such as lam=0.8 or 'network=MLP((32, 32))'."""

    def build(self, name_of_env: str, *presets: str) -> "tuple[list[Agent], task.Task]":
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
        source = source_of(name_of_env)
        # A constructor may need a setting before there is an environment to ask what it takes.
        needed = settings.keys() & (checks.required_by(source) if callable(source) else set())
        bare = make_env(source, **{name: settings[name] for name in needed})
        for_env = env_settings(settings, plain, bare)
        agents = [
            make(**{k: x for k, x in settings.items() if k in agent.keywords and k not in for_env})
            for make, agent in zip(makers, plain, strict=True)
        ]
        given = {own: settings[name] for name, own in for_env.items()}
        return agents, make_env(source, **given) if given else bare


@dataclass(kw_only=True)
class Task(Configures):
    env: EnvName = DEFAULT_ENV
    """A name that `fiac envs` lists, or package.module:name for your own environment."""


def source_of(text: str) -> Any:
    """What --env stands for: a name, or an object of the user's."""
    module, is_own, name = text.rpartition(":")
    if is_own:
        sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    if "::" in text or not is_own:
        return text
    if not re.fullmatch(r"\w+(\.\w+)*:[\w.]+", text) or module.endswith(".py"):
        raise InputError(
            f"--env takes package.module:name, with no .py, or gymnasium::module:Id, not {text}"
        )
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {module} from {Path.cwd()}: {error}") from error
    for part in name.split("."):
        valid = [word for word in dir(found) if not word.startswith("__")]
        found = getattr(found, checks.known(f"name in {module}", part, valid))
    return found


def own_env(text: str | None) -> dict[str, Any]:
    """A save holds no code, so a user's own environment is given to it again."""
    source = text and source_of(text)
    return {} if isinstance(source, str | None) else {"env": source}


def saved_in(folder: Path) -> Path:
    """`fiac train` puts its run inside its folder of results."""
    return folder / "run" if (folder / "run").is_dir() else folder


def chosen_point(run: "Run", at: tuple[tuple[str, ...], ...]) -> dict[str, Any]:
    """What --at names. The best point gives any settings that it leaves out."""
    from fiac_jax.results.points import axes_of, values_in

    given = assignments(at)
    for name in given:
        checks.known("setting of the grid", name, axes_of(run.grid) | values_in(run.grid))
    return given if "point" in given or not run.grid else run.best() | given


def settings_of(agent: "Agent", env: "task.Task") -> dict[str, Any]:
    from fiac_jax.results.descriptions import describe_agent, describe_env

    return {"agent": describe_agent(agent), "env": describe_env(env)}


def assignments(texts: tuple[tuple[str, ...], ...], as_lists: bool = False) -> dict[str, Any]:
    """Read `name=value` pairs, or with `as_lists`, `name=value,value,...`."""
    values = {}
    for text in joined(texts):
        name, equals, value = text.partition("=")
        name = name.strip().replace("-", "_")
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
