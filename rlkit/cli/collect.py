"""`rlkit collect RUN... --frames N --out PATH [flags]`."""

from pathlib import Path

import torch
import tyro

from rlkit.cli.flags import given
from rlkit.envs.make import Backend
from rlkit.recipes import collect_dataset


def run(arguments: list[str]) -> None:
    """Parse the flags and collect."""
    tyro.cli(_collect, args=arguments, prog="rlkit collect")


def _collect(
    runs: list[str],
    /,
    frames: int,
    out: Path,
    deterministic: bool = False,
    seed: int = 0,
    num_envs: int = 8,
    recipe: str | None = None,
    env: str | None = None,
    wrappers: tuple[str, ...] | None = None,
    backend: Backend | None = None,
    device: str = "cpu",
    threads: int = 1,
    progress: bool = True,
) -> None:
    """Gather a dataset of raw transitions, in equal parts from the policies of runs.

    Args:
        runs: Folders that `rlkit train` filled. RUN:untrained is a run's policy before training,
            and RUN:random takes random actions in its env.
        frames: Transitions in all.
        out: A new or empty folder for the dataset.
        deterministic: Take each policy's mode instead of sampling.
        seed: Seeds the envs and the sampling.
        num_envs: The most envs that are stepped together.
        recipe: The file or module of your own recipe, if it is not where the runs have it.
        env: The runs' env, named again if a folder may not name it by itself.
        wrappers: Likewise, its wrappers.
        backend: By default, the simulator that each run trained on.
        device: Where the policies run.
        threads: Torch threads. Small networks are fastest on one.
        progress: Show a progress bar.
    """
    torch.set_num_threads(threads)
    sources = collect_dataset(
        runs,
        out,
        frames=frames,
        deterministic=deterministic,
        seed=seed,
        num_envs=num_envs,
        progress=progress,
        device=device,
        **given(recipe=recipe, env=env, wrappers=wrappers, backend=backend),
    )
    for number, source in enumerate(sources):
        means = "".join(f", mean {n} {source[n]:.2f}" for n in ("return", "cost") if n in source)
        print(
            f"Source {number}, {source['run']}: {source['frames']:,} frames, "
            f"{source['episodes']:,} whole episodes{means}"
        )
    print(f"The dataset is in {out}")
