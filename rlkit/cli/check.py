"""`rlkit check ENV [flags]`."""

import textwrap

from rlkit.cli.flags import Keywords, parse
from rlkit.envs.make import Backend
from rlkit.training import RunConfig
from rlkit.training.runs.env_report import report


def run(arguments: list[str]) -> None:
    """Parse the flags and check."""
    parse(_check, arguments, "rlkit check")


def _check(
    env: str,
    /,
    env_kwargs: Keywords = None,
    wrappers: tuple[str, ...] = (),
    max_episode_steps: int | None = None,
    info_metrics: tuple[str, ...] = (),
    cost_key: str | None = None,
    masks: bool = True,
    backend: Backend = "auto",
    steps: int = 2000,
) -> None:
    """Play an env at random, and say what would stop or spoil training. Either exits with 1.

    Args:
        env: An id, module:Id-v0, or module:Name of a class or function that makes the env.
        env_kwargs: Keywords for the env's constructor, as in '{"size": 3}'.
        wrappers: module:Name of classes or functions that wrap the env, the first innermost.
        max_episode_steps: A time limit, in place of any that the env was registered with.
        info_metrics: Numbers in the env's info to log.
        cost_key: The entry of the env's info that holds each step's cost.
        masks: Look for an action mask in info and in a method action_masks().
        backend: The simulator.
        steps: How long to play. A slow env stops after ten seconds.
    """
    config = RunConfig(
        env=env,
        env_kwargs=env_kwargs or {},
        wrappers=wrappers,
        max_episode_steps=max_episode_steps,
        info_metrics=info_metrics,
        cost_key=cost_key,
        masks=masks,
        backend=backend,
    )
    problems = 0
    for kind, text in report(config, steps):
        print(textwrap.fill(text, 100, initial_indent=f"{kind:<13}", subsequent_indent=" " * 13))
        problems += kind == "PROBLEM"
    if problems:
        print(f"{problems} problem{'s' * (problems > 1)} would spoil training.")
        raise SystemExit(1)
    print("Nothing was found that would stop or spoil training.")
