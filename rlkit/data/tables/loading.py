"""A dataset from tables with a row for each step."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tensordict import TensorDict

from rlkit.data.datasets.ends import EpisodeEnd, LoadOptions
from rlkit.data.datasets.files import numbered
from rlkit.data.datasets.info import DatasetInfo
from rlkit.data.datasets.rows import Scratch
from rlkit.data.tables.options import TableOptions


def load_table(
    source: Any,
    *,
    observation: str | Sequence[str],
    action: str | Sequence[str],
    reward: str,
    episode: str | Sequence[str] | None = None,
    episode_end: EpisodeEnd | None = None,
    time: str | Sequence[str] | None = None,
    max_gap: float | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    done: str | None = None,
    is_init: str | None = None,
    max_episode_steps: int | None = None,
    next_observation: str | Sequence[str] = (),
    cost: str | None = None,
    categories: str | Sequence[str] = (),
    amounts: str | Sequence[str] = (),
    episode_scope: Literal["table", "file", "run"] | None = None,
    in_order: bool = False,
    reward_row: Literal["same", "next"] | None = None,
    empty_reward: Literal["zero"] | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    time_zone: str | None = None,
    encoding: str = "utf-8",
    scratch_dir: str | os.PathLike[str] | None = None,
) -> TensorDict:
    """Read a log with a row for each step: a CSV, TSV or Parquet file, a data frame, or a list.

    The amounts among `observation` become the vector "observation", in the order given, and each
    category an index under its own name. `dataset_info` has the names and labels. What the table
    leaves open is refused, with the option that settles it. `rlkit convert --help` lists them.

    >>> log = {"day": [1, 2, 1, 2], "level": [1.5, 7, 2.5, 8], "valve": ["on", "off", "on", "on"]}
    >>> data = load_table(
    ...     log | {"profit": [0, 0, 3, 4]},
    ...     observation="level", action="valve", reward="profit",
    ...     episode="day", episode_end="terminated",
    ... )
    >>> data["observation"].flatten().tolist(), data["action"].tolist()
    ([1.5, 2.5, 7.0, 8.0], [1, 1, 0, 1])
    """
    given = {
        name: value for name, value in locals().items() if name in TableOptions.__annotations__
    }
    load = LoadOptions({}, max_episode_steps, episode_end, scratch=Scratch(scratch_dir))
    return read_tables(source, TableOptions(**given), load)


def read_tables(source: Any, options: TableOptions, load: LoadOptions) -> TensorDict:
    """As `load_table`. It notes in `load` which rows it leaves out, and what else to check."""
    from rlkit.data.tables.log import Log  # Polars is imported only now.
    from rlkit.data.tables.steps import Steps

    if (gap := options.max_gap) is not None and not (options.time and gap > 0):
        raise ValueError(f"max_gap={gap} must be positive, and needs a column for time=.")
    sources = [
        Path(each).expanduser() if isinstance(each, str | os.PathLike) else each
        for each in (source if isinstance(source, list | tuple) and source else [source])
    ]
    log = Log(sources, options, load.scratch)
    for sheet in log.sheets:
        load.leave_out(sheet.where, "title", list(range(1, sheet.header_row)))
        load.leave_out(sheet.where, "empty", sheet.skipped)
    if unused := log.names["unused"]:
        load.notes.append(f"Unused columns: {', '.join(unused)}")
    if not options.time:
        load.notes.append("The order of the rows was taken as the order of each episode's steps.")
    load.notes += log.far_values()
    info = DatasetInfo(log.observation_columns, log.action_columns)
    leaves = Steps(log, options, load).transitions(load.scratch)
    return numbered(leaves, log.sheets[0].where, info, load)
