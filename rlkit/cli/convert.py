"""`rlkit convert FILE... --out PATH [flags]`."""

import ast
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from rlkit._keys import show
from rlkit._tensordicts import flatten
from rlkit.data import TableColumn, dataset_info, episode_returns, save_dataset
from rlkit.data.columns import as_array
from rlkit.data.continuity import DONE, TERMINATED, observation_paths
from rlkit.data.datasets.ends import LEFT_OUT, LoadOptions
from rlkit.data.datasets.files import read_dataset
from rlkit.data.datasets.format import MANIFEST, refuse_used
from rlkit.data.datasets.rows import Scratch
from rlkit.data.tables.loading import read_tables
from rlkit.data.tables.options import TableOptions

_TABLES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".xlsx")
_SHOWN_ROWS, _SHOWN_LABELS = 5, 20
_FOLD = 256  # Rows that `_range` joins into one.
# The patterns that find an option such as `episode_end="truncated"` in a message.
_TEXT = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_NUMBER = r"inf|-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
_VALUE = rf"{_TEXT}|\[{_TEXT}(?:, {_TEXT})*\]|\{{{_TEXT}: {_TEXT}\}}|True|False|{_NUMBER}"
# Quoted text and paths are the user's own, and stay as they are.
_OPTION = re.compile(rf"(?<!\S)(?:{_TEXT}|(\w+)=({_VALUE})?(?=[.,]?(?:\s|$)))")


@dataclass(kw_only=True)
class _Convert(TableOptions):
    """Make a dataset of tables with a row for each step, or of what `load_dataset` reads."""

    files: tyro.conf.Positional[list[Path]]
    """CSV, TSV or Parquet files, whose columns the flags name. Or .npz, HDF5 or Minari data."""
    out: Path
    """A new or empty folder for the dataset."""
    keys: tuple[str, ...] = ()
    """For arrays, the entries whose names do not show their roles, as in action=torque."""
    check: bool = True
    """For arrays, refuse values that are not finite, and end episodes at jumps."""
    scratch_dir: Path | None = None
    """Where the data waits if it needs over half of the free memory."""


def run(arguments: list[str]) -> None:
    """Parse the flags, convert, and print what was understood."""
    flags = tyro.cli(_Convert, args=arguments, prog="rlkit convert")
    try:
        refuse_used(flags.out.expanduser())
        data, load = _read(flags)
        sources = [str(file) for file in flags.files]
        save_dataset(data, flags.out, metadata={"files": sources, "left_out": load.left_out})
    except (ValueError, KeyError, OSError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (_OPTION.sub(_as_flag, error.args[0]),)
        raise
    print(*_summary(data), *_columns(data), *load.notes, sep="\n")
    for entry in load.left_out:
        rows = entry["rows"]
        listed = f"row{'s' * (len(rows) > 1)} {_some(rows[:_SHOWN_ROWS], len(rows))}"
        print(f"Left out of {entry['where']}, {LEFT_OUT[entry['why']]}: {listed}")
    complete = "" if load.left_out else "No row was left out. "
    print(f"{complete}The dataset is in {flags.out}")


def _as_flag(found: re.Match[str]) -> str:
    """An option that a message spells as in Python, as it is typed on the command line."""
    name, spelled = found.groups()
    if name not in {each.name for each in fields(_Convert)}:
        return found[0]
    flag = name.replace("_", "-")
    if spelled in (None, "True", "False"):
        return f"--no-{flag}" if spelled == "False" else f"--{flag}"
    value = ast.literal_eval(spelled) if spelled[0] in "'\"[{" else spelled
    if isinstance(value, dict):
        value = [f"{role}={entry}" for role, entry in value.items()]
    return f"--{flag} {shlex.join(value if isinstance(value, list) else [value])}"


def _some(shown: Sequence[Any], total: int) -> str:
    more = f" and {total - len(shown):,} more, which {MANIFEST} lists"
    return ", ".join(map(str, shown)) + (more if total > len(shown) else "")


def _read(flags: _Convert) -> tuple[Any, LoadOptions]:
    if wrong := [pair for pair in flags.keys if "=" not in pair]:
        raise ValueError(f"--keys takes pairs such as action=torque, but got {wrong[0]!r}.")
    keys = dict(pair.split("=", 1) for pair in flags.keys)
    scratch = Scratch(flags.scratch_dir)
    load = LoadOptions(keys, flags.max_episode_steps, flags.episode_end, flags.check, scratch)
    for_tables = [
        each.name
        for each in fields(TableOptions)
        if getattr(flags, each.name) != each.default and not hasattr(load, each.name)
    ]
    if for_tables or any(file.suffix.lower() in _TABLES for file in flags.files):
        if keys or not flags.check:
            raise ValueError("--keys and --no-check are for arrays. For a table, leave them out.")
        return read_tables(flags.files, flags, load), load
    parts: Any = [read_dataset(file.expanduser(), load) for file in flags.files]
    return torch.cat(parts) if len(parts) > 1 else parts[0], load


def _spread(values: torch.Tensor) -> str:
    return f"{values.min():.6g} to {values.max():.6g}, mean {values.double().mean():.6g}"


def _summary(data: Any) -> Iterator[str]:
    lasts = data[DONE][:, 0].nonzero()[:, 0]
    terminated = int(data[TERMINATED][lasts].sum())
    yield (
        f"{len(data):,} transitions in {len(lasts):,} episode{'s' * (len(lasts) > 1)}: "
        f"{terminated:,} terminated, {len(lasts) - terminated:,} truncated"
    )
    yield f"Lengths: {_spread(lasts.diff(prepend=torch.tensor([-1])))}"
    if ("next", "reward") in flatten(data):
        yield f"Returns: {_spread(episode_returns(data))}"


def _columns(data: Any) -> Iterator[str]:
    """The range or the labels of each column, or else of each entry."""
    info, leaves = dataset_info(data), flatten(data)
    keys = [*observation_paths(tuple(leaves)), *(key for key in leaves if key[0] == "action")]
    paid = [key for key in leaves if key[0] == "next" and key[-1] in ("reward", "cost")]
    ranges = {key: _range(leaves[key]) for key in (*keys, *paid)}
    for role, columns in (
        ("Observation", info.observation_columns),
        ("Action", info.action_columns),
    ):
        for column in columns:
            if labels := column.labels:
                counts = _counts(column, columns, as_array(leaves[column.key]))
                rarest = sorted(np.argsort(counts, kind="stable")[:_SHOWN_LABELS])
                shown = [f"{labels[index]!r} ({counts[index]:,})" for index in rarest]
                told = f"a category of {len(labels):,}: {_some(shown, len(labels))}"
            else:
                low, high = (side[column.position] for side in ranges[column.key])
                told = f"an amount from {low:.6g} to {high:.6g}"
            yield f"{role} {column.name}: {told}"
    for key in paid if info.action_columns else ranges:
        low, high = ranges[key]
        name = key[-1].capitalize() if key in paid else f"{show(key)} {list(leaves[key].shape[1:])}"
        yield f"{name}: from {low.min():.6g} to {high.max():.6g}"


def _counts(column: TableColumn, columns: Sequence[TableColumn], indices: np.ndarray) -> np.ndarray:
    """How many transitions have each label. The columns of an action share one index."""
    sharing = [each for each in columns if each.key == column.key]
    own = np.unravel_index(indices, [len(each.labels) for each in sharing])[sharing.index(column)]
    return np.bincount(own, minlength=len(column.labels))


def _range(column: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest value of each element of a row."""
    rows = as_array(column).reshape(len(column), -1)
    whole = len(rows) - len(rows) % _FOLD  # NumPy is slow to reduce short rows, so they are joined.
    wide = rows[:whole].reshape(-1, _FOLD, rows.shape[1])
    folded = [wide.min(0), wide.max(0)] if whole else []
    extremes = np.concatenate([*folded, rows[whole:]])
    return extremes.min(0), extremes.max(0)
