"""`compare`: the scores of variants by task and overall, and whether they differ."""

import csv
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlkit._disk import atomic_write
from rlkit._keys import suggest
from rlkit.experiments.figure import OVERALL, Range, draw_comparison, normalized
from rlkit.experiments.groups import (
    Group,
    Paths,
    as_paths,
    distinct_seeds,
    find_runs,
    group_runs,
    split,
)
from rlkit.experiments.jobs import planned_runs
from rlkit.experiments.statistics import Estimate, interquartile_mean, probability_of_improvement
from rlkit.training import SavedRun
from rlkit.training.runs.loggers import as_cell

_SCORES = ("eval_return", "estimated_return")
# With 3 seeds, one comparison in five finds a difference between a variant and itself.
_LEAST_SEEDS, _ENOUGH_SEEDS = 5, 10
_TOO_FEW = "too few seeds to tell"
_NONE = Estimate(math.nan)


class Result(NamedTuple):
    """How one variant did on one task, or on all of them.

    Attributes:
        task: The task's name, or "overall".
        variant: The recipe, and the settings that set it apart.
        metric: What was scored.
        runs: How many runs count.
        left_out: How many more there are that do not.
        iqm: The interquartile mean of their scores.
        improvement: The probability that a run scores above one of the baseline.
        verdict: "higher" or "lower" than the baseline, "no clear difference", "too few seeds to
            tell", "baseline", or "" on a task that the baseline lacks.
    """

    task: str
    variant: str
    metric: str
    runs: int
    left_out: int
    iqm: Estimate
    improvement: Estimate
    verdict: str


@dataclass
class Comparison:
    """What `compare` found. Printing it shows the table and the notes.

    Attributes:
        results: The rows of the table. `comparison[task, variant]` is one of them.
        baseline: The variant that the others are held against.
        ranges: For each task, the scores that count as 0 and as 1 overall.
        left_out: The folders of the runs that do not count, each with the reason.
        notes: What else a reader of the table must know.
    """

    results: list[Result]
    baseline: str
    ranges: dict[str, Range]
    left_out: dict[Path, str]
    notes: list[str]
    _groups: list[Group] = field(repr=False)
    _given_ranges: dict[str, Range] = field(repr=False)

    def __getitem__(self, key: tuple[str, str]) -> Result:
        rows = {(result.task, result.variant): result for result in self.results}
        if key not in rows:
            raise KeyError(f"There is no task and variant {key}. There are {list(rows)}.")
        return rows[key]

    def __str__(self) -> str:
        lines = []
        for task, results in split(self.results, lambda result: result.task).items():
            header = [task, "runs", f"IQM of {results[0].metric}", "P(above baseline)", ""]
            lines += [header, *map(_cells, results), [""] * len(header)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*table, *self.notes, *_left_out_lines(self.left_out)])

    def figure(self) -> Any:
        """A matplotlib figure of the curves, the scores and the probabilities, with intervals."""
        last = [result for result in self.results if result.task == self.results[-1].task]
        return draw_comparison(self._groups, last, self.baseline, self._given_ranges)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write compare.csv and compare.png, in place of any earlier ones."""
        ends = ("", "_low", "_high")
        header = [*Result._fields[:5], *(n + end for n in Result._fields[5:7] for end in ends)]
        with (
            atomic_write(Path(folder, "compare.csv"), durable=False) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.writer(file)
            writer.writerow([*header, "baseline", "verdict"])
            for row in self.results:
                cells = [*row[:5], *row.iqm, *row.improvement, self.baseline, row.verdict]
                writer.writerow(map(_csv_cell, cells))
        with atomic_write(Path(folder, "compare.png"), suffix=".png", durable=False) as draft:
            self.figure().savefig(draft, dpi=100)


def compare(
    runs: Paths,
    *,
    metric: str | None = None,
    baseline: str | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    ignore: Collection[str] = (),
) -> Comparison:
    """Group the finished runs into variants and tasks, and score each against a baseline.

    Args:
        runs: Run folders, or folders that hold runs at any depth.
        metric: An entry of summary.json. By default eval_return, or else estimated_return.
        baseline: A variant's name. By default, the first of those that have the most tasks.
        ranges: For a task, the scores that count as 0 and as 1 overall. By default, the lowest
            and the highest of its runs.
        ignore: Settings in which the runs of a variant may differ.
    """
    folders = as_paths(runs)
    saved, left_out = find_runs(folders)
    scores = _Scores(group_runs(saved, ignore), metric, planned_runs(folders, saved) | left_out)
    if not scores.groups:
        lines = _left_out_lines(scores.left_out) or ["Name run folders, or folders of runs."]
        raise ValueError(" ".join([f"No run in {', '.join(map(str, folders))} counts.", *lines]))
    by_variant, tasks = scores.by_variant, sorted(scores.metrics)
    if baseline is None:
        baseline = max(by_variant, key=lambda variant: len(by_variant[variant]))
    _check_name("variant", baseline, by_variant)
    given = {task: _checked_range(task, ends, tasks) for task, ends in (ranges or {}).items()}
    used = {task: given.get(task) or scores.range_of(task) for task in tasks}
    results = [
        scores.result(task, variant, baseline)
        for task in tasks
        for variant, own in by_variant.items()
        if task in own
    ]
    if len(tasks) > 1:
        whole = [variant for variant, own in by_variant.items() if len(own) == len(tasks)]
        results += [scores.result(OVERALL, variant, baseline, used) for variant in whole]
    notes = list(_notes(scores, results, baseline, used))
    return Comparison(results, baseline, used, scores.left_out, notes, scores.groups, given)


class _Scores:
    """The runs that count, and their scores by variant and task."""

    def __init__(self, groups: list[Group], metric: str | None, left_out: dict[Path, str]) -> None:
        self.left_out = left_out
        self.groups: list[Group] = []
        self.by_variant: dict[str, dict[str, np.ndarray]] = {}
        self.metrics: dict[str, str] = {}
        self.summaries: dict[Path, dict[str, Any]] = {}
        self._all_runs = {(group.variant, group.task): len(group.runs) for group in groups}
        for run in (run for group in groups for run in group.runs):
            try:
                if (summary := run.summary()) is None:
                    left_out.setdefault(run.folder, "has not finished")
                else:
                    self.summaries[run.folder] = summary
                    left_out.pop(run.folder, None)
            except ValueError as error:
                left_out[run.folder] = f"cannot be read: {error}"
        entries = (entry for summary in self.summaries.values() for entry in summary.items())
        names = {name for name, value in entries if isinstance(value, int | float | None)}
        if metric and names:
            _check_name("metric", metric, sorted(names))
        for group in groups:
            self._add(group, [metric] if metric else _SCORES)

    def _add(self, group: Group, wanted: Sequence[str]) -> None:
        scores = {}
        for run in group.runs:
            if (summary := self.summaries.get(run.folder)) is not None:
                first = next((name for name in wanted if name in summary), wanted[0])
                name = self.metrics.get(group.task, first)
                if isinstance(score := summary.get(name), int | float) and math.isfinite(score):
                    scores[run], self.metrics[group.task] = score, name
                else:
                    self.left_out[run.folder] = f"has no finite {name}"
        kept, repeats = distinct_seeds(scores)
        self.left_out |= repeats
        if kept:
            self.groups.append(group._replace(runs=kept))
            found = np.array([scores[run] for run in kept], float)
            self.by_variant.setdefault(group.variant, {})[group.task] = found

    def range_of(self, task: str) -> Range:
        found = np.concatenate([own[task] for own in self.by_variant.values() if task in own])
        return found.min().item(), found.max().item()

    def result(
        self, task: str, variant: str, baseline: str, ranges: dict[str, Range] | None = None
    ) -> Result:
        """On one task, or on all of those in `ranges`."""
        ours = {name: self.by_variant[variant][name] for name in ranges or [task]}
        theirs = {name: each for name, each in self.by_variant[baseline].items() if name in ours}
        improvement, verdict = _NONE, "baseline" * (variant == baseline)
        if variant != baseline and len(theirs) == len(ours):
            improvement = probability_of_improvement(ours, theirs)
            verdict = _verdict(improvement, min(map(len, [*ours.values(), *theirs.values()])))
        runs = sum(map(len, ours.values()))
        left_out = sum(self._all_runs[variant, name] for name in ours) - runs
        if ranges:
            ours = {name: normalized(each, ranges[name]) for name, each in ours.items()}
        metric, iqm = "normalised score" if ranges else self.metrics[task], interquartile_mean(ours)
        return Result(task, variant, metric, runs, left_out, iqm, improvement, verdict)


def _verdict(improvement: Estimate, seeds: int) -> str:
    if seeds < _LEAST_SEEDS:
        return _TOO_FEW
    if improvement.low <= 0.5 <= improvement.high:
        return "no clear difference"
    return "higher" if improvement.low > 0.5 else "lower"


def _check_name(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        listed, longer = "; ".join(known), [each for each in known if each.startswith(name)]
        near = f" Did you mean {' or '.join(longer[:3])}?" if longer else ""
        raise ValueError(
            f"There is no {what} {name!r}.{near or suggest(name, known)} There are: {listed}."
        )


def _checked_range(task: str, ends: Any, tasks: Sequence[str]) -> Range:
    _check_name("task", task, tasks)
    match ends:
        case [int() | float() as low, int() | float() as high] if 0 < high - low < math.inf:
            return low, high
    raise ValueError(f"The range of {task} must be a score and a higher one, but got {ends!r}.")


def _notes(
    scores: _Scores, results: list[Result], baseline: str, ranges: dict[str, Range]
) -> Iterator[str]:
    has_brackets = any(not math.isnan(result.iqm.low) for result in results)
    yield f"The baseline is {baseline}." + " Brackets hold 95% bootstrap intervals." * has_brackets
    if results[-1].task == OVERALL:
        ends = "; ".join(f"{low:.6g} and {high:.6g} on {t}" for t, (low, high) in ranges.items())
        yield f"Overall, each task counts equally, and these scores count as 0 and 1: {ends}."
    if (seeds := min(len(group.runs) for group in scores.groups)) < _LEAST_SEEDS:
        yield (
            f"A variant has only {seeds} run{'s' * (seeds > 1)} on a task, which is {_TOO_FEW}. "
            f"A verdict needs {_LEAST_SEEDS}."
        )
    elif seeds < _ENOUGH_SEEDS:
        yield f"Intervals from {seeds} seeds are somewhat narrow. {_ENOUGH_SEEDS} make them fair."
    yield from _notes_on_versions([run for group in scores.groups for run in group.runs])
    for variant, own in scores.by_variant.items():
        if lacking := [task for task in ranges if task not in own]:
            yield f"{variant} has no overall score, since it has no run on {'; '.join(lacking)}."
    for task, groups in split(scores.groups, lambda group: group.task).items():
        settings = [group.runs[0].settings for group in groups]
        lengths = sorted({each.get("frames") or each.get("updates", 0) for each in settings})
        if len(lengths) > 1:
            yield f"On {task}, variants trained for {lengths[0]:,} to {lengths[-1]:,} steps."
    yield from _notes_on_runs(scores)


def _notes_on_versions(runs: list[SavedRun]) -> Iterator[str]:
    """A digest does not say which version is the newer."""
    versions: dict[str, dict[str, None]] = {}
    for run in sorted(runs, key=lambda run: [str(start.get("time")) for start in run.starts]):
        sources = {"code": run.recipe, "env_code": run.settings.get("env")}
        for kind, value in ({"code": run.code} | run.task_digests).items():
            source = sources.get(kind) or run.settings.get("dataset")
            versions.setdefault(f"{kind} of {source}", {})[value] = None
    for name, values in versions.items():
        if len(values := {value: None for value in values if value}) > 1:
            yield f"The {name} has changed between runs. Oldest first: {', '.join(values)}."


def _notes_on_runs(scores: _Scores) -> Iterator[str]:
    served: dict[SavedRun, list[Group]] = {}
    for group in scores.groups:
        for run in group.runs:
            served.setdefault(run, []).append(group)
    shared = [(uses[0].task, *(g.variant for g in uses)) for uses in served.values() if uses[1:]]
    for task, *names in dict.fromkeys(shared):
        yield f"On {task}, {' and '.join(names)} have the same settings, and share their runs."
    doubts = {
        "stopped early": [r for r in served if scores.summaries[r.folder].get("stopped_early")],
        "began with other settings": [r for r in served if any("changed" in s for s in r.starts)],
    }
    for doubt, runs in doubts.items():
        if runs:
            yield f"These runs {doubt}, and count: {', '.join(str(run.folder) for run in runs)}."


def _left_out_lines(left_out: dict[Path, str]) -> list[str]:
    return [
        f"Left out: {folder} {reason.removesuffix('.')}."
        for folder, reason in sorted(left_out.items())
    ]


def _cells(result: Result) -> list[str]:
    runs = f"{result.runs}" + f" of {result.runs + result.left_out}" * bool(result.left_out)
    iqm = _shown(result.iqm, ".2f" if result.task == OVERALL else ".5g")
    return [f"  {result.variant}", runs, iqm, _shown(result.improvement, ".2f"), result.verdict]


def _shown(estimate: Estimate, form: str) -> str:
    value, low, high = (format(each, form) for each in estimate)
    return "" if value == "nan" else value if low == "nan" else f"{value} [{low}, {high}]"


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.8g}"
    return as_cell(cell) if isinstance(cell, str) else cell
