"""Which settings make a task, which make a variant, and which make no difference."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from rlkit.training import RunConfig

TASK = ("env", "dataset", "episode_end", "env_kwargs", "wrappers", "max_episode_steps")
DIGESTS = ("env_code", "data")
"""Those of `RunConfig.task_digests`, which count among a run's settings here."""
SPEED = ("compile", "device", "threads", "num_workers")
_INCIDENTAL = (
    "algorithm", "seed", "out", "progress", "profile", "checkpoint_seconds", "loggers",
    "info_metrics", "eval_episodes", "save_buffer", "estimate_updates",
)  # fmt: skip


class Settings(dict[str, Any]):
    """Settings as config.json holds them, which can be a key. They are never changed."""

    def __init__(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__({name: _frozen(value) for name, value in dict(items).items()})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def words(self) -> list[str]:
        """Each as `name=value`."""
        return [f"{name}={_text(value)}" for name, value in self.items()]


def task_of(settings: Mapping[str, Any]) -> Settings:
    """Those that say what is to be solved. Scores compare only where these are equal."""
    task = {name: settings[name] for name in (*TASK, *DIGESTS) if settings.get(name)}
    if "dataset" in task:
        task["dataset"] = os.path.normpath(task["dataset"])
    return Settings(task)


def method_of(settings: Mapping[str, Any], kind: type[RunConfig], timed: bool = False) -> Settings:
    """Those that say how it is solved. If the runs are `timed`, their speed is part of that."""
    speed = () if timed else (name for name in SPEED if name in kind.may_change)
    left_out = {*TASK, *DIGESTS, *_INCIDENTAL, *speed}
    method = {name: value for name, value in settings.items() if name not in left_out}
    if not settings.get("keep_best") and settings.get("stop_at_return") is None:
        method |= {"curve_points": None, "curve_episodes": None}  # Nothing depends on them.
    return Settings(method)


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, float) and math.isnan(value):  # It would differ from itself.
        return "nan"
    return Settings(value) if isinstance(value, dict) else value


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_text, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
