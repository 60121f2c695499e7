"""`rlkit audit PATH [flags]`."""

from pathlib import Path
from typing import Any

import tyro

from rlkit.data import audit
from rlkit.data.buffers.state import is_buffer_state
from rlkit.envs import make_env
from rlkit.training import read_checkpoint
from rlkit.training.checkpoints.folder import MANIFEST


def run(arguments: list[str]) -> None:
    """Parse the flags and audit."""
    tyro.cli(_audit, args=arguments, prog="rlkit audit")


def _audit(
    path: Path,
    /,
    env: str | None = None,
    max_episode_steps: int | None = None,
    ignore: tuple[str, ...] = (),
) -> None:
    """Look for faults in transitions. The exit status is 1 if there are any.

    Args:
        path: A dataset in any format, or a run folder or checkpoint that holds a replay buffer.
        env: The id of the env, to check the actions against its spec.
        max_episode_steps: The env's time limit. Without it, the episodes' lengths must show it.
        ignore: Kinds of finding to leave out, such as time-limit.
    """
    spec = None
    if env is not None:
        with make_env(env) as made:
            spec = made.specs.action
    count, sources = 0, _saved_buffers(path)
    for checkpoint in sorted(path.glob("ranks/*")) if sources else ():
        sources |= _saved_buffers(checkpoint)
    for name, data in (sources or {str(path): path}).items():
        findings = audit(data, action_spec=spec, max_episode_steps=max_episode_steps, ignore=ignore)
        summary = f"{len(findings) or 'No'} finding{'s' * (len(findings) != 1)} in {name}."
        print(*findings, summary, sep="\n")
        count += len(findings)
    if count:
        raise SystemExit(1)


def _saved_buffers(path: Path) -> dict[str, Any]:
    """The states of the buffers in a run folder or a checkpoint, and nothing for other paths."""
    folders = [f for f in (path, path / "checkpoint") if (f / MANIFEST).is_file()]
    if not folders:
        return {}
    saved = read_checkpoint(folders[0])
    buffers = {
        f"{name!r} of {folders[0]}": state
        for name, state in saved.items()
        if is_buffer_state(state)
    }
    if not buffers:
        raise ValueError(
            f"The checkpoint {folders[0]} has no replay buffer: it holds {', '.join(saved)}. "
            "Gather data with `rlkit collect`, and audit that."
        )
    return buffers
