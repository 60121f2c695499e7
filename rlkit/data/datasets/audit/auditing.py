"""Looking for the faults that RL data tends to have.

The checks here are exact: each fault shows for certain in one step, or in a step and its successor.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from tensordict import TensorDictBase

from rlkit._keys import KeyPath, own_path, show, suggest
from rlkit._numbers import whole
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.continuity import (
    DONE,
    EPISODE,
    FLAGS,
    IS_INIT,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    differ,
)
from rlkit.data.datasets import format as own_format
from rlkit.data.datasets.audit.chunks import Chunk, Finding, Kind, Report, chunks
from rlkit.data.datasets.audit.heuristics import Repeats, Resets, TimeLimits
from rlkit.data.datasets.ends import LoadOptions
from rlkit.data.datasets.files import convert
from rlkit.data.datasets.info import dataset_info
from rlkit.data.datasets.rows import not_finite
from rlkit.data.datasets.streams import Stream, streams_of
from rlkit.specs import Composite, Spec


def audit(
    data: TensorDictBase | ReplayBuffer | str | os.PathLike[str],
    *,
    action_spec: Spec | Composite | None = None,
    max_episode_steps: int | None = None,
    ignore: Iterable[str] = (),
) -> list[Finding]:
    """The faults in a rollout `[*envs, time]`, a buffer or a dataset. Clean data has none.

    It reads chunk by chunk and changes nothing.

    Args:
        data: Transitions in order, a buffer or its state, or a path that `load_dataset` takes.
        action_spec: The env's. By default, the one that a dataset at a path has recorded.
        max_episode_steps: The env's time limit. Without it, the episodes' lengths must show it.
        ignore: Kinds of finding to leave out.

    >>> from rlkit.envs import GymEnv
    >>> data = GymEnv("Pendulum-v1").rollout(10)
    >>> audit(data)
    []
    >>> data["next", "reward"][3] = float("nan")
    >>> print(*audit(data))
    non-finite: ("next", "reward") at row 3: it holds a NaN or an infinity.
    """
    kinds, ignore = get_args(Kind), [ignore] if isinstance(ignore, str) else list(ignore)
    for name in ignore:
        if name not in kinds:
            raise ValueError(
                f"There is no kind of finding {name!r}.{suggest(name, kinds)} The kinds are "
                f"{', '.join(kinds)}."
            )
    if max_episode_steps is not None:
        max_episode_steps = whole("max_episode_steps", max_episode_steps)
    if isinstance(data, str | os.PathLike):
        source = Path(data).expanduser()
        if (source / own_format.MANIFEST).is_file():
            data, _ = own_format.read(source, verify=True)
        else:
            data = convert(source, LoadOptions(check=False, for_audit=True))
        if action_spec is None:
            action_spec = dataset_info(data).action_spec
    report, indices = Report(), dataset_info(data).indices
    with streams_of(data) as streams:
        specs = _action_specs(action_spec, streams)
        flags, resets, repeats = _Flags(report), Resets(report), Repeats(report)
        limits = TimeLimits(report, max_episode_steps)
        for chunk in chunks(streams):
            _check_finite(chunk, report)
            _check_actions(chunk, report, specs, indices)
            _check_continuity(chunk, report)
            for check in (flags, resets, repeats, limits):
                check.see(chunk)
        resets.finish(streams)
        for judge in (flags, repeats, limits):
            judge.finish()
    findings = [finding for finding in report.findings() if finding.kind not in ignore]
    return sorted(findings, key=lambda finding: kinds.index(finding.kind))


def _action_specs(spec: Spec | Composite | None, streams: list[Stream]) -> dict[KeyPath, Spec]:
    """The specs that the actions can be held against. Refuses data that is not transitions."""
    if not streams:
        raise ValueError("There is nothing to audit: the data has no rows.")
    row = streams[0].read(0, 1)
    if not {DONE, TERMINATED, TRUNCATED} & row.keys():
        raise KeyError(
            f"An audit needs {show(DONE)} to find the episodes. The data holds {show(*row)}."
        )
    if spec is None:
        return {}
    if not isinstance(spec, Spec | Composite):
        raise TypeError(f"action_spec must be a spec, such as env.action_spec, but got {spec!r}.")
    specs = {}
    for path, leaf in ({(): spec} if isinstance(spec, Spec) else spec.leaves()).items():
        path = ("action", *path) if not path or ("action", *path) in row else path
        if path not in row:
            raise KeyError(f"action_spec has {show(path)}, but the data holds {show(*row)}.")
        if row[path].shape[1:] != leaf.shape:
            raise ValueError(
                f"{show(path)} has shape {tuple(row[path].shape[1:])} in each step, but "
                f"action_spec is {leaf}. Pass the spec of the env that the data came from."
            )
        specs[path] = leaf
    return specs


def _check_finite(chunk: Chunk, report: Report) -> None:
    """NaNs and infinities, under any key."""
    for path in chunk.arrays:
        steps = chunk.start + not_finite(path, chunk[path])
        report.add("non-finite", path, "it holds a NaN or an infinity.", chunk.stream, steps)


def _check_actions(
    chunk: Chunk, report: Report, specs: Mapping[KeyPath, Spec], indices: bool
) -> None:
    """Actions that the env would not take. `specs` have the actions' shapes."""
    for path, spec in specs.items():
        rows = chunk[path]
        actions = torch.tensor(rows).view(len(rows), *spec.shape)
        inside = spec.in_range(actions if indices else actions - getattr(spec, "start", 0))
        outside = ~inside.numpy().reshape(len(rows), -1).all(1)
        if not spec.dtype.is_floating_point and rows.dtype.kind == "f":
            outside |= (rows != rows.round()).any(1)
        steps = chunk.steps(outside & np.isfinite(rows).all(1))
        report.add("action", path, f"it lies outside {spec}.", chunk.stream, steps)


def _check_continuity(chunk: Chunk, report: Report) -> None:
    """Within an episode, a step starts where the one before it ended."""
    running = ~(chunk.end | chunk.cut)[: chunk.linked]
    for path in chunk.observed:
        reached, following = chunk["next", *path][: chunk.linked], chunk.after(path)
        rows = np.flatnonzero(differ(reached, following, running))
        message = (
            f"it is not the following row's {show(path)}, yet the episode goes on. A row or a flag "
            "is missing, the rows are shuffled, or several envs are mixed."
        )
        report.add("continuity", ("next", *path), message, chunk.stream, chunk.start + rows)


class _Flags:
    """Flags that contradict each other, `is_init` or the episode ids."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.unstarted: list[tuple[Stream, np.ndarray]] = []
        self.in_pieces: set[int] = set()

    def see(self, chunk: Chunk) -> None:
        """Check a chunk."""

        def add(path: KeyPath, wrong: np.ndarray, message: str, shift: int = 0) -> None:
            steps = chunk.steps(wrong if wrong.ndim == 1 else wrong.max(1)) + shift
            self.report.add("flags", path, message, chunk.stream, steps)

        paths = [p for p in chunk.arrays if p == IS_INIT or (p[0] == "next" and p[-1] in FLAGS)]
        for path in paths:
            add(path, (chunk[path] != 0) & (chunk[path] != 1), "it is neither true nor false.")
        linked = chunk.linked
        end, cut = chunk.end[:linked], chunk.cut[:linked]
        for group in dict.fromkeys(path[:-1] for path in paths if path != IS_INIT):
            flags = {n: chunk[*group, n] != 0 for n in FLAGS if (*group, n) in chunk.arrays}
            if "done" not in flags or len({each.shape for each in flags.values()}) > 1:
                continue
            path, done = (*group, "done"), flags.pop("done")
            if flags:
                either = np.logical_or.reduce(list(flags.values()))
                wrong = done != either if len(flags) == 2 else either & ~done
                add(path, wrong, 'it is not "terminated" or "truncated", as it must be.')
            if path == DONE:
                continue
            add(path, chunk.end & ~done.all(1), "the root has ended, but a member has not.")
            revived = (done[:linked] & (chunk.after(path) == 0)).any(1) & ~(end | cut)
            add(path, revived, "a member that had ended runs again before the reset.", 1)
            active = (*group, "active")
            if active in chunk.arrays and chunk[active].shape == done.shape:
                add(active, (chunk[active] != 0) == done, 'it is not the opposite of "done".')

        # A buffer ends an episode at a start or a new id too, so there a flag may be missing.
        strict = not chunk.stream.in_buffer and DONE in chunk.arrays
        starts = np.zeros(linked, bool)
        if IS_INIT in chunk.arrays:
            starts = chunk.after(IS_INIT)[:, 0] != 0
            self.unstarted.append((chunk.stream, chunk.steps(end & ~starts) + 1))
            message = 'it is true, but the row before has no "done". Mark a cut as truncated.'
            add(IS_INIT, starts & ~end & strict, message, 1)
        ids = [path for path in (own_path(chunk.arrays, EPISODE), TRAJ_IDS) if path in chunk.arrays]
        for path in ids:
            changes = (chunk[path][:linked] != chunk.after(path)).any(1)
            message = 'it changes, but the row before has no "done". Mark a cut as truncated.'
            add(path, changes & ~end & strict, message, 1)
            if path == ids[0]:  # Beside a dataset's own ids, those of its collectors may collide.
                add(path, ~changes & end, "it stays the same after the episode has ended.", 1)
        if chunk.stream.in_buffer and (cut & ~starts).any():
            self.in_pieces.add(id(chunk.stream))

    def finish(self) -> None:
        """Where several envs were written as one flat batch, another's step may follow an end."""
        for stream, steps in self.unstarted:
            if id(stream) not in self.in_pieces:
                message = "it is false, but the row before ends an episode."
                self.report.add("flags", IS_INIT, message, stream, steps)
