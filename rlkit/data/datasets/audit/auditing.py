"""Looking for the faults that RL data tends to have."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from tensordict import TensorDictBase

from rlkit._keys import KeyPath, show, suggest
from rlkit._numbers import whole
from rlkit.data.buffers.buffer import ReplayBuffer
from rlkit.data.continuity import DONE, TERMINATED, TRUNCATED
from rlkit.data.datasets import format as own_format
from rlkit.data.datasets import minari
from rlkit.data.datasets.audit import exact
from rlkit.data.datasets.audit.chunks import chunks
from rlkit.data.datasets.audit.findings import Finding, Kind, Report
from rlkit.data.datasets.audit.repeats import Repeats
from rlkit.data.datasets.audit.resets import Resets
from rlkit.data.datasets.audit.time_limits import TimeLimits
from rlkit.data.datasets.files import convert
from rlkit.data.datasets.options import LoadOptions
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
        action_spec: The env's. Without it actions are not checked, except in a Minari dataset.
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
            if action_spec is None and (folder := minari.find(source)):
                action_spec = minari.action_spec(minari.open_dataset(folder))
    report = Report()
    with streams_of(data) as streams:
        specs = _action_specs(action_spec, streams)
        flags, resets, repeats = exact.Flags(report), Resets(report), Repeats(report)
        limits = TimeLimits(report, max_episode_steps)
        for chunk in chunks(streams):
            exact.check_finite(chunk, report)
            exact.check_actions(chunk, report, specs)
            exact.check_continuity(chunk, report)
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
