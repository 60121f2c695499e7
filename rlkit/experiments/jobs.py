"""The runs of a sweep: their settings, their folders, and what each leaves in the sweep's logs."""

import faulthandler
import hashlib
import itertools
import json
import math
import os
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from rlkit._errors import explain, plain_warning
from rlkit.experiments.settings import Settings, method_of, task_of
from rlkit.recipes.common.configuring import configure
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Run, RunConfig, SavedRun
from rlkit.training.runs.origin import Origin, recipe_name
from rlkit.training.runs.saved import CONFIG, METRICS, SUMMARY, as_json, settings_of
from rlkit.training.runs.values import check_names, hints

LOGS = "sweep-logs"
_MOST_RUNS = 10_000
_WARNING = "rlkit: warning: "
_NOT_IN_A_GRID = {
    "env": "List the envs after the algorithms.",
    "seed": "List them in --seeds.",
    "out": "The sweep names each run's folder.",
    "resume": "A sweep always resumes.",
}


@dataclass(eq=False)
class Job:
    """One run. It can be sent to another process, which finds the recipe by its name.

    Attributes:
        recipe: How `rlkit train` names the recipe.
        module: The name under which the sweep's process has imported it.
        code: The digest of its code, if that is the user's.
        given: The settings that the user chose, with the env and the seed.
        folder: The run folder.
        threads: Those of torch.
        cores: How many it keeps busy.
        length: Its frames or updates, or 0 if its settings do not say.
        variant: Equal for the jobs that differ only in their seeds.
        command: The one that started the sweep, for the run to record.
        check_only: Whether it ends once its parts are built.
    """

    recipe: str
    module: str
    code: str
    given: dict[str, Any]
    folder: Path
    threads: int
    cores: int
    length: int
    variant: str
    command: str = field(default_factory=lambda: shlex.join(sys.orig_argv))
    check_only: bool = False

    @property
    def log(self) -> Path:
        """What the run printed. It exists from the moment that the run is planned."""
        return self.record("log")

    def record(self, kind: str) -> Path:
        """A file about the run. It lies outside the run folder, which must be empty at first."""
        return self.folder.parent / LOGS / f"{self.folder.name}.{kind}"

    @property
    def finished(self) -> bool:
        return (self.folder / SUMMARY).exists()

    @property
    def has_own_code(self) -> bool:
        """Whether the recipe, the env or a wrapper is the user's, and so may keep any state."""
        import gymnasium

        env = self.given.get("env", "")
        if self.code or self.given.get("wrappers") or not isinstance(env, str) or ":" in env:
            return True
        registered = gymnasium.registry.get(env)
        return bool(registered and not str(registered.entry_point).startswith("gymnasium."))

    def failure(self) -> str:
        """Why its latest attempt failed, or ""."""
        return _read(self.record("failed"))

    def fail(self, cause: str) -> None:
        with suppress(OSError):  # The cause may be a full disk.
            self.record("failed").write_text(cause, "utf-8", "replace")

    def progress(self) -> float:
        """The share that is done, going by the last row of its metrics."""
        with suppress(ValueError, IndexError, ZeroDivisionError):
            step = _read(self.folder / METRICS).splitlines()[-1].partition(",")[0]
            return min(float(step) / self.length, 1.0)
        return 0.0

    def warned(self) -> list[str]:
        """The warnings in its log."""
        with self.log.open(encoding="utf-8", errors="replace") as lines:
            return [line[len(_WARNING) :].strip() for line in lines if line.startswith(_WARNING)]

    def __call__(self) -> None:
        """Train in this process, which is given over to the run."""
        output = self.log.open("a", buffering=1, encoding="utf-8", errors="replace")
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)
        sys.stdout = sys.stderr = output
        faulthandler.enable(output)
        Run.check_only = self.check_only
        try:
            recipe = sys.modules.get(self.module) or find_recipe(self.recipe)
            if _code(recipe) != self.code:
                raise ValueError(f"{self.recipe} has been edited since the sweep began.")
            given = self.given | {"out": str(self.folder), "resume": True, "progress": False}
            with warnings.catch_warnings():
                warnings.showwarning = _log_warning
                config = configure(recipe, "", **given)
                config.command = self.command
                recipe.train(config)
        except Exception as error:
            traceback.print_exc()
            self.fail(explain(error) or type(error).__name__)


def _log_warning(message: object, *where: object, **more: object) -> None:
    print(_WARNING + " ".join(plain_warning(message).split()), file=sys.stderr)


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text("utf-8", "replace")
    return ""


def _code(recipe: ModuleType) -> str:
    return Origin.of_recipe(recipe, recipe.Config).code


def planned_runs(folders: Iterable[Path], runs: Iterable[SavedRun]) -> dict[Path, str]:
    """What the logs of sweeps say against each run that has failed or has not begun."""
    found = {}
    for out in {*folders, *(run.folder.parent for run in runs)}:
        for log in (out / LOGS).glob("*.log"):
            if cause := _read(log.with_suffix(".failed")):
                found[out / log.stem] = f"failed: {cause}"
            elif not (out / log.stem / CONFIG).exists():
                found[out / log.stem] = "has not started"
    begun = {run.folder for run in runs}
    return {f: reason for f, reason in found.items() if f in begun or not (f / SUMMARY).exists()}


def having(name: str, recipes: Sequence[ModuleType]) -> list[ModuleType]:
    """The recipes that have this setting, of which there must be one."""
    if found := [recipe for recipe in recipes if name in hints(recipe.Config)]:
        return found
    refusals = []
    for recipe in recipes:
        try:
            check_names(recipe.Config, [name], recipe_name(recipe))
        except ValueError as error:
            refusals.append(str(error))
    raise ValueError(" ".join(refusals))


def plan(
    recipes: Sequence[ModuleType],
    envs: Sequence[Any],
    seeds: Sequence[int],
    grid: Mapping[str, Sequence[Any]],
    settings: Mapping[str, Any],
    out: Path,
) -> list[Job]:
    """The distinct runs, seed after seed, with their settings checked. Nothing is written."""
    for name in *grid, *settings:
        having(name, recipes)
        if name in _NOT_IN_A_GRID:
            raise ValueError(f"{name} is the sweep's to set. {_NOT_IN_A_GRID[name]}")
        if name in grid and name in settings:
            raise ValueError(f"{name} is both in the grid and a fixed setting. Leave one out.")
    grids = {r: {n: each for n, each in grid.items() if n in hints(r.Config)} for r in recipes}
    count = len(envs) * len(seeds) * sum(math.prod(map(len, g.values())) for g in grids.values())
    if count > _MOST_RUNS:
        raise ValueError(f"The sweep has {count:,} runs, but at most {_MOST_RUNS:,} fit. Split it.")
    # A run keeps its folder when a wider grid would describe it in other words.
    begun = [*(log.stem for log in (out / LOGS).glob("*.log")), *(f.name for f in out.glob("*"))]
    names = {name.rpartition("-")[2]: name for name in begun}
    jobs: dict[tuple[int, str], Job] = {}
    for env, (recipe, own) in itertools.product(envs, grids.items()):
        for values in itertools.product(*own.values()):
            point = dict(zip(own, values, strict=True))
            fixed = {n: value for n, value in settings.items() if n in hints(recipe.Config)}
            given = fixed | point | ({"env": env} if env else {})
            # The run's own device may exist only where it trains, and CUDA survives no fork.
            config = configure(recipe, "", **given | {"seed": max(seeds), "device": "cpu"})
            full = settings_of(config) | as_json({"device": given.get("device", "cpu")})
            who = recipe_name(recipe), recipe.__name__, _code(recipe)
            words = [Path(who[0]).name.removesuffix(".py"), config.env]
            variant = _identity(words[0], who[2], config, full, point)
            words += Settings((name, full[name]) for name in point).words()
            cores = max(config.threads, config.num_workers or 1)
            sizes = config.threads, cores, full.get("frames") or full.get("updates", 0)
            for place, seed in enumerate(seeds):
                key = hashlib.sha256(f"{variant} {seed}".encode()).hexdigest()[:10]
                folder = out / names.setdefault(key, f"{_safe(words)}-seed{seed}-{key}")
                _check_begun(folder, full | {"seed": seed}, config)
                job = Job(*who, given | {"seed": seed}, folder, *sizes, variant)
                jobs.setdefault((place, key), job)
    return [jobs[key] for key in sorted(jobs, key=lambda key: key[0])]


def _identity(
    recipe: str, code: str, config: RunConfig, settings: dict[str, Any], point: Iterable[str]
) -> str:
    """All that makes another run of it. A setting that a later release adds changes nothing."""
    defaults = Settings(as_json({each.name: each.default for each in fields(config)}))
    defining = task_of(settings | config.task_digests()) | method_of(settings, type(config))
    defining |= Settings((name, settings[name]) for name in point if name not in defining)
    changed = {name: value for name, value in defining.items() if value != defaults.get(name)}
    return json.dumps([recipe, code, changed], sort_keys=True)


def _safe(words: Sequence[str]) -> str:
    """A short name that every file system and shell takes as it is."""
    parts = (re.sub(r"[^A-Za-z0-9.=+-]+", "_", word).strip("_.-")[:40] for word in words)
    return "-".join(filter(None, parts))[:100] or "run"


def _check_begun(folder: Path, settings: dict[str, Any], config: RunConfig) -> None:
    """Refuse a change that makes no other run, but that a run cannot take once it has begun."""
    if not (folder / CONFIG).exists():
        return
    free = (*config.may_change, "backend")
    for name, old in as_json(SavedRun(folder).settings).items():
        if name not in free and Settings({name: old}) != Settings({name: settings.get(name, old)}):
            raise ValueError(
                f"The run in {folder} has {name}={old!r}, but this sweep asks for "
                f"{settings[name]!r}. Ask for the same, or choose another --out."
            )
