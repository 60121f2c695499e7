"""Scoring a policy."""

from typing import Literal

import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type
from torch import Tensor, nn
from tqdm import tqdm

from rlkit._keys import ASIDE, KeyPath
from rlkit._numbers import whole
from rlkit._seeding import seeded
from rlkit.collectors.compiled import make_runner
from rlkit.envs import EnvBase, TransformedEnv, VecNorm
from rlkit.envs.adapters.infos import SUCCESS
from rlkit.envs.base import check_is_env, scoring, stepper_of
from rlkit.envs.layout import METRICS, is_cost
from rlkit.envs.predictor import interaction_of
from rlkit.envs.rollout import Policy
from rlkit.envs.transforms.episode import Cutoff
from rlkit.envs.transforms.inference import InferencePolicy

_STEPS_AT_ONCE = 25
_CUT: KeyPath = (ASIDE, "cut")


def evaluate(
    env: EnvBase,
    policy: Policy | None = None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool | None = None,
    max_steps: int = 1_000_000,
    cut_at: int | None = None,
    progress: bool = False,
    compile: bool | Literal["strict"] = False,
) -> TensorDict:
    """Run exactly `episodes` episodes, and give the `"return"` and `"length"` of each.

    Each env of a batch plays a fixed share, since the first episodes to finish would be the short
    ones. The policy takes its mode, unless its `act_by` is `"sampling"`, as `load_policy` may have
    set it. `deterministic` overrides that. With no policy, actions are random.

    Running statistics are frozen, `VecNorm` leaves rewards unscaled, and the global generators,
    which `seed` seeds too, are left as they were. `"return"` adds up all rewards, averaged over a
    group's members; `("returns", key)` has each on its own. Costs add up apart, to `"cost"`.

    An episode that is still running after `cut_at` steps ends there, and is marked in `"cut"`.
    Without that, one of over `max_steps` is an error. For each of the env's `info_metrics`,
    `("info", name)` is its mean over the episode and `("info", name + "_last")` its last value,
    or NaN if it never came. The last `is_success` is `"success"`.

    `compile` is as in `Collector`. It pays from a few hundred steps of the batch on.

    >>> from rlkit.envs import GymEnv
    >>> evaluate(GymEnv("Pendulum-v1"), episodes=2)["length"].tolist()
    [200, 200]
    """
    check_is_env(env)
    episodes = whole("episodes", episodes)
    if isinstance(policy, InferencePolicy) and _normalises(policy) and _normalises(env):
        raise ValueError(
            "Both the env and the inference policy hold running statistics, so observations would "
            "be normalised twice. Give it an env without transforms."
        )
    if seed is not None:
        env.set_seed(seed)
    if cut_at is not None:
        env, max_steps = _cutting(env, whole("cut_at", cut_at)), cut_at + _STEPS_AT_ONCE
    num_envs = env.batch_size.numel()
    shares = [len(range(row, episodes, num_envs)) for row in range(num_envs)]
    chunks: list[dict[KeyPath, Tensor]] = []
    finished, age = torch.zeros(2, num_envs, dtype=torch.int64)
    devices = [env.device] if env.device.type == "cuda" else []
    runner = make_runner(env, policy, compile)
    with (
        scoring(env),
        scoring(policy),
        set_interaction_type(interaction_of(policy, deterministic)),
        seeded(seed, devices),
        tqdm(
            desc="evaluating",
            total=episodes,
            unit="episode",
            disable=not progress,
            delay=1,
            leave=False,
        ) as bar,
    ):
        while (unfinished := finished < torch.tensor(shares)).any():
            if age[unfinished].max() > max_steps:
                raise RuntimeError(
                    f"An episode has not ended after {max_steps} steps. Give the env a time limit, "
                    "such as StepCounter(max_steps), or pass cut_at."
                )
            chunks.append(_rewards_and_ends(env, runner.run(_STEPS_AT_ONCE)))
            ends = chunks[-1]["done",].sum(1)
            finished, age = finished + ends, (age + _STEPS_AT_ONCE) * (ends == 0)
            bar.set_postfix_str(f"{len(chunks) * _STEPS_AT_ONCE:,} steps", refresh=False)
            bar.update(int(finished.minimum(torch.tensor(shares)).sum()) - bar.n)

    steps = {path: torch.cat([chunk[path] for chunk in chunks], 1) for path in chunks[0]}
    done, cut = steps.pop(("done",)), steps.pop(_CUT, None)
    metrics = {path[-1]: steps.pop(path) for path in list(steps) if path[:-1] == METRICS}
    # Episode e of env r goes to row e * num_envs + r, and all beyond the shares to a spare row.
    rows = ((done.cumsum(1) - done.long()) * num_envs + torch.arange(num_envs)[:, None]).flatten()
    rows = rows.clamp_max(episodes)

    def per_episode(values: Tensor) -> Tensor:
        totals = values.new_zeros(episodes + 1, *values.shape[2:])
        return totals.index_add_(0, rows, values.flatten(0, 1))[:episodes]

    returns = {
        path: per_episode(values.double()).squeeze(-1).float() for path, values in steps.items()
    }
    result = TensorDict({("returns", *path): value for path, value in returns.items()}, [episodes])
    result["return"] = torch.zeros(episodes)
    for path, value in returns.items():
        total = "cost" if is_cost(path) else "return"
        result[total] = result.get(total, 0) + value.reshape(episodes, -1).mean(1)
    result["length"] = per_episode(torch.ones_like(done, dtype=torch.int64))
    if cut is not None:
        result["cut"] = per_episode(cut.squeeze(-1).long()).bool()
    for name, values in metrics.items():
        sums, count = per_episode(values).unbind(-1)
        came = values[..., 1].flatten() > 0
        steps_with = torch.arange(len(came))[came]
        last = rows.new_zeros(episodes + 1).scatter_reduce_(0, rows[came], steps_with, "amax")
        final = values[..., 0].flatten()[last[:episodes]].where(count > 0, torch.nan)
        if name != SUCCESS:
            result["info", name], result["info", f"{name}_last"] = sums / count, final
        elif count.any():  # Some envs mention it only when they succeed.
            result["success"] = final.nan_to_num() != 0
    return result


def _cutting(env: EnvBase, steps: int) -> EnvBase:
    """`env` with a time limit. It draws the same episodes and random actions."""
    limited = TransformedEnv(env, Cutoff(steps, out_key=_CUT))
    stepper_of(limited).random = stepper_of(env).random
    return limited


def _normalises(module: nn.Module) -> bool:
    """Whether it standardises any observation by running statistics."""
    return any(
        isinstance(part, VecNorm)
        and part.input_specs is not None
        and any(key in part.input_specs.observation for key in part.in_keys)
        for part in module.modules()
    )


def _rewards_and_ends(env: EnvBase, data: TensorDict) -> dict[KeyPath, Tensor]:
    """The rewards of active members, `done` and the metrics, as `[envs, time, ...]` on the CPU."""
    columns: dict[KeyPath, Tensor] = {("done",): data["next", "done"].squeeze(-1)}
    for path in env.specs.reward.leaves():
        columns[path] = data["next", *path]
        for group in env.specs.done_groups:
            if path[:-1] == group.key and columns[path].shape == data[group.path("active")].shape:
                columns[path] = columns[path] * data[group.path("active")]
    columns |= {p: data["next", *p] for p in env.specs.reported if p == _CUT or p[:-1] == METRICS}
    rank = len(env.batch_size)
    return {path: value.reshape(-1, *value.shape[rank:]).cpu() for path, value in columns.items()}
