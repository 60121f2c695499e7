"""What a run folder holds, and `SavedRun`, which reads it."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from rlkit import __version__
from rlkit._disk import write_json
from rlkit._keys import suggest
from rlkit.envs import EnvSpecs
from rlkit.envs.description import describe, specs_from
from rlkit.envs.names import stored_in
from rlkit.training.checkpoints.folder import MANIFEST
from rlkit.training.checkpoints.saving import read_checkpoint
from rlkit.training.distributed.ranks import (
    world_size,
)
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.origin import Origin

FORMAT_VERSION = 1
CONFIG, SPECS, METRICS, SUMMARY = "config.json", "env.json", "metrics.csv", "summary.json"
CHECKPOINT = "checkpoint"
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
        known, settings = [field.name for field in fields(kind)], settings_for(self, kind)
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


def settings_for(run: SavedRun, kind: type[RunConfig]) -> dict[str, Any]:
    """The run's settings, and those of the config class `kind` that did not exist yet."""
    known = {field.name for field in fields(kind)}
    return {n: value for n, value in _BEFORE_IT_EXISTED.items() if n in known} | run.settings


def settings_of(config: RunConfig) -> dict[str, Any]:
    """The settings as config.json holds them. Whether to resume is no property of the run."""
    settings = {name: value for name, value in asdict(config).items() if name != "resume"}
    return as_json({"algorithm": config.algorithm, **settings})


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(settings, default=str)))


def write_settings(folder: Path, config: RunConfig, origin: Origin) -> None:
    """Write config.json and env.json."""
    header = {"format_version": FORMAT_VERSION, "rlkit_version": __version__}
    settings = {**header, "world_size": world_size(), **settings_of(config)}
    if any(origin):
        settings["origin"] = origin._asdict()
    write_json(folder / CONFIG, settings)
    if config.raw_specs is not None:
        write_json(folder / SPECS, describe(config.raw_specs))
