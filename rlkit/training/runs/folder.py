"""The folder of a run: who may write to it, its settings, and the checkpoints of its ranks."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlkit import __version__
from rlkit.envs import EnvSpecs
from rlkit.envs.description import describe, specs_from
from rlkit.envs.names import stored_in
from rlkit.training.checkpoints.saving import load, save
from rlkit.training.checkpoints.folder import MANIFEST
from rlkit.training.runs.config import RunConfig
from rlkit.training.distributed.ranks import rank, together, world_size
from rlkit.training.files import PARTIAL, write_json
from rlkit.training.runs.history import History

FORMAT_VERSION = 1
_LOCK = "run.lock"
_SPECS = "env.json"
# What a run behaves like if its config.json is from before a setting existed.
_EARLIER: dict[str, Any] = {
    "env_kwargs": {}, "wrappers": [], "max_episode_steps": None, "frame_stack": 1,
    "info_metrics": [], "masks": False, "rescale": False, "normalize_observations": False,
    "normalize_rewards": False,
}  # fmt: skip


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a run folder: it has no config.json.")
    try:
        content = json.loads(path.read_bytes())
        version, _ = content.pop("format_version"), content["algorithm"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not the config of an rlkit run: {error!r}.") from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this rlkit reads {FORMAT_VERSION}. "
            "Upgrade rlkit."
        )
    if "rescale" not in content and _found_a_cost_unasked(folder, content):
        content["cost_key"] = "cost"
    return content


def _found_a_cost_unasked(folder: Path, content: dict[str, Any]) -> bool:
    """Release 0.1 took the sixth value of a step for a cost without being told."""
    told = content.get("cost_key") or content.get("speed_limit")
    if told or content.get("backend") != "gymnasium":
        return False
    files = folder / "checkpoint" / MANIFEST, folder / "summary.json"
    text = b"".join(file.read_bytes() for file in files if file.is_file())
    return b'"episode_cost"' in text or b'"eval_cost"' in text


def earlier_defaults(saved: Collection[str], known: Collection[str]) -> dict[str, Any]:
    """Of the `known` settings, those that were not `saved`, as they were before they existed."""
    return {name: value for name, value in _EARLIER.items() if name in known and name not in saved}


def read_settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """The algorithm and the settings of the run in `folder`."""
    content = _read_config(folder)
    algorithm = content.pop("algorithm")
    settings = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in content.items()
        if name not in ("rlkit_version", "world_size")
    }
    if "env" in settings:
        settings["env"] = stored_in(folder, str(settings["env"]))
    if "wrappers" in settings:
        settings["wrappers"] = tuple(stored_in(folder, str(name)) for name in settings["wrappers"])
    return algorithm, settings


def read_specs(folder: Path) -> EnvSpecs | None:
    """The specs of the run's raw env, if it has stored them."""
    if not (path := folder / _SPECS).is_file():
        return None
    try:
        return specs_from(json.loads(path.read_bytes()))
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        raise ValueError(
            f"{path} is damaged: {error!r}. Remove it, and the env is built to find its specs."
        ) from error


def read_longest(folder: Path) -> int:
    """The steps of the longest episode that is known to have ended in the run."""
    history = History("frames", float)
    load(folder / "checkpoint", run=history)
    return history.tallies.longest


def read_ranks(folder: Path) -> int:
    """How many ranks trained the run in `folder`."""
    return int(_read_config(folder).get("world_size", 1))


def settings_of(config: RunConfig) -> dict[str, Any]:
    """The settings as config.json holds them. Whether to resume is no property of the run."""
    settings = {name: value for name, value in asdict(config).items() if name != "resume"}
    return dict(json.loads(json.dumps({"algorithm": config.algorithm, **settings}, default=str)))


class RunFolder:
    """Only rank 0 reads and writes it, apart from each other rank's own checkpoints."""

    def __init__(self, path: Path, config: RunConfig) -> None:
        self.path, self._config = path, config

    def inspect(self) -> dict[str, Any]:
        """Raise unless the run may use the folder. Otherwise say what is there, changing nothing.

        That is the `settings` to take from it, whether there is a `checkpoint`, whether the run is
        now `longer`, and the `summary` if there is nothing left to do.
        """
        path, config = self.path, self._config
        found: dict[str, Any] = {
            "settings": {},
            "checkpoint": False,
            "longer": False,
            "summary": None,
        }
        names = set(os.listdir(path)) if path.is_dir() else set()
        names -= {_LOCK, f"config.json{PARTIAL}"}
        if not names and (path.is_dir() or not path.exists()):
            return found
        if not (config.resume and "config.json" in names):
            other = ", or pass --resume to continue that run" if "config.json" in names else ""
            raise FileExistsError(
                f"{path} exists and is not an empty folder, and a run never overwrites anything. "
                f"Choose another --out{other}."
            )
        saved, given = _read_config(path), settings_of(config)
        if (ranks := saved.get("world_size", 1)) != world_size():
            raise ValueError(
                f"The run in {path} has {ranks} rank(s), each with its own envs, but this job has "
                f"{world_size()}. Resume it with as many processes as it had."
            )
        saved = earlier_defaults(saved, given) | saved
        # A run keeps the defaults of its release, and the backend that "auto" was.
        kept = [] if saved["rescale"] else config.untouched()
        kept = [name for name in kept if name not in (*config.may_change, *config.may_grow)]
        kept += ["backend"] * (config.backend == "auto")
        saved |= {"backend": config.backend} if saved.get("backend") == "auto" else {}
        found["settings"] = {name: saved[name] for name in kept if name in saved}
        given |= found["settings"]
        changes = {
            n: (saved[n], value) for n, value in given.items() if saved.get(n, value) != value
        }
        found["longer"] = self._check(changes)
        found["checkpoint"] = (path / "checkpoint" / MANIFEST).exists()
        if "summary.json" in names and not found["longer"]:
            found["summary"] = self._read_summary() | {"out": str(path)}
        elif "summary.json" in names and not found["checkpoint"]:
            raise FileNotFoundError(f"{path} has lost its checkpoint, so the run cannot go on.")
        return found

    def _check(self, changes: dict[str, tuple[Any, Any]]) -> bool:
        """Refuse the changes that would make it another run. Returns whether it is longer now."""
        config = self._config
        longer = [n for n, (old, new) in changes.items() if n in config.may_grow and new > old]
        if odd := [name for name in changes if name not in (*config.may_change, *longer)]:
            listed = "; ".join(f"{n} is {changes[n][0]!r}, not {changes[n][1]!r}" for n in odd)
            raise ValueError(
                f"A resumed run keeps its settings, and in {self.path} {listed}. Leave the "
                "changes out, or choose another --out for a new run."
            )
        if longer:
            config.check_longer()
        return bool(longer)

    def _read_summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged. Remove it, and resume again.") from error

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other processes out. The claim dies with this process."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK, thread_local=False)
        try:
            with suppress(NotImplementedError):  # Some network file systems have no locks.
                lock.acquire(timeout=0)
        except Timeout:
            raise FileExistsError(
                f"Another process is training in {self.path}. Stop it, or choose another --out."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def write_settings(self) -> None:
        """Write config.json, for a run that has work to do and so no summary."""
        (self.path / "summary.json").unlink(missing_ok=True)
        header = {"format_version": FORMAT_VERSION, "rlkit_version": __version__}
        settings = {**header, "world_size": world_size(), **settings_of(self._config)}
        write_json(self.path / "config.json", settings)
        if self._config.raw_specs is not None:
            write_json(self.path / _SPECS, describe(self._config.raw_specs))

    def clear(self) -> None:
        """Remove what a new run wrote before its first turn, so that it can be started again."""
        for name in ("config.json", _SPECS, "metrics.csv"):
            (self.path / name).unlink(missing_ok=True)

    def _own_checkpoint(self, number: int) -> Path:
        return self.path / (f"ranks/{rank()}-{number}" if rank() else "checkpoint")

    def save(self, history: History, parts: dict[str, Any]) -> None:
        """Write every rank's checkpoint, so that a kill at any moment leaves a matching set.

        The other ranks write under a new number, and rank 0's save, which names it, commits them.
        """
        history.saves += 1
        own = self._own_checkpoint(history.saves)
        kept = {name: part for name, part in parts.items() if name not in history.dropped}
        together(lambda: save(own, run=history, **kept) if rank() else None)
        together(lambda: save(own, run=history, **kept), first_only=True)
        for old in own.parent.glob(f"{rank()}-*") if rank() else ():
            if old != own:
                shutil.rmtree(old, ignore_errors=True)

    def load(self, history: History, parts: dict[str, Any]) -> None:
        """Restore every rank from the last matching set of checkpoints."""

        def glance() -> tuple[int, list[str]]:
            load(self._own_checkpoint(0), run=history)
            return history.saves, history.dropped

        number, dropped = together(glance, first_only=True)
        kept = {name: part for name, part in parts.items() if name not in dropped}
        together(lambda: load(self._own_checkpoint(number), run=history, **kept))
