"""A batch of envs from an id."""

import sys
from functools import partial
from typing import Any, Literal, get_args

import torch

from rlkit._extras import installed
from rlkit._keys import suggest
from rlkit._numbers import whole
from rlkit.envs.adapters.envpool import EnvPoolEnv, envpool_ids, pool_options
from rlkit.envs.adapters.gym import GymEnv, unknown_id
from rlkit.envs.base import EnvBase
from rlkit.envs.serial import SerialEnv
from rlkit.envs.tasks import TASKS

Backend = Literal["auto", "envpool", "gymnasium", "native"]


def make_env(
    env_id: str,
    num_envs: int = 1,
    backend: Backend = "auto",
    *,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> EnvBase:
    """`num_envs` envs as one batch. Further keywords go to the backend's env.

    `"auto"` takes the fastest simulator that is installed, has the id and takes the options, and
    names it on standard error. `env.backend` names it too.

    >>> env = make_env("CartPole-v1", 4, backend="gymnasium", seed=0)
    >>> env.batch_size, env.backend
    (torch.Size([4]), 'gymnasium')
    """
    if backend not in get_args(Backend):
        raise ValueError(
            f"There is no backend {backend!r}.{suggest(backend, get_args(Backend))} "
            f"The backends are {', '.join(get_args(Backend))}."
        )
    num_envs = whole("num_envs", num_envs)
    if backend == "auto":
        backend = _choose(env_id, options)
        print(f"rlkit: {env_id} runs on the {backend} backend.", file=sys.stderr)
    if backend != "gymnasium" and options.pop("from_pixels", False):
        raise ValueError(f'Only backend="gymnasium" renders pixels, not "{backend}".')
    if backend == "native" and options.pop("cost", None) is not None:
        raise ValueError(
            f"{env_id} is a native task, which has no info to take a cost from. Leave out cost=, "
            "--cost-key and --speed-limit."
        )
    env: EnvBase
    if backend == "envpool":
        env = EnvPoolEnv(env_id, num_envs, device=device, **options)
    elif backend == "gymnasium":
        env = SerialEnv(num_envs, partial(GymEnv, env_id, **options), device=device)
    elif env_id in TASKS:
        env = TASKS[env_id](batch_size=(num_envs,), device=device, **options)
    else:
        raise ValueError(f"There is no native task {env_id!r}. There are {', '.join(TASKS)}.")
    env.backend = backend
    if seed is not None:
        env.set_seed(seed)
    return env


def _choose(env_id: str, options: dict[str, Any]) -> Backend:
    import gymnasium

    in_gymnasium = env_id in gymnasium.registry or ":" in env_id
    pooled = envpool_ids() if installed("envpool") else []
    if env_id in pooled and (not in_gymnasium or _pool_stands_in(env_id, options)):
        return "envpool"
    if in_gymnasium:
        return "gymnasium"
    if env_id in TASKS:
        return "native"
    raise unknown_id(env_id, "any installed backend", [*gymnasium.registry, *pooled, *TASKS])


def _pool_stands_in(env_id: str, options: dict[str, Any]) -> bool:
    """Whether EnvPool takes the options, and gives the keys that Gymnasium would."""
    known = {*pool_options(env_id), "info_keys", "cost", "float_dtype"}
    return known.issuperset(options) and not env_id.startswith(("Blackjack", "MiniGrid", "BabyAI"))
