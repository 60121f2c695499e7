"""`rlkit train ALGO ENV [flags]`."""

import os
import shlex
import sys
from typing import Any

from rlkit.cli.flags import parse
from rlkit.recipes import ALGORITHMS
from rlkit.recipes.common.configuring import configure, read_flags
from rlkit.recipes.common.registry import find_recipe
from rlkit.training.estimation.estimate import report
from rlkit.training.runs.scores import acting_note, cut_note

_USAGE = (
    f"rlkit train ALGO ENV [flags], where ALGO is one of {', '.join(ALGORITHMS)}, or the file or "
    "module of your own recipe"
)
_CONFIG = "--config FILE.toml reads settings from a file. Flags override them."
_HELP = ("-h", "--help")


def run(arguments: list[str]) -> None:
    """Train with the settings that are tuned for the env, as changed by the flags."""
    if arguments and arguments[0] in _HELP:
        listing = "`rlkit train ALGO ENV --help` lists the flags and their defaults."
        print(f"usage: {_USAGE}.", listing, _CONFIG, sep="\n")
        return
    if not arguments or arguments[0].startswith("-"):
        raise ValueError(f"Name an algorithm first: {_USAGE}.")
    name, *flags = arguments
    recipe = find_recipe(name)
    env = flags.pop(0) if flags and not flags[0].startswith("-") else ""
    try:
        given = read_flags(recipe, [flag for flag in flags if flag not in _HELP], env)
    except ValueError as error:  # The parser of the other commands exits with 2 as well.
        print("rlkit: error:", error, file=sys.stderr)
        raise SystemExit(2) from None
    if {*_HELP} & {*flags}:
        offline = hasattr(recipe.Config, "dataset")
        shown = configure(recipe, "" if offline else "ENV", **given)
        about = f"{type(shown).__doc__}\n\n{_CONFIG}"
        prog = f"rlkit train {name} {env or ('[ENV]' if offline else 'ENV')}"
        parse(type(shown), ["--help"], prog, default=shown, description=about)
    config = configure(recipe, env, **given)
    config.command = shlex.join(["rlkit", "train", *arguments])
    summary = recipe.train(config)
    if summary is None:
        raise TypeError(f"train() of {name} returned nothing. End it with `return run.finish()`.")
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
    if (best := summary.get(f"best_{unit}")) is not None:
        print(f"The policy is the best one, from after {best:,} {unit}.")
    for part, seconds in (profile := summary.get("profile", {})).items():
        print(f"  {part:<20}{seconds:8.1f} s {seconds / sum(profile.values()):5.0%}")
    files = ", the metrics and curve.png" if "eval_return" in summary else " and the metrics"
    print(f"The policy{files} are in {summary['out']}")
    print(acting_note(summary.get("act_by", "mode")))
    if "estimated_return" in summary:
        print(report(summary))
    if summary.get("eval_cut"):
        print(cut_note(summary["eval_cut"], summary["eval_episodes"]))
    if "eval_success" in summary:
        print(f"Successes in {summary['eval_episodes']} episodes: {summary['eval_success']:.0%}")
    if "eval_cost" in summary:
        print(f"Mean cost of {summary['eval_episodes']} episodes: {summary['eval_cost']:.2f}")
    if "eval_return" in summary:
        print(f"Standard deviation of the returns: {summary['eval_return_std']:.2f}")
        print(f"Mean return of {summary['eval_episodes']} episodes: {summary['eval_return']:.2f}")
