"""Running jobs on a Slurm cluster through submitit, or without one through its local executor."""

import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit._extras import require
from rlkit._keys import suggest
from rlkit.experiments.groups import split
from rlkit.experiments.jobs import LOGS, Job
from rlkit.experiments.processes import Reports, has_room
from rlkit.training.runs.reporter import say

_REQUEUES = 1000  # After the time limit. A run that is preempted is always requeued.
_ARRAY = 1000  # Slurm's default limit on the size of a job array.
_POLL_SECONDS = 5.0


@dataclass
class _Requeued:
    """A run saves on submitit's signal before it passes it on, so the same call resumes it."""

    job: Job

    def __call__(self) -> None:
        self.job()

    def checkpoint(self) -> Any:
        return _submitit().helpers.DelayedSubmission(self)


def _submitit() -> Any:
    return require("submitit", "--slurm", "slurm")


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse what submitit would, whether or not this machine has Slurm."""
    known = sorted(_submitit().SlurmExecutor._valid_parameters())  # noqa: SLF001
    for name, value in options.items():
        if name not in known:
            raise ValueError(
                f"There is no Slurm option {name!r}.{suggest(name, known)} "
                f"There are {', '.join(known)}."
            )
        is_count = name in ("time", "signal_delay_s")
        if is_count and not (isinstance(value, int | float) and value > 0):
            unit = "minutes" if name == "time" else "seconds"
            raise ValueError(f"The Slurm option {name} is a number of {unit}, but got {value!r}.")
        if name in ("nodes", "ntasks_per_node") and value != 1:
            raise ValueError(f"A run of a sweep is one task, so leave out the Slurm option {name}.")


def submit(jobs: Sequence[Job], limit: int | None, options: Mapping[str, Any]) -> Reports:
    """Submit the jobs, and follow them until they end."""
    folder = jobs[0].folder.parent / LOGS / "submitit"
    if shutil.which("sbatch"):
        return _on_cluster(jobs, limit, options, folder)
    say("this machine has no sbatch, so submitit runs the jobs here.")
    return _on_this_machine(jobs, limit, options, folder)


def _resources(job: Job) -> dict[str, int]:
    on_gpu = str(job.given.get("device")).startswith("cuda")
    return {"cpus_per_task": job.cores} | ({"gpus_per_node": 1} if on_gpu else {})


def _on_cluster(
    jobs: Sequence[Job], limit: int | None, options: Mapping[str, Any], folder: Path
) -> Reports:
    queue, records = _queue(), {job: job.record("job") for job in jobs}
    earlier = {job: file.read_text() for job, file in records.items() if file.exists()}
    ids = {job: each for job, each in earlier.items() if each in queue}
    new = [job for job in jobs if job not in ids and not job.finished]
    try:
        for alike in split(new, lambda job: str(_resources(job))).values():
            executor = _submitit().SlurmExecutor(folder, max_num_timeout=_REQUEUES)
            ours = {"job_name": "rlkit", "time": 60, "array_parallelism": limit or _ARRAY}
            executor.update_parameters(**ours | _resources(alike[0]) | dict(options))
            for start in range(0, len(alike), _ARRAY):
                array = alike[start : start + _ARRAY]
                submitted = executor.submit_array(list(map(_Requeued, array)))
                for job, each in zip(array, submitted, strict=True):
                    ids[job] = each.job_id
                    records[job].write_text(each.job_id)
        while ids:
            queue = set(ids.values())
            with suppress(RuntimeError):  # A busy controller answers another time.
                queue = _queue()
            gone = {job: ids.pop(job) for job in [*ids] if ids[job] not in queue}
            time.sleep(_POLL_SECONDS)  # Only now, since a shared disk shows a job's files late.
            yield [*ids], {job: _lost(each, folder) for job, each in gone.items()}
    finally:
        if arrays := sorted({each.partition("_")[0] for each in ids.values()}):
            say(
                "the jobs go on, and the same command follows them again. To end them: "
                f"scancel {' '.join(arrays)}"
            )


def _queue() -> set[str]:
    """The user's jobs that wait or run. submitit would ask sacct, which not every cluster has."""
    command = ["squeue", "--me", "--noheader", "--array", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise RuntimeError(f"Slurm does not answer: {answer.stderr.strip()}")
    return set(answer.stdout.split())


def _lost(job_id: str, folder: Path) -> str:
    return f"Job {job_id} ended before the run did. {folder} has the job's own logs."


def _on_this_machine(
    jobs: Sequence[Job], limit: int | None, options: Mapping[str, Any], folder: Path
) -> Reports:
    """The local executor has no queue, so jobs are submitted as cores come free."""
    waiting = list(jobs)
    running: dict[Job, Any] = {}
    times = {"timeout_min": options.get("time", 10**6), "setup": options.get("setup", ())}
    times |= {"signal_delay_s": options.get("signal_delay_s", 90)}
    try:
        while waiting or running:
            while waiting and has_room(waiting[0], [*running], limit):
                job = waiting.pop(0)
                executor = _submitit().LocalExecutor(folder, max_num_timeout=_REQUEUES)
                executor.update_parameters(**times, **_resources(job))
                running[job] = executor.submit(_Requeued(job))
                job.record("job").write_text(running[job].job_id)
            time.sleep(0.2)
            ended = {job: running.pop(job) for job in [*running] if running[job].done()}
            yield [*running], {job: _lost(each.job_id, folder) for job, each in ended.items()}
    finally:
        for each in running.values():
            each.cancel()
