"""Scoring a policy."""

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rlkit._keys import Path
from rlkit._numbers import whole
from rlkit.envs import EnvBase, VecNorm
from rlkit.envs.base import check_is_env
from rlkit.envs.layout import is_cost
from rlkit.envs.runner import Policy, Runner
from rlkit.envs.state import scoring
from rlkit.envs.transforms.inference import InferencePolicy

_STEPS_AT_ONCE = 25


def evaluate(
    env: EnvBase,
    policy: Policy | None = None,
    episodes: int = 10,
    *,
    seed: int | None = None,
    deterministic: bool = True,
    max_steps: int = 1_000_000,
) -> TensorDict:
    """Run exactly `episodes` episodes, and give the `"return"` and `"length"` of each.

    Each env of a batch plays a fixed share, since the first episodes to finish would be the short
    ones. The policy takes its mode unless `deterministic` is false, and acts at random if it is
    None. Running statistics are frozen, `VecNorm` leaves rewards unscaled, and the global
    generator is left as it was. `"return"` adds up all rewards, averaged over a group's members;
    `("returns", key)` has each on its own. Costs add up apart, to `"cost"`. `max_steps` guards
    against endless episodes.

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
    num_envs = env.batch_size.numel()
    shares = [len(range(row, episodes, num_envs)) for row in range(num_envs)]
    chunks: list[dict[Path, Tensor]] = []
    finished, age = torch.zeros(2, num_envs, dtype=torch.int64)
    mode = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
    devices = [env.device] if env.device.type == "cuda" else []
    runner = Runner(env, policy)
    with (
        scoring(env),
        scoring(policy),
        set_interaction_type(mode),
        torch.random.fork_rng(devices),
    ):
        if seed is not None:
            torch.manual_seed(seed) if devices else torch.default_generator.manual_seed(seed)
        while (unfinished := finished < torch.tensor(shares)).any():
            if age[unfinished].max() > max_steps:
                raise RuntimeError(
                    f"An episode has not ended after {max_steps} steps. Give the env a time limit, "
                    "such as StepCounter(max_steps)."
                )
            chunks.append(_rewards_and_ends(env, runner.run(_STEPS_AT_ONCE)))
            ends = chunks[-1]["done",].sum(1)
            finished, age = finished + ends, (age + _STEPS_AT_ONCE) * (ends == 0)

    steps = {path: torch.cat([chunk[path] for chunk in chunks], 1) for path in chunks[0]}
    done = steps.pop(("done",))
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
    return result


def _normalises(module: nn.Module) -> bool:
    return any(isinstance(part, VecNorm) and part._observations for part in module.modules())


def _rewards_and_ends(env: EnvBase, data: TensorDict) -> dict[Path, Tensor]:
    """The rewards of active members and the root's `done`, as `[envs, time, ...]` on the CPU."""
    columns: dict[Path, Tensor] = {("done",): data["next", "done"].squeeze(-1)}
    for path in env.specs.reward.leaves():
        columns[path] = data["next", *path]
        for group in env.specs.done_groups:
            if path[:-1] == group.key and columns[path].shape == data[group.path("active")].shape:
                columns[path] = columns[path] * data[group.path("active")]
    rank = len(env.batch_size)
    return {path: value.reshape(-1, *value.shape[rank:]).cpu() for path, value in columns.items()}
