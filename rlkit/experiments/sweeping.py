"""`sweep`: algorithms × envs × seeds × a grid, as many at once as there are cores."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from rlkit._numbers import whole
from rlkit.experiments.jobs import LOGS, Job, plan
from rlkit.experiments.processes import Reports, run_here
from rlkit.experiments.slurm import check_options, submit
from rlkit.recipes.common.registry import Recipe, find_recipe
from rlkit.training import SavedRun
from rlkit.training.distributed.ranks import launched_ranks
from rlkit.training.runs.reporter import say
from rlkit.training.runs.saved import CONFIG

SEEDS, OUT = (0, 1, 2, 3, 4), "runs/sweep"


class Outcome(NamedTuple):
    """What became of a run: its `summary` if it finished, and otherwise the `error`."""

    folder: Path
    summary: dict[str, Any] | None
    error: str | None


def sweep(
    algorithms: Recipe | Iterable[Recipe],
    envs: Any = (),
    *,
    seeds: Iterable[int] = SEEDS,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] = OUT,
    jobs: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    check: bool = True,
    progress: bool = True,
    **settings: Any,
) -> list[Outcome]:
    """Train every combination into a folder of its own. Finished runs are skipped, others resume.

    A run that fails is reported, and does not stop the rest.

    Args:
        algorithms: One recipe or several: built-in names, files or modules.
        envs: One env or several. Offline recipes can do without.
        seeds: Each variant trains once with each, on each env.
        grid: The values to try for each setting. A recipe that lacks a setting goes without it.
        out: The folder that holds the runs.
        jobs: How many runs train at once. By default, as many as the cores hold.
        slurm: Submit the runs to Slurm, with these options of submitit's, which may be `{}`.
        check: First build the parts of each variant on each env, and refuse if any cannot be.
        progress: Show a progress bar.
        settings: For all runs of the recipes that have them.
    """
    if launched_ranks() > 1:
        raise ValueError("A sweep starts its own processes. Run it without torchrun.")
    limit = None if jobs is None else whole("jobs", jobs)
    recipes = list(dict.fromkeys(map(find_recipe, _some("algorithms", _listed(algorithms)))))
    seeds = list(dict.fromkeys(whole("A seed", seed, 0) for seed in _some("seeds", seeds)))
    values = {name: _some(f"The grid's {name}", each) for name, each in (grid or {}).items()}
    if slurm is not None:
        check_options(slurm)
    planned = plan(recipes, _listed(envs) or [""], seeds, values, settings, Path(out))
    waiting, errors = [job for job in planned if not job.finished], {}
    if len(waiting) < len(planned):
        say(f"{len(planned) - len(waiting)} of {len(planned)} runs have finished already.")
    others = {file.parent for file in Path(out).glob(f"*/{CONFIG}")} - {j.folder for j in planned}
    if waiting and others:
        say(f"{out} has runs with other seeds, settings or code, which stay: {len(others)}.")
    if waiting:
        if check:
            _check(waiting, None if slurm is not None else limit, on_cpu=slurm is not None)
        _open_logs(waiting)
        reports = run_here(waiting, limit) if slurm is None else submit(waiting, limit, slurm)
        errors = _follow(reports, len(waiting), progress)
    return [
        Outcome(job.folder, SavedRun(job.folder).summary(), None)
        if job.finished
        else Outcome(job.folder, None, errors[job])
        for job in planned
    ]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _some(name: str, values: Any) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not (found := list(values) if is_list else []):
        raise ValueError(f"{name} must be a list of one or more values, but got {values!r}.")
    return found


def _open_logs(jobs: Sequence[Job]) -> None:
    (jobs[0].folder.parent / LOGS).mkdir(parents=True, exist_ok=True)
    for job in jobs:
        job.log.touch()
        job.record("failed").unlink(missing_ok=True)


def _check(jobs: Sequence[Job], limit: int | None, on_cpu: bool) -> None:
    """Build each variant that no earlier sweep has tried, in a process that then ends."""
    tried = {job.variant for job in jobs if job.log.exists()}
    firsts = {job.variant: job for job in reversed(jobs) if job.variant not in tried}
    if not firsts:
        return
    with tempfile.TemporaryDirectory() as scratch:
        trials = [
            replace(
                job,
                folder=Path(scratch, job.folder.name),
                given=job.given | ({"device": "cpu"} if on_cpu else {}),
                check_only=True,
            )
            for job in reversed(firsts.values())
        ]
        _open_logs(trials)
        with closing(run_here(trials, limit)) as reports:
            for trial in (job for _, ended in reports for job in ended if job.failure()):
                name = trial.folder.name.rpartition("-seed")[0]
                error = ValueError(
                    f"{name} cannot start, so nothing was trained: {trial.failure()}"
                )
                error.add_note("With --no-check, the runs that can start go ahead.")
                raise error


def _follow(reports: Reports, total: int, progress: bool) -> dict[Job, str]:
    """Show the progress, and return the cause of each failure."""
    errors: dict[Job, str] = {}
    warned, done = set(), 0
    form = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with (
        closing(reports),
        tqdm(total=total, bar_format=form, smoothing=0, disable=not progress) as bar,
    ):
        for running, ended in reports:
            done += len(ended)
            for job, fate in ended.items():
                for warning in job.warned():
                    if warning not in warned:
                        warned.add(warning)
                        warnings.warn(f"{job.folder.name}: {warning}", stacklevel=3)
                if not job.finished:
                    errors[job] = job.failure() or fate
                    job.fail(errors[job])
                    say(f"{job.folder} failed: {errors[job]}")
            if progress:
                bar.n = done + sum(job.progress() for job in running)
                failed = f", {len(errors)} failed" * bool(errors)
                bar.set_postfix_str(f"{done - len(errors)} of {total} runs finished{failed}")
    return errors
