"""`rlkit eval DIR [flags]`."""

from pathlib import Path

import torch
import tyro

from rlkit.envs.make import Backend
from rlkit.recipes import load_policy
from rlkit.training.scores import play


def run(arguments: list[str]) -> None:
    """Parse the flags and evaluate."""
    tyro.cli(_eval, args=arguments, prog="rlkit eval")


def _eval(
    folder: Path,
    /,
    episodes: int | None = None,
    seed: int | None = None,
    backend: Backend | None = None,
    device: str = "cpu",
    video: bool = False,
) -> None:
    """Score the policy of a run on raw observations. The last line is the mean return.

    Args:
        folder: A folder that `rlkit train` filled.
        episodes: By default, as many as the run's own evaluation played.
        seed: By default, that of the run's own evaluation.
        backend: By default, the simulator that the run trained on.
        device: Where the policy runs.
        video: Also record one episode, as a new GIF in the folder.
    """
    policy, config = load_policy(folder, device=device, **({"backend": backend} if backend else {}))
    seed = config.eval_seed if seed is None else seed
    episodes = config.eval_episodes if episodes is None else episodes
    torch.set_num_threads(config.threads)
    if video:
        from rlkit.training.video import record

        print(f"Recorded {record(config, policy, seed, folder)}")
    result = play(config, policy, episodes, seed)
    returns = result["return"]
    if "cost" in result:
        print(f"Mean cost of {episodes} episodes: {result['cost'].mean():.2f}")
    print(
        f"{config.algorithm} on {config.env}, {episodes} episodes: standard deviation "
        f"{returns.std(correction=0):.2f}, from {returns.min():.2f} to {returns.max():.2f}. "
        "Mean return:"
    )
    print(f"{returns.mean():.2f}")
