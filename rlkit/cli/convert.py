"""`rlkit convert FILE... --out PATH [flags]`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from rlkit._keys import show
from rlkit._tensordicts import flatten
from rlkit.data import dataset_info, episode_returns, save_dataset
from rlkit.data.columns import as_array
from rlkit.data.continuity import DONE, TERMINATED, observation_paths
from rlkit.data.datasets.ends import LEFT_OUT, LoadOptions
from rlkit.data.datasets.files import read_dataset
from rlkit.data.datasets.format import MANIFEST, refuse_used
from rlkit.data.datasets.rows import Scratch
from rlkit.data.tables.loading import read_tables
from rlkit.data.tables.options import TableOptions

_TABLES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".xlsx")
_SHOWN_ROWS, _SHOWN_LABELS = 1000, 20
_FOLD = 256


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
        data, left_out = _read(flags)
        sources = [str(file) for file in flags.files]
        save_dataset(data, flags.out, metadata={"files": sources, "left_out": left_out})
    except (ValueError, KeyError, OSError) as error:
        named = re.findall(r"\b(\w+)=", str(error))
        if ways := [f"--{n.replace('_', '-')}" for n in dict.fromkeys(named) if n in vars(flags)]:
            error.add_note(f"As flags: {', '.join(ways)}.")
        raise
    print(*_summary(data), *_columns(data), sep="\n")
    for entry in left_out:
        rows = entry["rows"]
        listed = f"row{'s' * bool(rows[1:])} {_some(rows, _SHOWN_ROWS)}"
        print(f"Left out of {entry['where']}, {LEFT_OUT[entry['why']]}: {listed}")
    print(f"{'No row was left out. ' * (not left_out)}The dataset is in {flags.out}")


def _some(values: Sequence[Any], count: int) -> str:
    more = f" and {len(values) - count:,} more, which {MANIFEST} lists"
    return ", ".join(map(repr, values[:count])) + more * (len(values) > count)


def _read(flags: _Convert) -> tuple[Any, list[dict[str, Any]]]:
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
        return read_tables(flags.files, flags, load), load.left_out
    parts: Any = [read_dataset(file.expanduser(), load) for file in flags.files]
    return torch.cat(parts) if parts[1:] else parts[0], load.left_out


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
                told = f"a category of {len(labels):,}: {_some(labels, _SHOWN_LABELS)}"
            else:
                low, high = (side[column.position] for side in ranges[column.key])
                told = f"an amount from {low:.6g} to {high:.6g}"
            yield f"{role} {column.name}: {told}"
    for key in paid if info.action_columns else ranges:
        low, high = ranges[key]
        name = key[-1].capitalize() if key in paid else f"{show(key)} {list(leaves[key].shape[1:])}"
        yield f"{name}: from {low.min():.6g} to {high.max():.6g}"


def _range(column: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest value of each element of a row."""
    rows = as_array(column).reshape(len(column), -1)
    whole = len(rows) - len(rows) % _FOLD  # NumPy is slow to reduce short rows, so they are joined.
    wide = rows[:whole].reshape(-1, _FOLD, rows.shape[1])
    folded = [wide.min(0), wide.max(0)] if whole else []
    extremes = np.concatenate([*folded, rows[whole:]])
    return extremes.min(0), extremes.max(0)
