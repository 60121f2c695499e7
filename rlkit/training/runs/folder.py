"""`RunFolder`, which claims, fills and resumes the folder of a run."""

import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout

from rlkit._disk import atomic_write, is_draft, write_json
from rlkit.training.checkpoints.folder import MANIFEST, locked, read_manifest
from rlkit.training.checkpoints.saving import load, read_checkpoint, write_checkpoint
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
from rlkit.training.runs.pretrained import NETWORK_SETTINGS, network_settings, open_source
from rlkit.training.runs.saved import (
    CHECKPOINT,
    CONFIG,
    METRICS,
    SPECS,
    SUMMARY,
    SavedRun,
    as_json,
    settings_for,
    settings_of,
    write_settings,
)

_LOCK, _RANKS = "run.lock", "ranks"
_SAME_PLACES = "Give each machine the folder and the --node-rank that it had"


class Start(NamedTuple):
    """What a run starts from.

    Attributes:
        settings: Those that the run takes from its folder, or from the run that it starts from.
        has_checkpoint: Whether there is a checkpoint to continue from.
        is_longer: Whether the run has been given more frames or updates than it had.
        summary: That of a run which has nothing left to do, and otherwise None.
    """

    settings: dict[str, Any]
    has_checkpoint: bool = False
    is_longer: bool = False
    summary: dict[str, Any] | None = None


class RunFolder:
    """Rank 0 fills it. Any other keeps its own checkpoints there, perhaps on another disk."""

    def __init__(self, path: Path, config: RunConfig, origin: Origin) -> None:
        self.path, self._config, self._origin = path, config, origin

    def inspect(self) -> Start:
        """Raise on every rank unless the run may use the folder. It changes nothing."""
        start = Start(*on_first_rank(self._inspect))
        if world_size() > 1 and not start.has_checkpoint:
            has_begun = on_first_rank(lambda: bool(self._names()))
            on_every_rank(lambda: self._check_unused(has_begun))
        return start

    def _names(self) -> list[str]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return [name for name in names if name != _LOCK and not is_draft(name, of=CONFIG)]

    def _check_unused(self, has_begun: bool) -> None:
        """Rank 0 has no checkpoint, so no disk may have more than a first save that was cut off."""
        saves = {*self.path.glob(f"{_RANKS}/*-*")} - {*self.path.glob(f"{_RANKS}/*-1")}
        saved = saves or (self.path / CHECKPOINT / MANIFEST).exists()
        if saved if has_begun else self._names():
            raise FileExistsError(
                f"{self.path} is in use on the machine of rank {rank()}, but rank 0 has no "
                f"checkpoint there to resume. {_SAME_PLACES}, or choose another --out."
            )

    def _inspect(self) -> Start:
        path, names = self.path, self._names()
        if not names and not path.is_file():
            return Start(self._adopted())
        if not (self._config.resume and CONFIG in names):
            other = ", or pass --resume to continue that run" if CONFIG in names else ""
            raise FileExistsError(
                f"{path} exists and is not an empty folder, and a run never overwrites anything. "
                f"Choose another --out{other}."
            )
        saved = SavedRun(path)
        saved.check_resumes(self._config, self._origin)
        if saved.world_size != world_size():
            raise ValueError(
                f"The run in {path} has {saved.world_size} rank(s), each with its own envs, but "
                f"this job has {world_size()}. Resume it with as many processes as it had."
            )
        old = as_json({"algorithm": saved.algorithm, **settings_for(saved, type(self._config))})
        if old.get("backend") == "auto":  # The run had not made an env yet, so any backend fits.
            del old["backend"]
        inherited = self._inherited(old)
        failed = bool(saved.state.get("failure"))
        is_longer = self._check_changes(old, settings_of(self._config) | inherited, failed)
        has_checkpoint = (saved.checkpoint / MANIFEST).exists()
        if not is_longer and (summary := saved.summary()) is not None:
            return Start(inherited, has_checkpoint, summary=summary | {"out": str(path)})
        if SUMMARY in names and not has_checkpoint:
            raise FileNotFoundError(f"{path} has lost its checkpoint, so the run cannot go on.")
        return Start(inherited, has_checkpoint, is_longer)

    def _adopted(self) -> dict[str, Any]:
        """A warm start has the networks of its source, unless it was asked for others."""
        config = self._config
        if not config.init_from:
            return {}
        wanted = network_settings(open_source(config), config)
        adopted = {name: wanted[name] for name in config.untouched() if name in wanted}
        replace(config, **adopted)  # It checks that they suit the other settings.
        return adopted

    def _inherited(self, old: dict[str, Any]) -> dict[str, Any]:
        """The settings that a resumed run takes from its folder, unless it is asked for others.

        They are the backend that "auto" stood for, and the defaults that were worked out for it. A
        run without `rescale`, as all of release 0.1 are, keeps every default that it had.
        """
        config = self._config
        names = config.untouched()
        if old["rescale"]:  # A warm start also keeps the networks that it has adopted.
            adopted = [name for name in names if config.init_from and name in NETWORK_SETTINGS]
            names = adopted + config.derived
        names = [name for name in names if name not in config.may_change]
        if config.backend == "auto":
            names.append("backend")
        return {name: old[name] for name in names if name in old}

    def _check_changes(self, old: dict[str, Any], new: dict[str, Any], failed: bool) -> bool:
        """Refuse the changes that would make it another run. Returns whether it is longer now."""
        config = self._config
        changed = [name for name in new if name in old and old[name] != new[name]]
        grown = [name for name in changed if name in config.may_grow and new[name] > old[name]]
        goals = old.get("stop_at_return"), new["stop_at_return"]
        if goals[0] is not None and (goals[1] is None or goals[1] > goals[0]):
            grown.append("stop_at_return")
        mending = [name for name in config.may_change_after_failure if failed and name in new]
        allowed = {*config.may_change, "num_envs", *grown, *mending}
        if refused := [name for name in changed if name not in allowed]:
            listed = "; ".join(f"{name} is {old[name]!r}, not {new[name]!r}" for name in refused)
            raise ValueError(
                f"A resumed run keeps its settings, and in {self.path} {listed}. Leave the "
                f"changes out, or start a new run with another --out and --init-from {self.path}."
                + (f" After its failure, it may change {', '.join(mending)}." if mending else "")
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
                        "Give every rank the same command, with that setting in it."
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
        write_settings(self.path, self._config, self._origin)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write summary.json, which marks the run as finished."""
        write_json(self.path / SUMMARY, summary)

    def clear(self) -> None:
        """Remove what a new run wrote before its first turn, so that it can be started again."""
        for name in (METRICS, SPECS, CONFIG):
            (self.path / name).unlink(missing_ok=True)

    def save(self, history: History, parts: dict[str, Any], stale: Sequence[str] = ()) -> None:
        """Write every rank's checkpoint, so that a kill at any moment leaves a matching set.

        The other ranks write under a new number, and rank 0's save, which names it, commits them.
        The `stale` parts are not written, and keep any state that the checkpoint has of them.
        """
        history.saves, history.stale = history.saves + 1, list(stale)
        own = self._own_checkpoint(history.saves)
        kept = {n: part for n, part in parts.items() if n not in (*history.dropped, *stale)}

        def write_own() -> None:
            self._copy_settings(settings)
            write_checkpoint(own, {"run": history, **kept})

        if world_size() > 1:
            settings = on_first_rank(self._read_settings)
            on_every_rank(write_own if rank() else lambda: None)
        on_first_rank(lambda: write_checkpoint(own, {"run": history, **kept}, stale))
        if rank():
            for old in set(own.parent.glob(f"{rank()}-*")) - {own}:
                shutil.rmtree(old, ignore_errors=True)

    def _read_settings(self) -> str | None:
        path = self.path / CONFIG
        return path.read_text("utf-8") if path.is_file() else None

    def _copy_settings(self, text: str | None) -> None:
        """A machine with a disk of its own needs config.json too, for a command that resumes."""
        if text is not None and text != self._read_settings():
            with atomic_write(self.path / CONFIG) as draft:
                draft.write_text(text, "utf-8")

    def load(self, history: History, parts: dict[str, Any]) -> None:
        """Restore every rank from the last matching set of checkpoints."""

        def read_first() -> tuple[int, list[str], list[str]]:
            state = read_checkpoint(self.path / CHECKPOINT, "run")["run"]
            return state["saves"], state["dropped"], state.get("stale", [])

        def load_own() -> None:
            own = self._own_checkpoint(number)
            if rank() and not (own / MANIFEST).exists():
                raise FileNotFoundError(
                    f"Rank {rank()} lacks its checkpoint {own}. {_SAME_PLACES}."
                )
            saved = read_manifest(own)["objects"]
            absent = {*dropped, *stale} - saved.keys()
            kept = {name: part for name, part in parts.items() if name not in absent}
            kept = {
                name: part for name, part in kept.items() if name in saved or _needs_state(part)
            }
            load(own, run=history, **kept)

        number, dropped, stale = on_first_rank(read_first)
        on_every_rank(load_own)
        first, *others = gather_json([history.done, history.settings])
        if odd := [index for index, other in enumerate(others, 1) if other != first]:
            raise ValueError(
                f"The checkpoint of rank {odd[0]} in {self.path} is from another run than that of "
                f"rank 0. {_SAME_PLACES}."
            )
        for name in stale:
            warnings.warn(
                f"The disk had no room for the run's {name}, so it goes on with that of an "
                "earlier checkpoint, or an empty one.",
                stacklevel=1,
            )
            if hasattr(parts.get(name), "truncate_episodes"):
                parts[name].truncate_episodes()

    def _own_checkpoint(self, number: int) -> Path:
        return self.path / (f"{_RANKS}/{rank()}-{number}" if rank() else CHECKPOINT)


def _needs_state(part: Any) -> bool:
    """Whether a checkpoint must have it. An old one may lack a part that is empty or `optional`."""
    return not getattr(part, "optional", False) and bool(part.state_dict())
