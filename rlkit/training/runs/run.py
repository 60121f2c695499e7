"""`Run`: the bookkeeping around a training loop."""

import math
import re
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from tensordict import TensorDict
from torch import nn

from rlkit._moments import MomentSync
from rlkit._numbers import whole
from rlkit._seeding import seed_simulators, seeded
from rlkit._timing import Profile, timed
from rlkit.graphs import Compiled
from rlkit.training.distributed import ranks
from rlkit.training.learner.learner import Learner
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.curves import plot_curve
from rlkit.training.runs.folder import RunFolder
from rlkit.training.runs.history import History
from rlkit.training.runs.interrupts import Interrupts
from rlkit.training.runs.loggers import Logger, Metrics
from rlkit.training.runs.origin import Origin, sample_behaviour
from rlkit.training.runs.reporter import Reporter, say
from rlkit.training.runs.scores import means, play

_ROWS = 200  # About how many rows metrics.csv gets, however small the batches are.
Callback = Callable[[dict[str, float]], object]
"""Takes each row of metrics.csv, and returns `True` to end the run there."""
Judge = Callable[[nn.Module], dict[str, Any]]
"""Takes the saved policy, and returns JSON values for the summary."""


class Run:
    """Seeds a run, shows its progress, fills its folder, and resumes it.

    Build the parts inside `with Run(config) as run:`, loop over `run.batches(...)` or
    `run.updates(...)`, and end with `run.finish()`. The folder is only made once the loop starts,
    and that is also when `config.resume` restores the parts. Checkpoints are taken between two
    turns of the loop: periodically, and on Ctrl-C or SIGTERM, which then stop the program.

    `loggers` get every row beside those that the config names. The caller closes them. `callback`
    gets each new row, on rank 0, and ends the run as finished by returning `True`.
    """

    def __init__(
        self, config: RunConfig, loggers: Sequence[Logger] = (), *, callback: Callback | None = None
    ) -> None:
        if config.resume and not config.out:
            raise ValueError("--resume needs --out, the folder of the run to continue.")
        if ranks.launched_ranks() > 1 and not config.data_parallel:
            raise ValueError(
                f"{config.algorithm} does not train on several ranks. Start it without torchrun, "
                "or use ppo or sac."
            )
        if not config.env and (config.keep_best or config.stop_at_return is not None):
            raise ValueError(
                "--keep-best and --stop-at-return go by evaluations on an env, and this run has "
                "none. Name the env, or leave them out."
            )
        self.config, self._callback = config, callback
        caller = sys._getframe(1).f_globals.get("__name__", "__main__")  # noqa: SLF001
        self._origin = Origin.of(config, loop=caller)
        name = re.sub(r"[^\w.]+", "-", f"{config.algorithm}-{config.env or 'data'}-{config.seed}")
        self.folder = Path(config.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        self._reporter = Reporter(config, loggers)
        self._history, self._interrupts = History(), Interrupts()
        self._stack: ExitStack | None = None
        self._parts: dict[str, Any] = {}
        self._profile: Profile | None = None
        self._remaining = 1.0

    def __enter__(self) -> Self:
        config = self.config
        with ExitStack() as stack:
            stack.enter_context(ranks.join(config.device))
            self.folder = Path(ranks.gather_json(str(self.folder))[0])
            self._files = RunFolder(self.folder, config, self._origin)
            self._start = self._files.inspect()
            for name, value in self._start.settings.items():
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
        self._open_stack().callback(collector.close)
        if not self._restore("frames", others, collector=collector, learner=learner):
            return
        history, world_size = self._history, ranks.world_size()
        history.episodes.watch(collector.env.specs)
        total = len(collector) * collector.frames_per_batch * world_size
        self._begin(total, MomentSync(collector.env) if world_size > 1 else None)
        with self._reporter.progress_bar(history, total):
            for batch in () if self._stopped else collector:
                history.done = collector.frames * world_size
                history.episodes.add(batch)
                yield batch
                if self._end_turn():
                    return

    def updates(
        self, total: int, learner: Learner, policy: nn.Module, **others: Any
    ) -> Iterator[int]:
        """The numbers, from 0, of the updates still to do in a run that has no collector.

        `policy` is the live module, on raw observations. It, the learner and `others` are
        checkpointed. The curve comes from `config.curve_points` small evaluations.
        """
        total = whole("total", total)
        if not self._restore("updates", others, policy=policy, learner=learner):
            return
        history = self._history
        self._begin(total, MomentSync() if ranks.world_size() > 1 else None)
        with self._reporter.progress_bar(history, total):
            for number in () if self._stopped else range(history.done, total):
                history.done = number + 1
                yield number
                if self._end_turn():
                    return

    def log(self, outputs: Metrics, **extra: float) -> None:
        """Have the scalars of an update, and any `extra` ones, in the next row of the logs."""
        self._history.outputs, self._history.extra = outputs, extra

    def compiled(self, estimator: nn.Module) -> Callable[[Any], Any]:
        """A value estimator on the run's device, as `Compiled` if the run compiles on a CPU."""
        estimator.to(self.config.device)
        if not self.config.compile or torch.device(self.config.device).type != "cpu":
            return estimator
        compiled = Compiled(estimator)
        self._history.parts.append(compiled.graph)
        return compiled

    def note_longest(self, steps: int) -> None:
        """Say that an episode of this many steps has ended, so that evaluation waits for such."""
        episodes = self._history.episodes
        episodes.longest = max(episodes.longest, steps)

    def drop(self, *names: str) -> None:
        """Leave these of the `others` out of the checkpoint. Call it once the loop has ended."""
        self._history.dropped = list(names)

    def finish(self, judge: Judge | None = None, **extra: Any) -> dict[str, Any]:
        """Save, evaluate the policy on a fresh env, draw the curve, and return the summary.

        `extra` entries, which are JSON values, are added to the summary. So is what `judge` says
        of the policy once the checkpoint is safe, which is all the score that a run with no env
        has. A resumed run that had finished already returns its summary, and changes nothing.
        """
        if not self._parts:
            raise RuntimeError("finish() follows a loop over run.batches() or run.updates().")
        if self._start.summary is not None:
            return dict(self._start.summary)
        history = self._history
        if history.logged < history.done:  # The loop was left early.
            self._add_row({})
        online = history.unit == "frames"
        facts: dict[str, Any] = {
            "frames": history.done if online else 0,
            "updates": self._parts["learner"].updates if online else history.done,
            "train_seconds": history.train_seconds,
            "compile_seconds": history.compile_seconds,
        }
        if self._profile:
            extra["profile"] = self._profile.stop()
        policy = self._save()
        self._interrupts.release()
        if signal := max(ranks.gather_json(self._interrupts.pending)):
            self._stop(signal)
        facts |= {"compiled": history.compiled, "backend": self.config.backend}
        facts |= {"stopped_early": True} if history.done < self._total else {}
        facts |= {"out": str(self.folder), **extra}
        return dict(ranks.on_first_rank(lambda: self._conclude(policy, judge, facts)))

    # Before the loop.

    def _open_stack(self) -> ExitStack:
        if self._stack is None or self._parts:
            raise RuntimeError("A run has one loop, inside `with Run(config) as run:`.")
        return self._stack

    def _restore(self, unit: str, others: dict[str, Any], **own: Any) -> bool:
        """Claim the folder, restore the parts and open the logs. Returns whether work is left."""
        stack, history = self._open_stack(), self._history
        if taken := others.keys() & {"run", "policy", "collector"}:
            raise ValueError(f"The checkpoint uses the name {min(taken)!r} itself. Choose another.")
        self._parts = own | others
        history.begin(unit, self._parts.values())
        self._files.check_ranks_agree()
        if self._start.summary is None:
            ranks.on_first_rank(lambda: stack.enter_context(self._files.claimed()))
            self._start = self._files.inspect()  # Another process may have used it meanwhile.
        start, longest = self._start, history.episodes.longest
        if start.has_checkpoint:
            self._files.load(history, self._parts_with_policy())
            self.note_longest(longest)
        if start.summary is not None:
            say(f"the run in {self.folder} has finished already.")
            return False
        if start.is_longer and history.dropped:
            raise ValueError(
                f"The run in {self.folder} cannot be made longer: it ended without saving "
                f"{', '.join(history.dropped)}."
            )
        if start.has_checkpoint:
            stretched = " Schedules stretch to the new length." if start.is_longer else ""
            say(f"resuming {self.folder} after {history.done:,} {unit}.{stretched}")
        with history.paused():
            ranks.on_first_rank(lambda: self._fill_folder(stack))
        if self.config.profile:
            self._profile = Profile()
            stack.callback(self._profile.stop)
        return True

    def _fill_folder(self, stack: ExitStack) -> None:
        @stack.callback
        def free_if_unused() -> None:  # The mended command of a run that failed at once reuses it.
            if not (self._history.done or self._history.saves or self.config.resume):
                self._files.clear()

        self._files.write_settings()
        self._reporter.open(self.folder, self._history, stack)

    def _begin(self, total: int, statistics: MomentSync | None) -> None:
        """Plan the turns. `statistics` are those that the ranks share, if there are several."""
        self._total, self._statistics = total, statistics
        self._first_done = self._history.done
        self._remaining = 1 - self._first_done / total
        self._plan_row()
        self._save_at = time.monotonic() + self.config.checkpoint_seconds
        self._interrupts.hold()

    # Between two turns.

    @property
    def _stopped(self) -> bool:
        """Whether the run was ended early. One that has been made longer since goes on."""
        return self._history.stopped_of == self._total

    def _end_turn(self) -> bool:
        """Returns whether to end the run early.

        An off-policy run has a turn for every frame, so the usual one only compares numbers.
        """
        done = self._history.done
        self._remaining = 1 - done / self._total
        if done >= self._row_at:
            self._add_row(self._small_evaluation() if done >= self._evaluation_at else {})
            self._plan_row()
        signal, save_is_due = self._interrupts.pending, time.monotonic() >= self._save_at
        if self._statistics is not None:
            signal, save_is_due = _meet_ranks(signal, save_is_due, self._statistics)
        if signal:
            self._save()
            self._stop(signal)
        if save_is_due and done < self._total:
            try:
                self._save()
            except OSError as error:
                warnings.warn(f"Training goes on without a new checkpoint. {error}", stacklevel=3)
            self._save_at = time.monotonic() + self.config.checkpoint_seconds
        return self._stopped

    def _plan_row(self) -> None:
        """Work out when the next row is due, and the next of the evenly spaced evaluations."""
        history, total, points = self._history, self._total, self.config.curve_points
        points = points if self.config.env else 0
        passed = history.done * points // total
        self._evaluation_at = (passed + 1) * total / points if points else math.inf
        self._row_at = min(history.logged + total / _ROWS, self._evaluation_at, total)

    def _add_row(self, evaluation: dict[str, float]) -> None:
        self._history.add_row(evaluation)
        self._reporter.report_row(self._history)
        if ranks.on_first_rank(self._asks_to_stop):
            self._history.stopped_of = self._total

    def _asks_to_stop(self) -> bool:
        answer: Any = self._callback and self._callback(dict(self._history.rows[-1]))
        # A comparison may give NumPy's bool. A count, as from `file.write`, is no request.
        return (answer.tolist() if hasattr(answer, "tolist") else answer) is True

    @timed("evaluation", whole=True)
    def _small_evaluation(self) -> dict[str, float]:
        """The means of a few episodes, seeded apart from the final evaluation's."""
        config, history = self.config, self._history
        episodes = min(config.curve_episodes, config.eval_episodes)
        with history.paused():
            policy = self._parts_with_policy()["policy"]
            result = play(config, policy, episodes, config.eval_seed + 1, history.episodes.longest)
        return {name: value for name, value in means(result).items() if value or name != "eval_cut"}

    def _parts_with_policy(self) -> dict[str, Any]:
        if "policy" in self._parts:
            return self._parts
        with torch.random.fork_rng(devices=[]):  # When a run saves must not change what it learns.
            return {"policy": self._parts["collector"].inference_policy(), **self._parts}

    @timed("checkpoints", whole=True)
    def _save(self) -> Any:
        """Write a checkpoint, and return the policy in it."""
        parts = self._parts_with_policy()
        if self._history.done > self._first_done:
            compiled = (parts[name].compiled for name in ("collector", "learner") if name in parts)
            self._history.compiled = all(compiled)
        self._history.behaviour = None
        if any(self._origin) and self.config.raw_specs is not None:
            with suppress(Exception):  # A policy that refuses made-up observations is still saved.
                self._history.behaviour = sample_behaviour(parts["policy"], self.config.raw_specs)
        self._files.save(self._history, parts)
        return parts["policy"]

    def _stop(self, signal: int) -> NoReturn:
        config, history = self.config, self._history
        command = ["rlkit", "train", config.algorithm, *filter(None, [config.env])]
        command += ["--out", str(self.folder)]
        command += ["--wrappers", *config.wrappers] if config.wrappers else []
        how = " under the same torchrun command" if ranks.world_size() > 1 else ""
        if self._origin.has_command:
            advice = (
                f"run this{how} (from Python, pass resume=True):\n  {shlex.join(command)} --resume"
            )
        else:
            advice = f"run your code again{how}, with resume=True and out={str(self.folder)!r}."
        say(f"saved after {history.done:,} {history.unit}. To continue, {advice}")
        self._interrupts.deliver(signal)

    # After the loop.

    def _conclude(
        self, policy: nn.Module, judge: Judge | None, facts: dict[str, Any]
    ) -> dict[str, Any]:
        config, history = self.config, self._history
        scores: dict[str, Any] = {}
        if config.env:
            longest = history.episodes.longest
            result = play(config, policy, config.eval_episodes, config.eval_seed, longest)
            scores = means(result) | {
                "eval_return_std": result["return"].std(correction=0).item(),
                "eval_episodes": len(result["return"]),
            }
            title = f"{config.algorithm} on {config.env}, seed {config.seed}"
            plot_curve(history.rows, scores["eval_return"], title, self.folder / "curve.png")
        if judge is not None:
            with seeded(config.eval_seed):  # A resumed run is judged as an unbroken one.
                scores |= judge(policy)
        self._files.write_summary(scores | facts)
        final = {f"final_{n}": value for n, value in scores.items() if isinstance(value, Real)}
        if history.done == self._first_done:  # A log's first entry replaces that of its step.
            final |= history.rows[-1]
        self._reporter.report_final(final, history.done)
        return scores | facts


def _meet_ranks(signal: int, save_is_due: bool, statistics: MomentSync) -> tuple[int, bool]:
    """In one message, merge the ranks' statistics and learn whether any rank must stop or save."""
    own = torch.cat(
        [torch.tensor([signal, save_is_due], dtype=torch.float64), statistics.increment()]
    )
    everyone = torch.stack(ranks.all_gather(own))
    statistics.adopt(everyone[:, 2:])
    signal, due = everyone[:, :2].amax(0).int().tolist()
    return signal, bool(due)
