"""What a run folder holds, and `SavedRun`, which reads it."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from rlkit import __version__
from rlkit._disk import write_json
from rlkit.envs import EnvSpecs
from rlkit.envs.description import describe, specs_from
from rlkit.envs.names import stored_in
from rlkit.envs.predictor import MODE
from rlkit.training.checkpoints.folder import MANIFEST
from rlkit.training.checkpoints.saving import read_checkpoint
from rlkit.training.distributed.ranks import world_size
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.origin import Origin
from rlkit.training.runs.provenance import provenance
from rlkit.training.runs.sources import digest_of_envs
from rlkit.training.runs.values import as_text, check_names, conform, hints

FORMAT_VERSION = 1
CONFIG, SPECS, METRICS, SUMMARY = "config.json", "env.json", "metrics.csv", "summary.json"
CHECKPOINT = "checkpoint"
# The value that gives a run its old behaviour, if its config.json is older than the setting.
# A field can also say so itself: see `RunConfig`.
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
        algorithm: What the recipe's `Config` calls the algorithm.
        settings: The settings in `config.json`.
        world_size: How many ranks trained the run.
        origin: The names and the digest of the user's own code, if the run had any.
        starts: For the first start and each resumption, its time, command, versions and commit.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.checkpoint = self.folder / CHECKPOINT
        path = self.folder / CONFIG
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a run folder: it has no {CONFIG}.")
        try:
            content = json.loads(path.read_bytes())
            version, algorithm = content.pop("format_version"), str(content.pop("algorithm"))
            origin = content.pop("origin", {})
            self.origin = Origin(
                **{n: conform(n, v, type(getattr(Origin(), n))) for n, v in origin.items()}
            )
            self.starts: list[dict[str, Any]] = [dict(each) for each in content.pop("starts", ())]
            self.world_size: int = conform("world_size", content.pop("world_size", 1), int)
            version = conform("format_version", version, int)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not the config of an rlkit run: {error!r}.") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this rlkit reads {FORMAT_VERSION}. "
                "Upgrade rlkit."
            )
        content.pop("rlkit_version", None)
        self.algorithm: str = algorithm
        self.settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in content.items()
        }
        if self._found_a_cost_unasked():
            self.settings["cost_key"] = "cost"

    @property
    def recipe(self) -> str:
        """What trained the run: `sac`, `my_sac.py`, `sac (Mine)` or `sac (script.py)`."""
        origin = self.origin
        own = ", ".join(filter(None, [origin.config.partition(":")[2], Path(origin.loop).name]))
        return (origin.recipe or self.algorithm) + (f" ({own})" if own else "")

    @property
    def code(self) -> str:
        """A digest of the user's code in the run, or "". It has a part for each accepted edit."""
        versions = [str(start.get("code", "")) for start in self.starts]
        earlier = versions if self.origin.has_command else []  # A script is edited to resume it.
        return "+".join(dict.fromkeys([*earlier, self.origin.code]))

    @property
    def task_digests(self) -> dict[str, str]:
        """Those of the user's env and data. Each has a part for each version that the run met."""
        found: dict[str, dict[str, None]] = {}
        for start in self.starts:
            for name, value in dict(start.get("task", {})).items():
                found.setdefault(name, {})[str(value)] = None
        return {name: "+".join(values) for name, values in found.items()}

    @cached_property
    def state(self) -> dict[str, Any]:
        """What the checkpoint holds about the run itself. It is empty until the run has saved."""
        if not (self.checkpoint / MANIFEST).exists():
            return {}
        return dict(read_checkpoint(self.checkpoint, "run")["run"])

    def edits(self) -> dict[str, Any]:
        """What the run was trained with, for each setting that was edited in `config.json`."""
        written = as_json(self.settings)
        trained = self.state.get("settings", {})
        return {name: value for name, value in trained.items() if written.get(name, ...) != value}

    def env_was_edited(self, config: RunConfig) -> bool:
        """Whether the code of the env or its wrappers has changed since the run last trained."""
        was = self.starts[-1].get("task", {}).get("env_code") if self.starts else None
        if not was or "wrappers" in self.edits() or config.wrappers != self.settings["wrappers"]:
            return False
        return digest_of_envs([config.env, *config.wrappers]) not in ("", was)

    def check_resumes(self, config: RunConfig, origin: Origin) -> None:
        """Raise if other code would go on with the run, or an edit of `config.json` be lost."""
        if self.starts or any(self.origin):  # Release 0.1 did not record whose code it ran.
            origin.check_resumes(self.origin, self.folder, config.accept_edits)
        may_differ = config.accept_edits or self.state.get("failure")  # It may have been mended.
        if self.state and not may_differ and self.env_was_edited(config):
            raise ValueError(
                f"The code of {' or '.join([config.env, *config.wrappers])} has changed since the "
                f"run in {self.folder} last trained on it. Restore it, or go on with the new code: "
                "pass --accept-edits, or from Python accept_edits=True."
            )
        if config.recipe_module:  # These settings were read from the file, edits included.
            return
        written, asked = as_json(self.settings), settings_of(config)
        for name, trained in self.edits().items():
            if name in written and asked.get(name) == trained:
                raise ValueError(
                    f"{self.folder / CONFIG} has {name}={written[name]!r}, but the run is resumed "
                    f"with {name}={trained!r}. Pass the file's value too, or undo the edit."
                )

    def _found_a_cost_unasked(self) -> bool:
        """Release 0.1, which had no `rescale`, took the sixth value of a step for a cost."""
        settings = self.settings
        told = "rescale" in settings or settings.get("cost_key") or settings.get("speed_limit")
        if told or settings.get("backend") != "gymnasium":
            return False
        files = self.checkpoint / MANIFEST, self.folder / SUMMARY
        text = b"".join(file.read_bytes() for file in files if file.is_file())
        return b'"episode_cost"' in text or b'"eval_cost"' in text

    def config(self, kind: type[Config], ignore: Collection[str] = (), /, **changes: Any) -> Config:
        """The settings, with `changes`, as an instance of the recipe's config class `kind`.

        A setting that is newer than the run gets the value that keeps the run's behaviour. Those in
        `ignore` are left out.
        """
        check_names(kind, changes, self.algorithm)
        settings, path = values_before(kind) | self.edits() | self.settings, self.folder / CONFIG
        settings = {name: value for name, value in settings.items() if name not in ignore}
        check_names(kind, settings, f"{path} is refused: {kind.algorithm}")
        defaults = {each.name: each.default for each in fields(kind)}
        stored_defaults = as_json(defaults)  # Of a class or a function, JSON holds only the name.
        for name in [name for name in settings if name not in changes]:
            if repr(settings[name]) == repr(stored_defaults[name]):
                settings[name] = defaults[name]
            else:
                settings[name] = conform(f"In {path}, {name}", settings[name], hints(kind)[name])
        if settings.get("out"):  # The folder may have moved.
            settings["out"] = str(self.folder)
        # A folder may come from anyone, so the names in it are marked as not the user's own.
        settings["env"] = stored_in(self.folder, settings.get("env", ""))
        settings["wrappers"] = tuple(stored_in(self.folder, n) for n in settings["wrappers"])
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

    @property
    def act_by(self) -> str:
        """How its policy acts: "mode" or "sampling". Until it has chosen, that is the mode."""
        asked = self.settings.get("act_by", "auto")
        return str(self.state.get("act_by", MODE) if asked == "auto" else asked)

    def longest_episode(self) -> int:
        """The steps of the longest episode that is known to have ended in the run, or 0."""
        return int(self.state.get("longest", 0))


def values_before(kind: type[RunConfig]) -> dict[str, Any]:
    """The values that keep the behaviour of a run which is older than these settings of `kind`."""
    values = dict(_BEFORE_IT_EXISTED)
    for base in reversed(kind.__mro__):  # A subclass that changes a default need not repeat it.
        declared = vars(base).get("__dataclass_fields__", {}).items()
        values |= {n: each.metadata["before"] for n, each in declared if "before" in each.metadata}
    return {name: value for name, value in values.items() if name in hints(kind)}


def settings_for(run: SavedRun, kind: type[RunConfig]) -> dict[str, Any]:
    """The settings that the run was trained with, and those of `kind` that did not exist yet."""
    return values_before(kind) | run.settings | run.edits()


def settings_of(config: RunConfig) -> dict[str, Any]:
    """The settings as config.json holds them. How to resume is no property of the run."""
    settings = {
        n: value for n, value in asdict(config).items() if n not in ("resume", "accept_edits")
    }
    return as_json({"algorithm": config.algorithm, **settings})


def fixed_settings(config: RunConfig) -> dict[str, Any]:
    """Those that decide what is learned. The checkpoint has them, to tell an edited config.json."""
    left_out = ("algorithm", *config.may_change)
    return {name: value for name, value in settings_of(config).items() if name not in left_out}


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they would be after writing and reading them."""
    return dict(json.loads(json.dumps(settings, default=as_text)))


def write_settings(folder: Path, config: RunConfig, origin: Origin) -> None:
    """Write env.json and config.json, in which this start joins the earlier ones."""
    header = {"format_version": FORMAT_VERSION, "rlkit_version": __version__}
    settings = {**header, "world_size": world_size(), **settings_of(config)}
    start = provenance(config) | ({"code": origin.code} if origin.code else {})
    start |= {"task": task} if (task := config.task_digests()) else {}
    settings["starts"] = [start]
    if (folder / CONFIG).is_file():
        saved = SavedRun(folder)
        old, new = as_json(settings_for(saved, type(config))), fixed_settings(config)
        if changed := {n: [old[n], new[n]] for n in new if n in old and old[n] != new[n]}:
            start["changed"] = changed
        settings["starts"] = [*saved.starts, start]
    if any(origin):
        settings["origin"] = origin._asdict()
    write_json(folder / CONFIG, settings)
    if config.raw_specs is not None:
        write_json(folder / SPECS, describe(config.raw_specs))
