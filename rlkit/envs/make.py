"""A batch of envs from an id, a class or a function."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from rlkit._extras import installed
from rlkit._keys import ASIDE, suggest
from rlkit._numbers import whole
from rlkit.envs.adapters.envpool import EnvPoolEnv, envpool_ids
from rlkit.envs.adapters.envpool_twins import pool_stands_in
from rlkit.envs.adapters.gym import GymEnv
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.adapters.pettingzoo import PettingZooEnv
from rlkit.envs.arrays import SimulatorEnv
from rlkit.envs.base import EnvBase, stepper_of
from rlkit.envs.names import env_name, find, find_env, make_registered, registered_id, unknown_id
from rlkit.envs.parallel import ParallelEnv
from rlkit.envs.serial import SerialEnv
from rlkit.envs.simulator import Simulator
from rlkit.envs.tasks import TASKS
from rlkit.envs.transforms.base import is_learning
from rlkit.envs.transforms.env import TransformedEnv
from rlkit.envs.transforms.episode import StepCounter

Backend = Literal["auto", "envpool", "gymnasium", "native"]

_READING = ("info_keys", "info_metrics", "from_pixels", "cost", "masks", "float_dtype")
"""The options that say what an adapter reads from its simulator."""
_MOST_SIMULATORS, _MOST_NATIVE_ENVS = 2**14, 2**20


def make_env(
    env_id: str | Callable[..., Any],
    num_envs: int = 1,
    backend: Backend = "auto",
    *,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[str | Callable[[Any], Any]] = (),
    num_workers: int | None = None,
    **options: Any,
) -> EnvBase:
    """`num_envs` envs as one batch.

    Args:
        env_id: An id, `"module:Id-v0"` if importing that module registers it, or a class or a
            function that makes a Gymnasium, PettingZoo or rlkit env or a `Simulator`, also as
            `"module:Name"`. Modules are found in the working folder too. One that takes
            `num_envs` makes the whole batch, such as a `TensorVectorEnv`, and gets `device` too.
        backend: `"auto"` takes EnvPool where that is the same task, and names its choice on
            standard error and in `env.backend`.
        env_kwargs: Go to the env's constructor.
        wrappers: Classes or functions that wrap each env, the first innermost.
        num_workers: Step the envs in this many processes.
        options: `max_episode_steps`, and those of `GymEnv`. Any other goes to the constructor.

    >>> env = make_env("CartPole-v1", 4, backend="gymnasium", seed=0)
    >>> env.batch_size, env.backend
    (torch.Size([4]), 'gymnasium')
    """
    if backend not in get_args(Backend):
        raise ValueError(
            f"There is no backend {backend!r}.{suggest(backend, get_args(Backend))} "
            f"The backends are {', '.join(get_args(Backend))}."
        )
    name, num_envs = env_name(env_id), whole("num_envs", num_envs)
    check_count(num_envs, native=True)
    reading = {key: options.pop(key) for key in _READING if key in options}
    for key in {"info_keys", "info_metrics"} & reading.keys():
        reading[key] = [reading[key]] if isinstance(reading[key], str) else reading[key]
    limit, render_mode = options.pop("max_episode_steps", None), options.pop("render_mode", None)
    plan = Blueprint(
        name,
        find_env(name),
        {**options, **(env_kwargs or {})},
        limit,
        [find(env_name(wrapper)) for wrapper in wrappers],
        render_mode or ("rgb_array" if reading.get("from_pixels") else None),
        reading,
    )
    if backend == "auto":
        backend = _choose(plan, num_workers)
        print(f"rlkit: {name} runs on the {backend} backend.", file=sys.stderr)
        if backend == "gymnasium" and _is_gymnasiums(name):
            plan.kwargs.pop("num_threads", None)  # It was meant for EnvPool, and sets only speed.
    if backend == "native" and isinstance(plan.source, str):
        if name not in TASKS:
            raise ValueError(f"There is no native task {name!r}. There are {', '.join(TASKS)}.")
        plan = replace(plan, source=TASKS[name])

    check_count(num_envs, native=plan.makes_batch() or (plan.takes_batch() and not num_workers))
    env: EnvBase
    if backend == "envpool":
        env = _pool(plan, num_envs, device, num_workers)
    elif plan.makes_batch():
        env = plan.make_batch(num_envs, device, num_workers)
    elif num_workers:
        env = ParallelEnv(num_envs, plan.make, num_workers, device=device)
    elif plan.takes_batch():
        env = plan.make(batch_size=(num_envs,)).to(device)
    else:
        env = SerialEnv(num_envs, plan.make, device=device)
    env.backend = backend
    if seed is not None:
        env.set_seed(seed)
    return env


def check_count(num_envs: int, *, native: bool) -> None:
    """Refuse more envs than a machine can hold. `native` ones are rows of the same tensors."""
    if num_envs > (_MOST_NATIVE_ENVS if native else _MOST_SIMULATORS):
        raise ValueError(
            f"num_envs={num_envs:,} is beyond the limit, which is {_MOST_SIMULATORS:,} simulators, "
            f"or {_MOST_NATIVE_ENVS:,} envs of a task that is written in tensors. Lower it."
        )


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

    def logged(self) -> list[str]:
        """The `info_metrics`, less the one that every evaluation looks for."""
        return [name for name in self.reading.get("info_metrics", ()) if name != SUCCESS]

    def is_rlkits(self) -> bool:
        """Whether the source is a class that is written for rlkit."""
        return isinstance(self.source, type) and issubclass(self.source, EnvBase | Simulator)

    def _takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.source).parameters

    def takes_batch(self) -> bool:
        """Whether one object can be the whole batch."""
        return self.is_rlkits() and self._takes("batch_size")

    def makes_batch(self) -> bool:
        """Whether the source is to be told the number of envs, and returns them all."""
        if isinstance(self.source, str) or "num_envs" in self.kwargs:
            return False
        return self._takes("num_envs")

    def make_batch(self, num_envs: int, device: Any, num_workers: int | None) -> EnvBase:
        """The batch from such a source."""
        if num_workers:
            raise ValueError(f"{self.name} steps all its envs at once. Leave out num_workers.")
        placed = self._takes("device") and "device" not in self.kwargs
        env, limit = self._construct(
            {"num_envs": num_envs} | ({"device": device} if placed else {})
        )
        if not isinstance(env, EnvBase):
            raise TypeError(
                f"{self.name} takes num_envs, so it must make an rlkit env of that many, but it "
                f"made a {type(env).__name__}. Name a function that wraps it in TensorVectorEnv."
            )
        if env.batch_size != (num_envs,):
            raise ValueError(
                f"{self.name} was asked for num_envs={num_envs}, and made a batch of shape "
                f"{tuple(env.batch_size)}. To use some of a simulator's envs, return "
                "TensorVectorEnv(simulator, num_envs)."
            )
        return self._limited(self._own(env.to(device), batched=True), limit)

    def make(self, **more: Any) -> EnvBase:
        """A new env. `more` goes to the constructor."""
        import gymnasium

        from rlkit.envs.adapters.gym_simulator import pass_cost_on

        env, limit = self._construct(more)
        env = SimulatorEnv(env) if isinstance(env, Simulator) else env
        if isinstance(env, EnvBase):
            return self._limited(self._own(env, batched=bool(more)), limit)
        if isinstance(env, gymnasium.Env):
            env = pass_cost_on(env) if self.reading.get("cost") in (True, "cost") else env
            env = gymnasium.wrappers.TimeLimit(env, limit) if limit else env
            return GymEnv(self._wrapped(env), **self.reading)
        if hasattr(env, "possible_agents"):
            return self._limited(self._pettingzoo(env), limit)
        raise TypeError(
            f"{self.name} must make one env: a gymnasium.Env, a PettingZoo ParallelEnv or an rlkit "
            f"EnvBase or Simulator. It made a {type(env).__name__}."
        )

    def _construct(self, more: dict[str, Any]) -> tuple[Any, int | None]:
        """The env, and the time limit if it is still to be applied."""
        ours = self.is_rlkits() or self.makes_batch()
        limited = isinstance(self.source, str) or (ours and self._takes("max_episode_steps"))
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
        told = self._takes("render_mode") or (open_ended and not ours)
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
        return env, None if limited or self.limit == -1 else self.limit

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

    def _pettingzoo(self, env: Any) -> EnvBase:
        reading = dict(self.reading)
        if odd := [key for key in ("info_keys", "from_pixels", "cost") if reading.pop(key, None)]:
            raise ValueError(
                f"{self.name} is a PettingZoo env, for which there is no {odd[0]}=. Leave it out, "
                "or the flag that sets it, such as --cost-key or --speed-limit."
            )
        return PettingZooEnv(self._wrapped(env), **reading)

    def _own(self, env: EnvBase, *, batched: bool) -> EnvBase:
        """An rlkit env, if all that was asked for applies to it."""
        asked = {**self.reading, "info_metrics": self.logged(), "wrappers": self.wrappers}
        kind = "batch of tensors" if self.makes_batch() else "native task"
        if odd := [key for key in asked if asked[key] and key not in ("masks", "float_dtype")]:
            raise ValueError(
                f"{self.name} is a {kind}, which has no info to take a cost or metrics from, "
                f"takes no wrappers and renders no pixels. Leave out {odd[0]}=, or the flag that "
                "sets it, such as --cost-key or --speed-limit."
            )
        if env.batch_size and not batched:
            raise ValueError(
                f"{self.name} makes a batch of {tuple(env.batch_size)} envs. Make one, or name a "
                "class that takes batch_size or a function that takes num_envs."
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


def _choose(plan: Blueprint, num_workers: int | None) -> Backend:
    import gymnasium

    name = plan.source
    if not isinstance(name, str):
        return "native" if plan.is_rlkits() or plan.makes_batch() else "gymnasium"
    registered = registered_id(name)
    # Gymnasium keeps the ids of its retired MuJoCo tasks only to raise an error.
    entry_point = gymnasium.registry[registered].entry_point if registered else None
    retired = getattr(entry_point, "__module__", "") == "gymnasium.envs" and installed("envpool")
    if registered and not retired:
        plain = not (plan.wrappers or plan.render_mode or num_workers) and registered == name
        pooled = plain and installed("envpool") and pool_stands_in(name, _compared(plan))
        return "envpool" if pooled else "gymnasium"
    if name in TASKS:
        return "native"
    if name in (pooled_ids := envpool_ids() if installed("envpool") else []):
        return "envpool"
    raise unknown_id(name, "any installed backend", [*gymnasium.registry, *pooled_ids, *TASKS])


def _is_gymnasiums(name: str) -> bool:
    import gymnasium

    entry_point = getattr(gymnasium.registry.get(name), "entry_point", "")
    return str(entry_point).startswith("gymnasium.envs.")


def _compared(plan: Blueprint) -> dict[str, Any]:
    """The options that could tell EnvPool's task from Gymnasium's. No twin has a mask."""
    options = {**plan.reading, **plan.with_limit()}
    if logged := plan.logged():
        options["info_keys"] = [*options.get("info_keys", ()), *logged]
    return {name: value for name, value in options.items() if name not in ("masks", "info_metrics")}


def _pool(plan: Blueprint, num_envs: int, device: Any, num_workers: int | None) -> EnvBase:
    if not isinstance(plan.source, str) or plan.wrappers or plan.reading.get("from_pixels"):
        raise ValueError(
            f"EnvPool runs only its own tasks, without wrappers and without rendering pixels. "
            f'Run {plan.name} with backend="gymnasium".'
        )
    options = {**plan.reading, **plan.with_limit()}
    options = {k: v for k, v in options.items() if k not in ("masks", "from_pixels")}
    options |= {"num_threads": num_workers} if num_workers else {}
    options |= {"render_mode": plan.render_mode} if plan.render_mode else {}
    return EnvPoolEnv(str(plan.source), num_envs, device=device, **options)
