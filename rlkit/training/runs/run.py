"""The bookkeeping around a training loop."""

import os
import re
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import nn
from tqdm import tqdm

from rlkit._extras import installed, missing
from rlkit._moments import MomentSync
from rlkit._numbers import whole
from rlkit._workers.serve import seed_simulators
from rlkit.graphs import Compiled, Graph
from rlkit.training.distributed import ranks
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.curves import plot_curve
from rlkit.training.files import write_json
from rlkit.training.runs.history import History
from rlkit.training.runs.interrupts import Interrupts
from rlkit.training.learner.learner import Learner
from rlkit.training.runs.loggers import CSVLogger, Logger, Metrics, TensorBoardLogger, WandbLogger
from rlkit.training.runs.profiling import Profile
from rlkit.training.runs.folder import RunFolder, settings_of
from rlkit.training.runs.scores import means, play

_ROWS = 200  # About how many rows metrics.csv gets, however small the batches are.


class Run:
    """Seeds a run, shows its progress, fills its folder, and resumes it.

    Build the parts inside `with Run(config) as run:`, loop over `run.batches(...)` or
    `run.updates(...)`, and end with `run.finish()`. The folder is only made once the loop starts,
    and that is also when `config.resume` restores the parts. Checkpoints are taken between two
    turns of the loop: periodically, and on Ctrl-C or SIGTERM, which then stop the program.

    `loggers` get every row beside those that the config names. The caller closes them.
    """

    def __init__(self, config: RunConfig, loggers: Sequence[Logger] = ()) -> None:
        if config.resume and not config.out:
            raise ValueError("--resume needs --out, the folder of the run to continue.")
        if ranks.launched_ranks() > 1 and not config.data_parallel:
            raise ValueError(
                f"{config.algorithm} does not train on several ranks. Start it without torchrun, "
                "or use ppo or sac."
            )
        for logger in config.loggers:
            if not installed(logger):
                raise missing(f"--loggers {logger}", logger, logger)
        self.config = config
        name = re.sub(r"[^\w.]+", "-", f"{config.algorithm}-{config.env}-{config.seed}")
        self.folder = Path(config.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        self._loggers, self._interrupts = list(loggers), Interrupts()
        self._stack: ExitStack | None = None
        self._parts: dict[str, Any] = {}
        self._graphs: list[Graph] = []
        self._history = History("frames", float)
        self._remaining, self._longest = 1.0, 0
        self._profile: Profile | None = None

    def __enter__(self) -> Self:
        config = self.config
        with ExitStack() as stack:
            stack.enter_context(ranks.join(config.device))
            self.folder = Path(ranks.gather_json(str(self.folder))[0])
            self._files = RunFolder(self.folder, config)
            self._found = ranks.together(self._files.inspect, first_only=True)
            for name, value in self._found["settings"].items():
                setattr(config, name, tuple(value) if isinstance(value, list) else value)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
            torch.manual_seed(config.rank_seed)
            seed_simulators(config.rank_seed)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        stack, self._stack = self._stack, None
        self._interrupts.release()
        if stack is not None:
            stack.close()
        if self._interrupts.pending and exception[0] is None:
            self._interrupts.deliver(self._interrupts.pending)

    @property
    def remaining(self) -> float:
        """The share of the run that was still to come before this turn, for schedules."""
        return self._remaining

    def batches(self, collector: Any, learner: Learner, **others: Any) -> Iterator[TensorDict]:
        """The batches still to come. The collector, the learner and `others` are checkpointed.

        Training returns are read from what `RewardSum` writes.
        """
        self._entered().callback(collector.close)
        if not self._start("frames", others, collector=collector, learner=learner):
            return
        history, size = self._history, ranks.world_size()
        total = len(collector) * collector.frames_per_batch * size
        moments = MomentSync(*[collector.env] if size > 1 else [])
        self._remaining = 1 - history.done / total
        with self._bar(total, "frame") as bar:
            for batch in collector:
                before, history.done = history.done, collector.frames * size
                history.tallies.note(batch, collector.env.specs)
                yield batch
                self._remaining = 1 - history.done / total
                found = self._small_evaluation(before, total)
                if found or history.done - history.logged >= total / _ROWS or history.done >= total:
                    self._add_row(bar, **found)
                self._pause_point(total, moments)

    def updates(
        self, total: int, learner: Learner, policy: nn.Module, **others: Any
    ) -> Iterator[int]:
        """The numbers, from 0, of the updates still to do in a run that has no collector.

        `policy` is the live module, on raw observations. It, the learner and `others` are
        checkpointed. The curve comes from `config.curve_points` small evaluations.
        """
        total = whole("total", total)
        if not self._start("updates", others, policy=policy, learner=learner):
            return
        history, moments = self._history, MomentSync()
        with self._bar(total, "update") as bar:
            for number in range(history.done, total):
                history.done, self._remaining = number + 1, 1 - number / total
                yield number
                if found := self._small_evaluation(number, total):
                    history.recent = [found["eval_return"]]
                    self._add_row(bar, **found)
                elif history.done * _ROWS // total > number * _ROWS // total:
                    self._add_row(bar)
                self._pause_point(total, moments)

    def log(self, outputs: Metrics, **extra: float) -> None:
        """Have the scalars of an update, and any `extra` ones, in the next row of the logs."""
        self._history.outputs, self._history.extra = outputs, extra

    def compiled(self, estimator: nn.Module) -> Callable[[Any], Any]:
        """A value estimator on the run's device, as `Compiled` if the run compiles on a CPU."""
        estimator.to(self.config.device)
        if not self.config.compile or torch.device(self.config.device).type != "cpu":
            return estimator
        self._graphs.append((made := Compiled(estimator)).graph)
        return made

    def note_longest(self, steps: int) -> None:
        """Say that an episode of this many steps has ended, so that evaluation waits for such."""
        self._longest = max(self._longest, steps)

    def drop(self, *names: str) -> None:
        """Leave these of the `others` out of the checkpoint. Call it once the loop has ended."""
        self._history.dropped = list(names)

    def finish(self, **extra: Any) -> dict[str, Any]:
        """Save, evaluate the policy on a fresh env, draw the curve, and return the summary.

        `extra` entries, which are JSON values, are added to the summary. A resumed run that had
        finished already returns its summary, and changes nothing.
        """
        if not self._parts:
            raise RuntimeError("finish() follows a loop over run.batches() or run.updates().")
        if self._found["summary"] is not None:
            return dict(self._found["summary"])
        history, learner = self._history, self._parts["learner"]
        if history.logged < history.done:  # The loop was left early.
            self._add_row(None)
        online = history.unit == "frames"
        facts = {
            "frames": history.done if online else 0,
            "updates": learner.updates if online else history.done,
            "train_seconds": history.train_seconds,
            "compile_seconds": history.compile_seconds,
        }
        extra |= {"profile": self._profile.stop()} if self._profile else {}
        policy = self._save()
        self._interrupts.release()
        if number := max(ranks.gather_json(self._interrupts.pending)):
            self._stop(number)
        facts |= {"compiled": history.compiled, "backend": self.config.backend}
        facts |= {"out": str(self.folder), **extra}
        return dict(ranks.together(lambda: self._conclude(policy, facts), first_only=True))

    def _conclude(self, policy: nn.Module, facts: dict[str, Any]) -> dict[str, Any]:
        config = self.config
        longest = self._history.tallies.longest
        result = play(config, policy, config.eval_episodes, config.eval_seed, longest)
        spread = result["return"].std(correction=0).item()
        summary = means(result) | {
            "eval_return_std": spread,
            "eval_episodes": len(result["return"]),
        }
        title = f"{config.algorithm} on {config.env}, seed {config.seed}"
        plot_curve(self._history.rows, summary["eval_return"], title, self.folder / "curve.png")
        write_json(self.folder / "summary.json", summary | facts)  # Last: it marks the end.
        final = {f"final_{name}": value for name, value in summary.items()}
        if self._history.done == self._began_at:  # A log's first entry replaces that of its step.
            final |= self._history.rows[-1]
        for logger in self._loggers[1:]:  # metrics.csv has summary.json beside it.
            logger.log(final, self._history.done)
        return summary | facts

    def _small_evaluation(self, before: int, total: int) -> dict[str, float]:
        """The means of a few episodes, if a point of the curve has been passed since `before`."""
        config, history = self.config, self._history
        if history.done * config.curve_points // total == before * config.curve_points // total:
            return {}
        episodes = min(config.curve_episodes, config.eval_episodes)
        with history.paused():
            policy = self._with_policy()["policy"]
            longest = history.tallies.longest
            found = means(play(config, policy, episodes, config.eval_seed + 1, longest))
        return {name: value for name, value in found.items() if value or name != "eval_cut"}

    def _entered(self) -> ExitStack:
        if self._stack is None or self._parts:
            raise RuntimeError("A run has one loop, inside `with Run(config) as run:`.")
        return self._stack

    def _start(self, unit: str, others: dict[str, Any], **own: Any) -> bool:
        """Claim the folder, restore the parts and open the logs. Returns whether work is left."""
        stack = self._entered()
        if taken := others.keys() & {"run", "policy", "collector"}:
            raise ValueError(f"The checkpoint uses the name {min(taken)!r} itself. Choose another.")
        self._parts = parts = own | others
        self._history = history = History(
            unit,
            lambda: sum(
                getattr(p, "compile_seconds", 0.0) for p in (*parts.values(), *self._graphs)
            ),
        )
        self._check_ranks_agree()

        def claim() -> dict[str, Any]:
            stack.enter_context(self._files.claimed())
            return self._files.inspect()  # Another process may have used the folder meanwhile.

        if self._found["summary"] is None:
            self._found = ranks.together(claim, first_only=True)
        if self._found["checkpoint"]:
            self._files.load(history, self._with_policy())
        history.tallies.longest = max(history.tallies.longest, self._longest)
        if self._found["longer"] and history.dropped:
            raise ValueError(
                f"The run in {self.folder} cannot be made longer: it ended without saving "
                f"{', '.join(history.dropped)}."
            )
        if self._found["summary"] is not None:
            self._say(f"the run in {self.folder} has finished already.")
            return False
        if self._found["checkpoint"]:
            stretched = " Schedules stretch to the new length." * self._found["longer"]
            self._say(f"resuming {self.folder} after {history.done:,} {unit}.{stretched}")
        with history.paused():
            ranks.together(lambda: self._open_logs(stack), first_only=True)
        self._began_at, self._due = history.done, time.monotonic() + self.config.checkpoint_seconds
        if self.config.profile:
            self._profile = Profile()
            stack.callback(self._profile.stop)
        self._interrupts.hold()
        return True

    def _check_ranks_agree(self) -> None:
        first, *rest = ranks.gather_json(settings_of(self.config))
        for index, other in enumerate(rest, 1):
            for name in first.keys() - {*self.config.may_change} | {"algorithm"}:
                if other.get(name) != first[name]:
                    raise ValueError(
                        f"{name} is {first[name]!r} on rank 0 but {other.get(name)!r} on rank "
                        f"{index}. Give every rank the same command."
                    )

    def _open_logs(self, stack: ExitStack) -> None:
        config, folder, history = self.config, self.folder, self._history
        stack.callback(self._free_unused_folder)
        self._files.write_settings()
        (folder / "metrics.csv").unlink(missing_ok=True)  # The checkpoint has its rows.
        named: list[Logger] = []
        if "tensorboard" in config.loggers:
            board = TensorBoardLogger(folder / "tensorboard", resume=True)
            named.append(stack.enter_context(closing(board)))
        if "wandb" in config.loggers:
            labels = {"project": "rlkit", "name": folder.resolve().name}
            labels = {k: v for k, v in labels.items() if f"WANDB_{k.upper()}" not in os.environ}
            named.append(stack.enter_context(closing(WandbLogger(folder, resume=True, **labels))))
        table = CSVLogger(folder / "metrics.csv", step_name=history.unit)
        self._loggers = [table, *named, *self._loggers]
        for logger in self._loggers:
            if logger is not table:
                logger.log_config(settings_of(config))
            for row in [row for row in history.rows if row[history.unit] > logger.last_step]:
                logger.log(row, int(row[history.unit]))

    def _free_unused_folder(self) -> None:
        """A run that fails at once leaves nothing, so the mended command can use its folder."""
        if not (self._history.done or self._history.saves or self.config.resume):
            self._files.clear()

    def _bar(self, total: int, unit: str) -> Any:
        hidden = not self.config.progress or ranks.rank() > 0
        done = self._history.done
        return tqdm(total=total, initial=done, unit=unit, unit_scale=True, disable=hidden)

    def _add_row(self, bar: Any, **found: float) -> None:
        history = self._history
        row = history.add_row(**found)
        for logger in self._loggers if ranks.rank() == 0 else ():
            try:
                logger.log(row, history.done)
            except OSError as error:
                warnings.warn(f"Training goes on, but a log is behind: {error}", stacklevel=1)
        if bar is not None:
            if history.recent:
                bar.set_postfix_str(f"return {fmean(history.recent):.1f}", refresh=False)
            bar.update(history.done - bar.n)

    def _pause_point(self, total: int, moments: MomentSync) -> None:
        """Between two turns: merge the ranks' statistics, and save if any has a reason to."""
        number, due = self._interrupts.pending, time.monotonic() >= self._due
        if ranks.world_size() > 1:
            own = torch.cat([torch.tensor([number, due], dtype=torch.float64), moments.news()])
            everyone = torch.stack(ranks.gather(own))
            moments.adopt(everyone[:, 2:])
            number, due = everyone[:, :2].amax(0).int().tolist()
        if number:
            self._save()
            self._stop(number)
        if due and self._history.done < total:
            try:
                self._save()
            except OSError as error:
                warnings.warn(f"Training goes on without a new checkpoint. {error}", stacklevel=3)
            self._due = time.monotonic() + self.config.checkpoint_seconds

    def _with_policy(self) -> dict[str, Any]:
        if "policy" in self._parts:
            return self._parts
        with torch.random.fork_rng(devices=[]):
            return {"policy": self._parts["collector"].inference_policy(), **self._parts}

    def _save(self) -> Any:
        """Write a checkpoint, and return the policy in it."""
        parts = self._with_policy()
        if self._history.done > self._began_at:
            compiled = (parts[name].compiled for name in ("collector", "learner") if name in parts)
            self._history.compiled = all(compiled)
        self._files.save(self._history, parts)
        return parts["policy"]

    def _stop(self, number: int) -> None:
        config, history = self.config, self._history
        command = ["rlkit", "train", config.algorithm, config.env, "--out", str(self.folder)]
        command += ["--wrappers", *config.wrappers] if config.wrappers else []
        how = " under the same torchrun command" * (ranks.world_size() > 1)
        self._say(
            f"saved after {history.done:,} {history.unit}. To continue, run this{how} (from "
            f"Python, pass resume=True):\n  {shlex.join(command)} --resume"
        )
        self._interrupts.deliver(number)

    def _say(self, message: str) -> None:
        if ranks.rank() == 0:
            tqdm.write(f"rlkit: {message}", file=sys.stderr)
