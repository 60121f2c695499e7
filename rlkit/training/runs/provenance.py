"""What a run records each time that it starts: the command, the versions and the commit."""

import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from typing import Any

from rlkit import __version__
from rlkit.training.runs.config import RunConfig

_LIBRARIES = ("torch", "tensordict", "numpy", "gymnasium")
_SIMULATORS = (
    "envpool", "mujoco", "ale-py", "box2d", "pettingzoo", "mpe2", "minigrid", "gymnasium-robotics",
    "vmas",
)  # fmt: skip


def provenance(config: RunConfig) -> dict[str, Any]:
    """The facts of this process that the settings do not hold."""
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": config.command or shlex.join(sys.orig_argv),
        "versions": _versions(config.env),
        **_git(),
    }


def _versions(env: str) -> dict[str, str]:
    import gymnasium

    versions = {"rlkit": __version__, "python": platform.python_version()}
    entry_point = getattr(gymnasium.registry.get(env.rpartition(":")[2]), "entry_point", env)
    is_name = isinstance(entry_point, str)
    home = entry_point.rpartition(":")[0] if is_name else getattr(entry_point, "__module__", "")
    package = home.partition(".")[0]
    if version := getattr(sys.modules.get(package), "__version__", None):
        versions[package] = str(version)
    for name in filter(None, (*_LIBRARIES, *_SIMULATORS, package)):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _git() -> dict[str, Any]:
    """The commit of the working folder, and whether tracked files differ from it."""
    # Neither take a lock, which runs that start together would fight over, nor run a hook.
    command = "git --no-optional-locks -c core.fsmonitor=false status --porcelain=v2 --branch -uno"
    try:
        lines = subprocess.check_output(command.split(), stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return {}
    first, *others = lines.splitlines()
    if (commit := first.split()[-1].decode()) == "(initial)":
        return {}
    return {"git_commit": commit, "git_dirty": any(line[:1] != b"#" for line in others)}
