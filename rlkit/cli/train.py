"""`rlkit train ALGO ENV [flags]`."""

import argparse
import os
from pathlib import Path
from typing import Any

from rlkit.cli.flags import parse
from rlkit.recipes import ALGORITHMS
from rlkit.recipes.common.registry import find_recipe, read_config
from rlkit.training import RunConfig
from rlkit.training.runs.scores import cut_note

_USAGE = f"rlkit train ALGO ENV [flags], where ALGO is one of {', '.join(ALGORITHMS)}"


def run(arguments: list[str]) -> None:
    """Train with the settings that are tuned for the env, as changed by the flags."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(
            f"usage: {_USAGE}.\n`rlkit train ALGO ENV --help` lists the flags and their defaults."
        )
        return
    if not arguments or arguments[0].startswith("-"):
        raise ValueError(f"Name an algorithm first: {_USAGE}.")
    algorithm, *flags = arguments
    recipe = find_recipe(algorithm)
    if flags and not flags[0].startswith("-"):
        env = flags.pop(0)
    elif {"-h", "--help"} & set(flags):
        env = "ENV"
    else:
        raise ValueError(f"Name an env after the algorithm: rlkit train {algorithm} CartPole-v1.")
    default = _resumed(algorithm, env, flags) or recipe.defaults(env)
    config = parse(type(default), flags, f"rlkit train {algorithm} {env}", default=default)
    if "--wrappers" not in flags:  # They keep the mark of the run folder that named them.
        config.wrappers = default.wrappers
    summary = recipe.train(config)
    # The ranks have left their process group by now, so only torchrun's variables tell them apart.
    if "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0":
        _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    mode = (
        f"after {summary['compile_seconds']:.1f} s of compiling"
        if summary["compiled"]
        else "eagerly"
    )
    unit = "frames" if summary["frames"] else "updates"
    print(f"Trained for {summary[unit]:,} {unit} in {summary['train_seconds']:.1f} s, {mode}.")
    for part, seconds in (profile := summary.get("profile", {})).items():
        print(f"  {part:<20}{seconds:8.1f} s {seconds / sum(profile.values()):5.0%}")
    print(f"The policy, the metrics and curve.png are in {summary['out']}")
    if summary.get("eval_cut"):
        print(cut_note(summary["eval_cut"], summary["eval_episodes"]))
    if "eval_success" in summary:
        print(f"Successes in {summary['eval_episodes']} episodes: {summary['eval_success']:.0%}")
    if "eval_cost" in summary:
        print(f"Mean cost of {summary['eval_episodes']} episodes: {summary['eval_cost']:.2f}")
    print(f"Mean return of {summary['eval_episodes']} episodes: {summary['eval_return']:.2f}")


def _resumed(algorithm: str, env: str, flags: list[str]) -> RunConfig | None:
    """The settings of the run that the flags ask to resume, if it has been started."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    parser.add_argument("--out", nargs="?")
    parser.add_argument("--device", nargs="?")  # The run's own may not exist on this machine.
    given, _ = parser.parse_known_args(flags)
    if not (given.resume and given.out and Path(given.out, "config.json").exists()):
        return None
    config = read_config(Path(given.out), **({"device": given.device} if given.device else {}))
    if (config.algorithm, config.env) != (algorithm, env):
        raise ValueError(
            f"The run in {given.out} has the algorithm {config.algorithm} and the env "
            f"{config.env}, not {algorithm} and {env}. Name those, or choose another --out."
        )
    config.env = env  # The user has named it, and not only the folder.
    return config
