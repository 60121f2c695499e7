"""A dataset as half of an off-policy run's batches: `--prior-data PATH`."""

import copy
from functools import lru_cache
from typing import Any

import torch
from tensordict import TensorDictBase

from rlkit.data import load_dataset
from rlkit.envs import DescribedEnv, RewardSum, TransformedEnv
from rlkit.envs.transforms.base import has_statistics
from rlkit.recipes.common.transitions import Transitions


def prior_options(config: Any, env: Any) -> dict[str, Any]:
    """The keywords of a `MixedReplayBuffer` for `config.prior_data`, if that fits the `env`.

    Its rows pass through the env's transforms, so both halves of a batch have the same rewards, the
    same scale of actions and the same stacks of frames.
    """
    transforms = [each for each in env.transform if not isinstance(each, RewardSum)]
    if drifting := next(filter(has_statistics, transforms), None):
        raise ValueError(
            f"A {type(drifting).__name__} changes as the run goes on, so prior data would not "
            "match the rows in the buffer. Leave it out: the networks standardise their inputs."
        )
    raw = DescribedEnv(env.base_env.specs, env.batch_size.numel())
    described = TransformedEnv(raw, *copy.deepcopy(transforms))
    data = load_dataset(config.prior_data, episode_end=config.episode_end)
    options = {"frames": config.frame_stack, "action_scale": config.action_scale}
    rows = Transitions(data, described, config.env, config.clip_actions, **options)
    batches = lru_cache(8)(lambda count: rows.batches(count, "cpu"))

    def draw(count: int) -> TensorDictBase:
        # A single step is learned from alike wherever in its episode it lies.
        return next(batches(count)).set("is_init", torch.zeros(count, 1, dtype=torch.bool))

    return {"prior": draw, "fingerprint": rows.fingerprint}
