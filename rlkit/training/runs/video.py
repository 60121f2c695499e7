"""A recording of one episode."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from rlkit._disk import unused_path
from rlkit._extras import missing, require
from rlkit._seeding import seeded
from rlkit.envs import EnvBase
from rlkit.envs.base import attribute_of, scoring
from rlkit.envs.names import registered_id
from rlkit.envs.predictor import interaction_of
from rlkit.envs.rollout import Policy
from rlkit.training.runs.config import RunConfig

_LONGEST = 1000  # Frames. A GIF is built in memory.


def record(config: RunConfig, policy: Policy, seed: int, folder: Path) -> Path:
    """Play an episode, and write it to a GIF in `folder` that does not exist yet."""
    image = require("PIL.Image", "Recording a video", "video")
    config, frames = replace(config), []  # A copy, whose backend may change.
    if ":" not in config.env and registered_id(config.env):  # Only Gymnasium's simulators render.
        config.backend = "gymnasium"
    options: dict[str, Any] = {} if config.backend == "envpool" else {"render_mode": "rgb_array"}
    with (
        seeded(seed),
        config.make_env(1, **options) as env,
        torch.no_grad(),
        scoring(policy),
        set_interaction_type(interaction_of(policy)),
    ):
        td = env.reset(seed=seed)
        for _ in range(_LONGEST):
            frame = _rendered(env, config)
            frames.append(image.fromarray(_seen(td, config) if frame is None else frame))
            transition, td = env.step_and_maybe_reset(policy(td))
            if transition["next", "done"].any():
                break
    path = unused_path(folder / "video.gif")
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=30, loop=0)
    return path


def _rendered(env: EnvBase, config: RunConfig) -> Any:
    """The frame that the env draws, if it does."""
    from gymnasium.error import DependencyNotInstalled

    try:
        frame = attribute_of(env, "render")()
    except DependencyNotInstalled as error:
        raise missing(f"Rendering {config.env}", "gymnasium[classic-control]", "video") from error
    except (AttributeError, NotImplementedError):
        return None
    frame = frame[0] if isinstance(frame, list) else frame  # A container asks its members.
    return np.array(frame, np.uint8) if np.ndim(frame) in (2, 3) else None


def _seen(td: Any, config: RunConfig) -> Any:
    """The picture that the policy observes, or the newest of a stack, as in Atari."""
    seen = td.get("observation", None)
    if not isinstance(seen, torch.Tensor) or seen.dtype != torch.uint8 or seen.ndim not in (3, 4):
        raise ValueError(
            f"{config.env} neither renders nor observes frames, so it has no video. Give it a "
            "method render() that returns a [height, width, 3] array of bytes."
        )
    return (seen[0] if seen.ndim == 3 or seen.shape[-1] == 3 else seen[0, -1]).cpu().numpy()
