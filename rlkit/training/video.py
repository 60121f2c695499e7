"""A recording of one episode."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlkit._extras import require
from rlkit.envs.runner import Policy
from rlkit.training.config import RunConfig
from rlkit.training.files import unused

_LONGEST = 1000  # Frames. A GIF is built in memory.


def record(config: RunConfig, policy: Policy, seed: int, folder: Path) -> Path:
    """Play an episode, and write it to a GIF in `folder` that does not exist yet."""
    import gymnasium

    image = require("PIL.Image", "Recording a video", "video")
    if rendered := config.env in gymnasium.registry:  # Only Gymnasium's simulators render.
        env = replace(config, backend="gymnasium").make_env(1, from_pixels=True)
    else:
        env = config.make_env(1)
    frames = []
    with env, torch.no_grad(), set_interaction_type(InteractionType.DETERMINISTIC):
        td = env.reset(seed=seed)
        for _ in range(_LONGEST):
            frames.append(
                image.fromarray(td["pixels"][0].cpu().numpy() if rendered else _seen(td, config))
            )
            transition, td = env.step_and_maybe_reset(policy(td))
            if transition["next", "done"].any():
                break
    path = unused(folder / "video.gif")
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=30, loop=0)
    return path


def _seen(td: Any, config: RunConfig) -> Any:
    """The newest frame of a stack that the policy observes, as in Atari."""
    stack = td.get("observation", None)
    if stack is None or stack.dtype != torch.uint8 or stack.ndim != 4:
        raise ValueError(f"{config.env} neither renders nor observes frames, so it has no video.")
    return stack[0, -1].cpu().numpy()
