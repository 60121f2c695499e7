"""`rlkit sweep ALGO[,ALGO] ENV[,ENV] [flags]`."""

import argparse
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlkit.experiments import sweep
from rlkit.experiments.jobs import LOGS, having
from rlkit.experiments.sweeping import OUT, SEEDS
from rlkit.recipes.common.configuring import read_flags, read_text
from rlkit.recipes.common.registry import find_recipe
from rlkit.training.runs.values import from_words

_USAGE = "rlkit sweep ALGO[,ALGO] [ENV[,ENV]] [flags]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rlkit sweep",
        _USAGE,
        "Train every combination. The same command again skips finished runs, and resumes others.",
        "Any flag of `rlkit train` applies to all runs of the algorithms that have it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--seeds", "--seed", nargs="+", type=int, metavar="N", help="by default 0 1 2 3 4")
    example = "settings and the values to try, as in lr=3e-4,1e-3 hidden_sizes=[64,64],[256]"
    add("--grid", nargs="+", action="extend", default=[], metavar="NAME=A,B", help=example)
    add("--out", metavar="DIR", help=f"the folder that holds the runs, by default {OUT}")
    add("--jobs", type=int, metavar="N", help="runs at once, by default as many as the cores hold")
    add("--slurm", action="store_true", help="submit the runs to Slurm, which requeues them")
    example = """submitit's options, as in '{"partition": "cpu", "time": 120}'"""
    add("--slurm-options", metavar="JSON", help=example)
    checking = "first build each variant on each env, and refuse if any cannot be"
    add("--check", action=argparse.BooleanOptionalAction, default=True, help=checking)
    return parser


def run(arguments: list[str]) -> None:
    """Parse the flags, train, and raise if any run failed."""
    count = next((i for i, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    own, flags = _parser().parse_known_args(arguments[count:])
    if count not in (1, 2):
        raise ValueError(f"Name the algorithms and then the envs, with commas between: {_USAGE}.")
    recipes = [find_recipe(name) for name in _split(arguments[0])]
    grid = _grid(recipes, own.grid)
    settings = _settings(recipes, flags, grid)
    settings.pop("resume", None)
    env, seed, out = (settings.pop(name, None) for name in ("env", "seed", "out"))
    out = own.out or out or OUT
    if own.slurm_options and not own.slurm:
        raise ValueError("--slurm-options needs --slurm.")
    options = from_words("--slurm-options", [own.slurm_options or "{}"], dict)
    outcomes = sweep(
        recipes,
        _split(arguments[1]) if count == 2 else env or (),
        seeds=own.seeds or (SEEDS if seed is None else [seed]),
        grid=grid,
        out=out,
        jobs=own.jobs,
        slurm=options if own.slurm else None,
        check=own.check,
        **settings,
    )
    failed = [outcome for outcome in outcomes if outcome.error]
    if len(failed) < len(outcomes):
        command = shlex.join(["rlkit", "compare", f"./{out}" if out.startswith("-") else out])
        print(f"{len(outcomes) - len(failed)} of {len(outcomes)} runs finished. Next: {command}")
    if failed:
        raise RuntimeError(
            f"{len(failed)} of {len(outcomes)} runs failed, and the same command tries them again. "
            f"Their output is in {Path(out, LOGS)}."
            + "".join(f"\n  {outcome.folder.name}: {outcome.error}" for outcome in failed)
        )


def _settings(
    recipes: Sequence[ModuleType], flags: Sequence[str], grid: Collection[str]
) -> dict[str, Any]:
    """What the flags of `rlkit train` give. Each is read by the first recipe that takes it."""
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    settings: dict[str, Any] = {}
    for words in sorted(groups, key=lambda words: not _is_file(words)):
        overridden = grid if _is_file(words) else ()
        refusals = []
        for recipe in recipes:
            try:
                found = read_flags(recipe, words).items()
                settings |= {name: value for name, value in found if name not in overridden}
                break
            except ValueError as error:
                refusals.append(str(error))
        else:
            raise ValueError(" ".join(dict.fromkeys(refusals)))
    return settings


def _is_file(words: Sequence[str]) -> bool:
    return words[0].partition("=")[0] == "--config"


def _grid(recipes: Sequence[ModuleType], entries: Sequence[str]) -> dict[str, list[Any]]:
    grid = {}
    for entry in entries:
        key, _, values = entry.partition("=")
        name = key.replace("-", "_")
        try:
            if not values or name in grid:
                raise ValueError("Name each setting once, with its values, as in lr=3e-4,1e-3.")
            recipe = having(name, recipes)[0]
            grid[name] = [read_text(recipe, name, _as_words(text)) for text in _split(values)]
        except ValueError as error:
            raise ValueError(f"--grid {entry} is refused: {error}") from None
    return grid


def _split(text: str) -> list[str]:
    """The parts between the commas that lie outside brackets and outside JSON's strings."""
    parts = re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL)
    found, depth = [""], 0
    for part in parts:
        depth += (part in ("(", "[", "{")) - (part in (")", "]", "}"))
        if part == "," and not depth:
            found.append("")
        else:
            found[-1] += part
    if depth or not all(map(str.strip, found)):
        raise ValueError(f"{text!r} has an empty part between its commas, or an unclosed bracket.")
    return [each.strip() for each in found]


def _as_words(text: str) -> str:
    """`[64,64]` and `(64,64)` as a flag would have them: `64 64`."""
    if text[0] + text[-1] not in ("[]", "()"):
        return text
    return " ".join(text[1:-1].replace(",", " ").replace('"', "").split())
