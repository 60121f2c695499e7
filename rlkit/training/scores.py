"""Scoring the policy of a run."""

import torch
from tensordict import TensorDict

from rlkit._tensordicts import flatten
from rlkit.collectors import evaluate
from rlkit.envs.runner import Policy
from rlkit.training.config import RunConfig

_EVALUATION_ENVS = 20


def play(config: RunConfig, policy: Policy, episodes: int, seed: int) -> TensorDict:
    """What `evaluate` finds for a policy that takes raw observations, on a fresh env."""
    gpus = [config.device] if torch.device(config.device).type == "cuda" else []
    with (
        torch.random.fork_rng(devices=gpus),
        config.make_env(max(1, min(episodes, _EVALUATION_ENVS))) as env,
    ):
        return evaluate(env, policy, episodes, seed=seed)


def means(result: TensorDict) -> dict[str, float]:
    """`eval_NAME` for each entry of an evaluation. A lone reward would only repeat the return."""
    leaves = flatten(result)
    rewards = {path: leaves.pop(path) for path in list(leaves) if path[0] == "returns"}
    gains = rewards.keys() - {("returns", "cost")}
    leaves |= {path[1:]: value for path, value in rewards.items() if len(gains) > 1}
    return {"_".join(("eval", *path)): v.float().mean().item() for path, v in leaves.items()}


def score(config: RunConfig, policy: Policy, episodes: int, seed: int) -> torch.Tensor:
    """The returns of a policy that takes raw observations, on a fresh env."""
    return play(config, policy, episodes, seed)["return"]
