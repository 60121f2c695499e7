"""A batch of envs from an id, a class or a function."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

import torch

from rlkit._extras import installed
from rlkit._keys import suggest
from rlkit._numbers import whole
from rlkit.envs.adapters.envpool import EnvPoolEnv, envpool_ids
from rlkit.envs.adapters.envpool_twins import pool_stands_in
from rlkit.envs.adapters.gym_ids import registered_id, unknown_id
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.base import EnvBase
from rlkit.envs.blueprint import READING, Blueprint, find_env, find_wrapper
from rlkit.envs.names import env_name
from rlkit.envs.parallel import ParallelEnv
from rlkit.envs.serial import SerialEnv
from rlkit.envs.tasks import TASKS

Backend = Literal["auto", "envpool", "gymnasium", "native"]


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
            `"module:Name"`. Modules are found in the working folder too.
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
    reading = {key: options.pop(key) for key in READING if key in options}
    limit, render_mode = options.pop("max_episode_steps", None), options.pop("render_mode", None)
    plan = Blueprint(
        name,
        find_env(name),
        {**options, **(env_kwargs or {})},
        limit,
        [find_wrapper(env_name(wrapper)) for wrapper in wrappers],
        render_mode or ("rgb_array" if reading.get("from_pixels") else None),
        reading,
    )
    if backend == "auto":
        backend = _choose(plan, num_workers)
        print(f"rlkit: {name} runs on the {backend} backend.", file=sys.stderr)
    if backend == "native" and isinstance(plan.source, str):
        if name not in TASKS:
            raise ValueError(f"There is no native task {name!r}. There are {', '.join(TASKS)}.")
        plan = replace(plan, source=TASKS[name])

    env: EnvBase
    if backend == "envpool":
        env = _pool(plan, num_envs, device, num_workers)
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


def _choose(plan: Blueprint, num_workers: int | None) -> Backend:
    import gymnasium

    name = plan.source
    if not isinstance(name, str):
        return "native" if plan.is_rlkits() else "gymnasium"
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


def _compared(plan: Blueprint) -> dict[str, Any]:
    """The options that could tell EnvPool's task from Gymnasium's. No twin has a mask."""
    options = {**plan.reading, **plan.with_limit()}
    logged = [name for name in options.pop("info_metrics", ()) if name != SUCCESS]
    if logged:
        options["info_keys"] = [*options.get("info_keys", ()), *logged]
    return {name: value for name, value in options.items() if name != "masks"}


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
