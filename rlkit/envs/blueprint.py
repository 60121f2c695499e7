"""How one env is made from its id, class or function, whichever library it is written for."""

import copy
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlkit._extras import require
from rlkit._keys import ASIDE, suggest
from rlkit.envs.adapters.gym import GymEnv
from rlkit.envs.adapters.gym_ids import make_registered, registered_id
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.adapters.pettingzoo import PettingZooEnv
from rlkit.envs.arrays import SimulatorEnv
from rlkit.envs.base import EnvBase, stepper_of
from rlkit.envs.names import find, import_module
from rlkit.envs.simulator import Simulator
from rlkit.envs.transforms.base import is_learning
from rlkit.envs.transforms.env import TransformedEnv
from rlkit.envs.transforms.episode import StepCounter

READING = ("info_keys", "info_metrics", "from_pixels", "cost", "masks", "float_dtype")
"""The options that say what an adapter reads from its simulator."""


def find_env(name: str) -> str | Callable[..., Any]:
    """The class or function that `name` stands for, or else the name, which is an id."""
    import gymnasium

    if name.startswith("mpe2/"):
        package = require("mpe2", name, "marl")
        known = [f"mpe2/{m.name}" for m in pkgutil.iter_modules(package.__path__) if "_v" in m.name]
        if name not in known:
            raise ValueError(f"There is no env {name}. There are {', '.join(known)}.")
        return import_module(name.replace("/", "."), name).parallel_env
    module, _, rest = name.rpartition(":")
    if getattr(name, "target", None) is None and not name.startswith("<"):
        if not module:
            return name
        registered = registered_id(name)
        # Gymnasium takes "module:Plant" for "Plant-v0", but a class called CartPole is no id.
        entry = gymnasium.registry[registered].entry_point if registered else None
        home = getattr(entry, "__module__", None) or str(entry).partition(":")[0]
        if registered and (not hasattr(sys.modules[module], rest) or home == module):
            return name
    return find(name, _env_classes)


def find_wrapper(name: str) -> Callable[[Any], Any]:
    """The class or function that `name` stands for."""
    return find(name, _env_classes)


def _env_classes() -> tuple[type, ...]:
    """Those of envs and of wrappers, which are envs too."""
    import gymnasium

    zoo = sys.modules.get("pettingzoo")  # A subclass of its classes would have imported it.
    return EnvBase, Simulator, gymnasium.Env, *([zoo.ParallelEnv] if zoo else [])


@dataclass(frozen=True)
class Blueprint:
    """An env by its `source`, which is an id of Gymnasium's or something to call."""

    name: str
    source: Any
    kwargs: dict[str, Any]
    limit: int | None
    wrappers: list[Callable[[Any], Any]]
    render_mode: str | None
    reading: dict[str, Any]

    def with_limit(self) -> dict[str, Any]:
        """The keywords for a constructor that takes the time limit too."""
        return self.kwargs | ({} if self.limit is None else {"max_episode_steps": self.limit})

    def is_rlkits(self) -> bool:
        """Whether the source is a class that is written for rlkit."""
        return isinstance(self.source, type) and issubclass(self.source, EnvBase | Simulator)

    def _takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.source).parameters

    def takes_batch(self) -> bool:
        """Whether one object can be the whole batch."""
        return self.is_rlkits() and self._takes("batch_size")

    def make(self, **more: Any) -> EnvBase:
        """A new env. `more` goes to the constructor."""
        import gymnasium

        from rlkit.envs.adapters.gym_cost import pass_cost_on

        env, limit = self._construct(more)
        env = SimulatorEnv(env) if isinstance(env, Simulator) else env
        if isinstance(env, EnvBase):
            return self._limited(self._own(env, batched=bool(more)), limit)
        if isinstance(env, gymnasium.Env):
            env = pass_cost_on(env) if self.reading.get("cost") in (True, "cost") else env
            env = gymnasium.wrappers.TimeLimit(env, limit) if limit and limit > 0 else env
            return GymEnv(self._wrapped(env), **self.reading)
        if hasattr(env, "possible_agents"):
            return self._limited(PettingZooEnv(self._wrapped(env), **self.reading), limit)
        raise TypeError(
            f"{self.name} must make one env: a gymnasium.Env, a PettingZoo ParallelEnv or an rlkit "
            f"EnvBase or Simulator. It made a {type(env).__name__}."
        )

    def _construct(self, more: dict[str, Any]) -> tuple[Any, int | None]:
        """The env, and the time limit if it is still to be applied."""
        limited = isinstance(self.source, str) or (
            self.is_rlkits() and self._takes("max_episode_steps")
        )
        kwargs = self.with_limit() if limited else self.kwargs
        # An env may change a list that it is given, which the next one must not see.
        kwargs = {k: copy.deepcopy(v) if type(v) in (list, dict) else v for k, v in kwargs.items()}
        rendering = {"render_mode": self.render_mode} if self.render_mode else {}
        if isinstance(self.source, str):
            return make_registered(self.source, **rendering | kwargs), None
        if self.is_rlkits() and "float_dtype" in self.reading:
            kwargs["float_dtype"] = self.reading["float_dtype"]
        signature = inspect.signature(self.source)
        open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        told = self._takes("render_mode") or (open_ended and not self.is_rlkits())
        kwargs = (rendering if told else {}) | kwargs | more
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            odd = next((key for key in kwargs if key not in signature.parameters), "")
            raise TypeError(
                f"{self.name} cannot be made with the keywords {kwargs}: {error}."
                f"{suggest(odd, signature.parameters)} It takes {signature}. Give them with "
                "--env-kwargs, or from Python env_kwargs=."
            ) from None
        try:
            env = self.source(**kwargs)
        except Exception as error:
            error.add_note(f"It happened while {self.name} was made with the keywords {kwargs}.")
            raise
        if rendering and not told and hasattr(env, "unwrapped"):
            env.unwrapped.render_mode = self.render_mode
        return env, None if limited else self.limit

    def _wrapped(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            try:
                env = wrapper(env)
            except Exception as error:
                error.add_note(
                    f"It happened while {getattr(wrapper, '__name__', wrapper)} wrapped "
                    f"{self.name}. A wrapper is called with the env alone: for one that takes "
                    "more, name a function of your own that passes it."
                )
                raise
        return env

    def _own(self, env: EnvBase, *, batched: bool) -> EnvBase:
        """An rlkit env, if all that was asked for applies to it."""
        asked = {key: value for key, value in self.reading.items() if key not in READING[-2:]}
        asked["info_metrics"] = {*asked.get("info_metrics", ())} - {SUCCESS}
        if odd := [key for key, value in {**asked, "wrappers": self.wrappers}.items() if value]:
            raise ValueError(
                f"{self.name} is a native task, which has no info to take a cost or metrics from, "
                f"takes no wrappers and renders no pixels. Leave out {odd[0]}=, or the flag that "
                "sets it, such as --cost-key or --speed-limit."
            )
        if env.batch_size and not batched:
            raise ValueError(
                f"{self.name} makes a batch of {tuple(env.batch_size)} envs. Make one, or name a "
                "class that takes batch_size."
            )
        if any(is_learning(transform) for transform, _ in stepper_of(env).transforms()):
            raise ValueError(
                f"{self.name} keeps running statistics, which the envs of an evaluation would "
                "lack. Take its VecNorm out: recipes normalise by themselves."
            )
        return env

    def _limited(self, env: EnvBase, limit: int | None) -> EnvBase:
        if limit:
            env = TransformedEnv(env, StepCounter(limit, out_key=(ASIDE, "step_count")))
            env.time_limit = limit
        stepper_of(env).hides_transforms = True
        return env
