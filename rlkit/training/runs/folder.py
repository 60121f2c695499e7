"""A run folder. `SavedRun` reads one, and `RunFolder` claims, fills and resumes it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import Timeout

from rlkit import __version__
from rlkit._disk import is_draft, write_json
from rlkit._keys import suggest
from rlkit.envs import EnvSpecs
from rlkit.envs.description import describe, specs_from
from rlkit.envs.names import stored_in
from rlkit.training.checkpoints.folder import MANIFEST, locked, read_manifest
from rlkit.training.checkpoints.saving import load, read_checkpoint, save
from rlkit.training.distributed.ranks import (
    gather_json,
    on_every_rank,
    on_first_rank,
    rank,
    world_size,
)
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.history import History
from rlkit.training.runs.origin import Origin

FORMAT_VERSION = 1
CONFIG, SPECS, METRICS, SUMMARY = "config.json", "env.json", "metrics.csv", "summary.json"
CHECKPOINT, _LOCK = "checkpoint", "run.lock"
# The value that gives a run its old behaviour, if its config.json is older than the setting.
_BEFORE_IT_EXISTED: dict[str, Any] = {
    "env_kwargs": {},
    "wrappers": (),
    "max_episode_steps": None,
    "frame_stack": 1,
    "info_metrics": (),
    "masks": False,
    "rescale": False,
    "normalize_observations": False,
    "normalize_rewards": False,
}

Config = TypeVar("Config", bound=RunConfig)


class SavedRun:
    """What a run folder holds. Reading it builds no env and runs no code from the folder.

    Attributes:
        folder: The run folder.
        checkpoint: Its checkpoint, for `load`. It exists once the run has saved.
        algorithm: The name of the recipe.
        settings: The settings in `config.json`.
        world_size: How many ranks trained the run.
        origin: The names of the user's own config class and loop, if the run had any.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.checkpoint = self.folder / CHECKPOINT
        path = self.folder / CONFIG
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a run folder: it has no {CONFIG}.")
        try:
            content = json.loads(path.read_bytes())
            version, algorithm = content.pop("format_version"), content.pop("algorithm")
            self.origin = Origin(**content.pop("origin", {}))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not the config of an rlkit run: {error!r}.") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this rlkit reads {FORMAT_VERSION}. "
                "Upgrade rlkit."
            )
        content.pop("rlkit_version", None)
        self.algorithm: str = algorithm
        self.world_size = int(content.pop("world_size", 1))
        self.settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in content.items()
        }
        if self._found_a_cost_unasked():
            self.settings["cost_key"] = "cost"

    def _found_a_cost_unasked(self) -> bool:
        """Release 0.1, which had no `rescale`, took the sixth value of a step for a cost."""
        settings = self.settings
        told = "rescale" in settings or settings.get("cost_key") or settings.get("speed_limit")
        if told or settings.get("backend") != "gymnasium":
            return False
        files = self.checkpoint / MANIFEST, self.folder / SUMMARY
        text = b"".join(file.read_bytes() for file in files if file.is_file())
        return b'"episode_cost"' in text or b'"eval_cost"' in text

    def config(self, kind: type[Config], /, **changes: Any) -> Config:
        """The settings, with `changes`, as an instance of the recipe's config class `kind`.

        A setting that is newer than the run gets the value that keeps the run's behaviour.
        """
        known, settings = [field.name for field in fields(kind)], _settings_for(self, kind)
        if odd := [name for name in settings | changes if name not in known]:
            raise ValueError(f"{self.algorithm} has no setting {odd[0]!r}.{suggest(odd[0], known)}")
        if "env" not in settings:
            raise ValueError(f"{self.folder / CONFIG} names no env.")
        # A folder may come from anyone, so the names in it are marked as not the user's own.
        settings["env"] = stored_in(self.folder, str(settings["env"]))
        settings["wrappers"] = tuple(stored_in(self.folder, str(n)) for n in settings["wrappers"])
        return kind(**settings | changes)

    def specs(self) -> EnvSpecs | None:
        """The specs of the raw env, or None if the run has not stored them."""
        if not (path := self.folder / SPECS).is_file():
            return None
        try:
            return specs_from(json.loads(path.read_bytes()))
        except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
            raise ValueError(
                f"{path} is damaged: {error!r}. Remove it, and the env is built to find its specs."
            ) from error

    def summary(self) -> dict[str, Any] | None:
        """The content of `summary.json`, or None if the run has not finished."""
        if not (path := self.folder / SUMMARY).is_file():
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged. Remove it, and resume again.") from error

    def longest_episode(self) -> int:
        """The steps of the longest episode that is known to have ended in the run, or 0."""
        return int(read_checkpoint(self.checkpoint, "run")["run"].get("longest", 0))


def _settings_for(run: SavedRun, kind: type[RunConfig]) -> dict[str, Any]:
    """The run's settings, and those of the config class `kind` that did not exist yet."""
    known = {field.name for field in fields(kind)}
    return {n: value for n, value in _BEFORE_IT_EXISTED.items() if n in known} | run.settings


class Start(NamedTuple):
    """What a run starts from.

    Attributes:
        settings: Those that the run takes from its folder.
        has_checkpoint: Whether there is a checkpoint to continue from.
        is_longer: Whether the run has been given more frames or updates than it had.
        summary: That of a run which has nothing left to do, and otherwise None.
    """

    settings: dict[str, Any]
    has_checkpoint: bool = False
    is_longer: bool = False
    summary: dict[str, Any] | None = None


def settings_of(config: RunConfig) -> dict[str, Any]:
    """The settings as config.json holds them. Whether to resume is no property of the run."""
    settings = {name: value for name, value in asdict(config).items() if name != "resume"}
    return _as_json({"algorithm": config.algorithm, **settings})


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(settings, default=str)))


class RunFolder:
    """Only rank 0 reads and writes it, apart from each other rank's own checkpoints."""

    def __init__(self, path: Path, config: RunConfig, origin: Origin) -> None:
        self.path, self._config, self._origin = path, config, origin

    def inspect(self) -> Start:
        """Raise on every rank unless the run may use the folder. It changes nothing."""
        return Start(*on_first_rank(self._inspect))

    def _inspect(self) -> Start:
        path = self.path
        names = os.listdir(path) if path.is_dir() else []
        names = [name for name in names if name != _LOCK and not is_draft(name, of=CONFIG)]
        if not names and not path.is_file():
            return Start({})
        if not (self._config.resume and CONFIG in names):
            other = ", or pass --resume to continue that run" if CONFIG in names else ""
            raise FileExistsError(
                f"{path} exists and is not an empty folder, and a run never overwrites anything. "
                f"Choose another --out{other}."
            )
        saved = SavedRun(path)
        self._origin.check_resumes(saved.origin, path)
        if saved.world_size != world_size():
            raise ValueError(
                f"The run in {path} has {saved.world_size} rank(s), each with its own envs, but "
                f"this job has {world_size()}. Resume it with as many processes as it had."
            )
        old = _as_json({"algorithm": saved.algorithm, **_settings_for(saved, type(self._config))})
        if old.get("backend") == "auto":  # The run had not made an env yet, so any backend fits.
            del old["backend"]
        inherited = self._inherited(old)
        is_longer = self._check_changes(old, settings_of(self._config) | inherited)
        has_checkpoint = (saved.checkpoint / MANIFEST).exists()
        if not is_longer and (summary := saved.summary()) is not None:
            return Start(inherited, has_checkpoint, summary=summary | {"out": str(path)})
        if SUMMARY in names and not has_checkpoint:
            raise FileNotFoundError(f"{path} has lost its checkpoint, so the run cannot go on.")
        return Start(inherited, has_checkpoint, is_longer)

    def _inherited(self, old: dict[str, Any]) -> dict[str, Any]:
        """A run keeps the backend that "auto" was, and one of release 0.1 keeps its defaults."""
        config = self._config
        names = [] if old["rescale"] else config.untouched()
        names = [name for name in names if name not in (*config.may_change, *config.may_grow)]
        if config.backend == "auto":
            names.append("backend")
        return {name: old[name] for name in names if name in old}

    def _check_changes(self, old: dict[str, Any], new: dict[str, Any]) -> bool:
        """Refuse the changes that would make it another run. Returns whether it is longer now."""
        config = self._config
        changed = [name for name in new if name in old and old[name] != new[name]]
        grown = [name for name in changed if name in config.may_grow and new[name] > old[name]]
        if refused := [name for name in changed if name not in (*config.may_change, *grown)]:
            listed = "; ".join(f"{name} is {old[name]!r}, not {new[name]!r}" for name in refused)
            raise ValueError(
                f"A resumed run keeps its settings, and in {self.path} {listed}. Leave the "
                "changes out, or choose another --out for a new run."
            )
        if grown:
            config.check_longer()
        return bool(grown)

    def check_ranks_agree(self) -> None:
        """Raise on every rank unless all have the settings of rank 0."""
        first, *others = gather_json(settings_of(self._config))
        for index, other in enumerate(others, 1):
            for name, value in first.items():
                if name not in self._config.may_change and other.get(name) != value:
                    raise ValueError(
                        f"{name} is {value!r} on rank 0 but {other.get(name)!r} on rank {index}. "
                        "Give every rank the same command."
                    )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other processes out. The claim dies with this process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / _LOCK, wait=False))
            except Timeout:
                raise FileExistsError(
                    f"Another process is training in {self.path}. Stop it, or choose another --out."
                ) from None
            yield

    def write_settings(self) -> None:
        """Write config.json and env.json, for a run that has work to do and so no summary."""
        (self.path / SUMMARY).unlink(missing_ok=True)
        header = {"format_version": FORMAT_VERSION, "rlkit_version": __version__}
        settings = {**header, "world_size": world_size(), **settings_of(self._config)}
        if any(self._origin):
            settings["origin"] = self._origin._asdict()
        write_json(self.path / CONFIG, settings)
        if self._config.raw_specs is not None:
            write_json(self.path / SPECS, describe(self._config.raw_specs))

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write summary.json, which marks the run as finished."""
        write_json(self.path / SUMMARY, summary)

    def clear(self) -> None:
        """Remove what a new run wrote before its first turn, so that it can be started again."""
        for name in (CONFIG, SPECS, METRICS):
            (self.path / name).unlink(missing_ok=True)

    def save(self, history: History, parts: dict[str, Any]) -> None:
        """Write every rank's checkpoint, so that a kill at any moment leaves a matching set.

        The other ranks write under a new number, and rank 0's save, which names it, commits them.
        """
        history.saves += 1
        own = self._own_checkpoint(history.saves)
        kept = {name: part for name, part in parts.items() if name not in history.dropped}
        on_every_rank(lambda: save(own, run=history, **kept) if rank() else None)
        on_first_rank(lambda: save(own, run=history, **kept))
        if rank():
            for old in set(own.parent.glob(f"{rank()}-*")) - {own}:
                shutil.rmtree(old, ignore_errors=True)

    def load(self, history: History, parts: dict[str, Any]) -> None:
        """Restore every rank from the last matching set of checkpoints."""

        def read_first() -> tuple[int, list[str], list[str]]:
            state = read_checkpoint(self.path / CHECKPOINT, "run")["run"]
            saved = read_manifest(self.path / CHECKPOINT)["objects"]
            return state["saves"], state["dropped"], list(saved)

        number, dropped, saved = on_first_rank(read_first)
        kept = {name: part for name, part in parts.items() if name not in dropped}
        # A part that is newer than the run has no state under the run's settings.
        kept = {name: part for name, part in kept.items() if name in saved or part.state_dict()}
        on_every_rank(lambda: load(self._own_checkpoint(number), run=history, **kept))

    def _own_checkpoint(self, number: int) -> Path:
        return self.path / (f"ranks/{rank()}-{number}" if rank() else CHECKPOINT)
