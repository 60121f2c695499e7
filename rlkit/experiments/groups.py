"""Finding runs, and sorting them into tasks and variants by their recipe and settings.

A variant is a recipe and the settings that its user chose. The others are the recipe's defaults,
which differ by task. A run does not say whether a value that equals its default was chosen, so the
variants are the few sets of choices that account for all runs. One run may serve two of them.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rlkit._keys import suggest
from rlkit.envs.names import stored_in
from rlkit.experiments.settings import DIGESTS, Settings, method_of, task_of
from rlkit.recipes.common.registry import recipe_of
from rlkit.training import RunConfig, SavedRun
from rlkit.training.runs.origin import Origin
from rlkit.training.runs.saved import CONFIG, settings_of, values_before

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Item = TypeVar("Item")


class Group(NamedTuple):
    """The runs of one variant on one task, in the order of their seeds."""

    variant: str
    task: str
    runs: list[SavedRun]


def as_paths(given: Paths) -> list[Path]:
    """One path or several, as a list."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def find_runs(folders: Iterable[Path]) -> tuple[list[SavedRun], dict[Path, str]]:
    """The runs in these folders at any depth, and for those that cannot be read, why not."""
    runs, unread, seen = [], {}, set()
    for given in folders:
        if not given.is_dir():
            raise FileNotFoundError(f"{given} is not a run folder, nor a folder of runs.")
        for place, inner, files in os.walk(given, followlinks=True):
            inner.sort()
            if (real := os.path.realpath(place)) in seen:
                inner.clear()
            elif CONFIG in files:
                try:
                    runs.append(SavedRun(place))
                    inner.clear()
                except (ValueError, OSError) as error:
                    unread[Path(place)] = f"cannot be read: {error}"
            seen.add(real)
    return runs, unread


def distinct_seeds(runs: Iterable[SavedRun]) -> tuple[list[SavedRun], dict[Path, str]]:
    """The first run with each seed, and a reason for each other. A repeat is no new evidence."""
    kept = []
    repeats: dict[Path, str] = {}
    for first, *others in split(runs, lambda run: run.settings.get("seed", run.folder)).values():
        kept.append(first)
        repeats |= {run.folder: f"repeats the seed of {first.folder}" for run in others}
    return kept, repeats


def split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    """The items under each of their keys, in the order of their first appearance."""
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return dict(found)


def group_runs(
    runs: Sequence[SavedRun], ignore: Collection[str] = (), timed: bool = False
) -> list[Group]:
    """The groups, with rlkit's recipes before the user's, and fewer choices before more."""
    known = {name for run in runs for name in run.settings} | {*DIGESTS}
    if unknown := [name for name in ignore if name not in known]:
        raise ValueError(f"No run has a setting {unknown[0]!r}.{suggest(unknown[0], known)}")
    runs = sorted(runs, key=lambda run: (run.settings.get("seed", 0), run.folder))
    by_code = split(runs, _code_of)
    variants = [
        variant
        for code in sorted(by_code, key=lambda code: (bool(code.digest), code))
        for variant in _Recipe(code, by_code[code], ignore, timed).variants()
    ]
    tasks = _task_names({cell.task for variant in variants for cell in variant.cells})
    return [
        Group(name, tasks[cell.task], cell.runs)
        for name, variant in zip(_variant_names(variants), variants, strict=True)
        for cell in variant.cells
    ]


class _Code(NamedTuple):
    recipe: str
    digest: str
    is_old: bool


@dataclass(eq=False)
class _Cell:
    """The runs of a recipe that differ in nothing but their seeds."""

    task: Settings
    method: Settings
    runs: list[SavedRun]


class _Variant(NamedTuple):
    code: _Code
    choices: Settings
    cells: list[_Cell]


def _code_of(run: SavedRun) -> _Code:
    name = Path(run.recipe).name if os.path.isabs(run.recipe) else run.recipe
    # Release 0.1 had neither of these settings, and a run of it keeps both off when it is resumed.
    return _Code(name, run.code, not (run.settings.get("rescale") or run.settings.get("masks")))


class _Recipe:
    """The runs of one recipe, and what its defaults were for them."""

    def __init__(
        self, code: _Code, runs: list[SavedRun], ignore: Collection[str], timed: bool
    ) -> None:
        self._code, self._folder = code, runs[0].folder
        self._ignore, self._timed = ignore, timed
        self._module: Any = None
        self._kind, self._is_unchanged = RunConfig, False
        with suppress(ValueError, ImportError, OSError):  # Runs compare without their code too.
            self._module, self._kind = recipe_of(runs[0])
            edited = Origin.of_recipe(self._module, self._kind).code != code.digest
            self._is_unchanged = not (code.is_old or (runs[0].origin.recipe and edited))
        self._before = values_before(self._kind)
        self._defaults = cache(self._todays_defaults)
        by_settings = split(runs, self._task_and_method)
        self._cells = {key: _Cell(key[0], key[1], found) for key, found in by_settings.items()}
        by_task = split(self._cells.values(), lambda cell: cell.task)
        self._assumed = {task: self._shared(cells) for task, cells in by_task.items()}

    def variants(self) -> list[_Variant]:
        """Sets of choices that cover all cells: first those that span most tasks, or say most."""
        changes = {cell: self._changes(cell) for cell in self._cells.values()}
        chosen = {item for each in changes.values() for item in each.items()}
        # A value that was chosen for one task may have been chosen where it is the default too.
        also = [Settings(item for item in c.method.items() if item in chosen) for c in changes]
        spans = {each: self._span(each) for each in dict.fromkeys([*changes.values(), *also])}
        found, uncovered = [], set(changes)
        for choices in sorted(spans, key=lambda c: (-len(spans[c]), -len(c), c.words())):
            if uncovered.intersection(cells := spans[choices]):
                uncovered.difference_update(cells)
                needed = {name for cell in cells for name in changes[cell]}
                choices = Settings(item for item in choices.items() if item[0] in needed)
                found.append(_Variant(self._code, choices, cells))
        return sorted(found, key=lambda variant: (len(variant.choices), variant.choices.words()))

    def _task_and_method(self, run: SavedRun) -> tuple[Settings, Settings]:
        settings = self._before | run.settings | run.task_digests | {"ranks": run.world_size}
        task = task_of({n: value for n, value in settings.items() if n not in self._ignore})
        return task, Settings(self._defaults(task, Settings()) | self._method(settings))

    def _method(self, settings: dict[str, Any]) -> Settings:
        method = method_of(settings, self._kind, self._timed)
        return Settings(item for item in method.items() if item[0] not in self._ignore)

    def _todays_defaults(self, task: Settings, switches: Settings) -> Settings:
        """Nothing, if the recipe is not at hand or refuses these settings."""
        given = {name: value for name, value in (task | switches).items() if name not in DIGESTS}
        env = stored_in(self._folder, given.pop("env", ""))
        try:
            return self._method(settings_of(self._module.defaults(env, **given)) | {"ranks": 1})
        except Exception:  # It may be the user's code, or need a dataset that has moved.
            return Settings()

    def _shared(self, cells: list[_Cell]) -> Settings:
        """Where a default is not known, a value that all runs on the task have stands in."""
        first = cells[0]
        known = self._defaults(first.task, Settings()) if self._is_unchanged else {}
        return Settings(
            (name, value)
            for name, value in first.method.items()
            if name not in known or name == "backend"  # A run records what "auto" turned out as.
            if all(cell.method.get(name) == value for cell in cells)
        )

    def _with(self, task: Settings, choices: Settings) -> Settings:
        """The method that these choices give on a task. Some of them move other defaults."""
        plain = self._defaults(task, Settings())
        switches = Settings(item for item in choices.items() if _moves(item[0], plain))
        moved = self._defaults(task, switches) if self._is_unchanged else {}
        return Settings(plain | moved | self._assumed[task] | choices)

    def _changes(self, cell: _Cell) -> Settings:
        """The choices without which the cell's task would have had another method."""
        plain = self._with(cell.task, Settings())
        changes = Settings(item for item in cell.method.items() if item not in plain.items())
        # A chosen value may undo what a switch has moved.
        while undone := cell.method.items() - self._with(cell.task, changes).items():
            changes = Settings(changes | dict(undone))
        for name in list(changes):
            fewer = Settings(item for item in changes.items() if item[0] != name)
            if self._with(cell.task, fewer) == cell.method:
                changes = fewer
        return changes

    def _span(self, choices: Settings) -> list[_Cell]:
        keys = ((task, self._with(task, choices)) for task in self._assumed)
        return [self._cells[key] for key in keys if key in self._cells]


def _moves(name: str, defaults: Settings) -> bool:
    """Whether other defaults may follow from it: a switch, a choice or the run's length."""
    return name == "frames" or isinstance(defaults.get(name, 0), bool | str | None)


def _task_names(tasks: Collection[Settings]) -> dict[Settings, str]:
    """The env or the dataset, with the settings in which its versions differ."""
    names = {}
    for name, versions in split(tasks, lambda t: t.get("env") or t.get("dataset", "")).items():
        alike = [key for key in versions[0] if len({task.get(key) for task in versions}) == 1]
        for task in versions:
            others = Settings((n, v) for n, v in task.items() if v != name and n not in alike)
            names[task] = ", ".join([name, *others.words()])
    return names


def _variant_names(variants: Sequence[_Variant]) -> list[str]:
    """The recipe, with the chosen settings in which any runs differ."""
    values, codes = defaultdict(set), defaultdict(set)
    chosen: dict[_Code, set[str]] = defaultdict(set)
    for code, choices, cells in variants:
        codes[code.recipe].add(code)
        chosen[code].update(choices)
        for cell in cells:
            for name, value in cell.method.items():
                values[name].add(value)
    names = []
    for code, _, cells in variants:
        marks = [code.recipe]
        if any(other.digest != code.digest for other in codes[code.recipe]):
            marks.append(f"code {code.digest}")
        if code.is_old and not all(other.is_old for other in codes[code.recipe]):
            marks.append("defaults of 0.1")
        shown = Settings(
            (name, value)
            for name, value in cells[0].method.items()
            if name in chosen[code] and len(values[name]) > 1
            if all(cell.method.get(name) == value for cell in cells)
        )
        names.append(", ".join(marks + shown.words()))
    return names
