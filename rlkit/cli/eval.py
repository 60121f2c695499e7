"""`rlkit eval DIR [flags]`."""

from pathlib import Path

import torch
import tyro

from rlkit.cli.flags import given
from rlkit.envs.make import Backend
from rlkit.recipes import load_policy
from rlkit.training import SavedRun
from rlkit.training.runs.scores import cut_note, means, play


def run(arguments: list[str]) -> None:
    """Parse the flags and evaluate."""
    tyro.cli(_eval, args=arguments, prog="rlkit eval")


def _eval(
    folder: Path,
    /,
    episodes: int | None = None,
    seed: int | None = None,
    env: str | None = None,
    wrappers: tuple[str, ...] | None = None,
    backend: Backend | None = None,
    device: str = "cpu",
    video: bool = False,
) -> None:
    """Score the policy of a run on raw observations. The last line is the mean return.

    Args:
        folder: A folder that `rlkit train` filled.
        episodes: By default, as many as the run's own evaluation played.
        seed: By default, that of the run's own evaluation.
        env: The run's env, named again if the folder may not name it by itself, or another.
        wrappers: Likewise, its wrappers.
        backend: By default, the simulator that the run trained on.
        device: Where the policy runs.
        video: Also record one episode, as a new GIF in the folder.
    """
    changes = given(env=env, wrappers=wrappers, backend=backend)
    policy, config = load_policy(folder, device=device, **changes)
    seed = config.eval_seed if seed is None else seed
    episodes = config.eval_episodes if episodes is None else episodes
    torch.set_num_threads(config.threads)
    if video:
        from rlkit.training.runs.video import record

        print(f"Recorded {record(config, policy, seed, folder)}")
    result = play(config, policy, episodes, seed, SavedRun(folder).longest_episode())
    returns, found = result["return"], means(result)
    if found["eval_cut"]:
        print(cut_note(int(found["eval_cut"]), episodes))
    for name, value in found.items():
        if name.startswith("eval_info_"):
            print(f"Mean {name.removeprefix('eval_')}: {value:.4g}")
    if "eval_success" in found:
        print(f"Successes in {episodes} episodes: {found['eval_success']:.0%}")
    if "cost" in result:
        print(f"Mean cost of {episodes} episodes: {result['cost'].mean():.2f}")
    print(
        f"{config.algorithm} on {config.env}, {episodes} episodes: standard deviation "
        f"{returns.std(correction=0):.2f}, from {returns.min():.2f} to {returns.max():.2f}. "
        "Mean return:"
    )
    print(f"{returns.mean():.2f}")
