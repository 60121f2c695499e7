"""`Run`: the bookkeeping around a training loop."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict
from torch import nn

from rlkit._numbers import whole
from rlkit._seeding import seed_simulators, seeded
from rlkit._timing import Profile, timed
from rlkit.graphs import Compiled
from rlkit.training.distributed import ranks
from rlkit.training.distributed.team import Team
from rlkit.training.learner.learner import Learner
from rlkit.training.learner.update import ADVICE
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.curves import plot_curve
from rlkit.training.runs.evaluations import Evaluations
from rlkit.training.runs.folder import RunFolder
from rlkit.training.runs.history import History
from rlkit.training.runs.interrupts import Interrupts
from rlkit.training.runs.loggers import Logger, Metrics
from rlkit.training.runs.origin import Origin, default_folder, resume_advice
from rlkit.training.runs.parts import Parts
from rlkit.training.runs.reporter import Callback, Reporter, say
from rlkit.training.runs.scores import means, play
from rlkit.training.runs.warm_start import ActorHold, explore_gently, take_weights

_ROWS = 200  # About how many rows metrics.csv gets, however small the batches are.
Judge = Callable[[nn.Module], dict[str, Any]]
"""Takes the saved policy, and returns JSON values for the summary."""


class Run:
    """Seeds a run, shows its progress, fills its folder, and resumes it.

    Build the parts inside `with Run(config) as run:`, loop over `run.batches(...)` or
    `run.updates(...)`, and end with `run.finish()`. The folder is only made once the loop starts,
    and that is also when `config.resume` or `config.init_from` fills the parts. Checkpoints are
    taken between two turns of the loop: periodically, and on any signal that asks the program to
    end. An error from the env or a non-finite value saves the last good state.

    `loggers` get every row beside those that the config names. The caller closes them. `callback`
    gets each new row, on rank 0, and ends the run as finished by returning `True`.
    """

    check_only: ClassVar[bool] = False
    """End the process once the parts are built, before anything is written."""

    def __init__(
        self, config: RunConfig, loggers: Sequence[Logger] = (), *, callback: Callback | None = None
    ) -> None:
        if config.resume and not config.out:
            raise ValueError("--resume needs --out, the folder of the run to continue.")
        if ranks.launched_ranks() > 1 and not config.data_parallel:
            raise ValueError(
                f"{config.algorithm} does not train on several ranks: its Config does not set "
                "data_parallel, so each rank would train apart. Start it without torchrun."
            )
        self.config = config
        caller = sys._getframe(1).f_globals.get("__name__", "__main__")  # noqa: SLF001
        self._origin = Origin.of(config, loop=caller)
        self.folder = Path(config.out or default_folder(config, self._origin))
        self._reporter = Reporter(config, loggers, callback)
        self._history, self._interrupts = History(), Interrupts()
        self._evaluations = Evaluations(config, self._history)
        self._stack: ExitStack | None = None
        self._profile: Profile | None = None
        self._hold: ActorHold | None = None
        self._remaining, self._turn_updates, self._warm_up = 1.0, 0, 0.0
        self._has_loop = self._in_turn = False

    def __enter__(self) -> Self:
        config = self.config
        with ExitStack() as stack:
            stack.enter_context(ranks.join(config.device))
            self.folder = Path(ranks.gather_json(str(self.folder))[0])
            self._files = RunFolder(self.folder, config, self._origin)
            self._start = self._files.inspect()
            for name, value in self._start.settings.items():
                setattr(config, name, tuple(value) if isinstance(value, list) else value)
            if self._start.summary is None:
                config.check_fits()
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
            torch.manual_seed(config.rank_seed)
            seed_simulators(config.rank_seed)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        stack, self._stack = self._stack or ExitStack(), None
        try:
            # Any other error may have left the parts half changed. Ranks save together, and only
            # the learner raises on all of them.
            shared = ranks.world_size() == 1 or ADVICE in str(error)
            if self._in_turn and isinstance(error, FloatingPointError) and shared:
                self._history.done -= self._turn_updates
                self._rescue(error)
        finally:
            self._interrupts.release()
            stack.__exit__(kind, error, trace)
        if self._interrupts.ending and error is None:
            self._interrupts.deliver(self._interrupts.ending)
        self._interrupts.pass_on()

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
        if collector.lost_episodes() is not None:
            history.episodes.restart()
        # A run that is resumed with another number of envs has had batches of another size.
        size = collector.frames_per_batch
        left = math.ceil(max(0, collector.total_frames - collector.frames) / size) * size
        self._begin((collector.frames + left) * world_size)
        batches = iter(collector)
        with self._reporter.progress_bar(history, self._total):
            while not history.stopped and (batch := self._collect(collector, batches)) is not None:
                history.done = collector.frames * world_size
                history.episodes.add(batch)
                self._in_turn = True
                yield batch
                self._end_turn()

    def updates(
        self, total: int, learner: Learner, policy: nn.Module, **others: Any
    ) -> Iterator[int]:
        """The numbers, from 0, of the updates still to do in a run that has no collector.

        `policy` is the live module, on raw observations. It, the learner and `others` are
        checkpointed. The curve comes from `config.curve_points` small evaluations.
        """
        for _ in self.turns(total, 1, learner, policy, **others):
            yield self._history.done - 1

    def turns(
        self, total: int, size: int, learner: Learner, policy: nn.Module, **others: Any
    ) -> Iterator[int]:
        """As `updates`, for `Learner.steps`: how many to do in each turn, which is up to `size`."""
        total, size = whole("total", total), whole("size", size)
        if not self._restore("updates", others, policy=policy, learner=learner):
            return
        history = self._history
        self._begin(total)
        with self._reporter.progress_bar(history, total):
            while not history.stopped and history.done < total:
                self._turn_updates = min(size, total - history.done)
                history.done += self._turn_updates
                self._in_turn = True
                yield self._turn_updates
                self._end_turn()

    def log(self, outputs: Metrics | None = None, **extra: float) -> None:
        """Have the scalars of an update, and any `extra` ones, in the next row of the logs.

        The row has the latest value of every name that was logged since the row before.
        """
        self._history.log(outputs, extra)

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
        if not self._has_loop:
            raise RuntimeError("finish() follows a loop over run.batches() or run.updates().")
        if self._start.summary is not None:
            return dict(self._start.summary)
        history, parts = self._history, self._parts
        self._in_turn = False
        is_new = history.logged < history.done  # The loop was left early.
        unscored = self.config.keep_best and (is_new or "eval_return" not in history.rows[-1])
        if is_new or unscored or any(ranks.gather_json(history.has_unwritten)):
            self._add_row(evaluate=unscored)
        online = history.unit == "frames"
        facts: dict[str, Any] = {
            "frames": history.done if online else 0,
            "updates": parts.learner.updates if online else history.done,
            "train_seconds": history.train_seconds,
            "compile_seconds": history.compile_seconds,
        }
        if self._profile:
            extra["profile"] = self._profile.stop()
        parts.save()
        self._interrupts.release()
        self._deliver_signals(max(ranks.gather_json(self._interrupts.ending)))
        with history.paused():
            act_by = self._evaluations.final_choice(parts.policy())
        if act_by != history.act_by:  # The episodes for that wait until the weights are safe.
            history.act_by = act_by
            parts.save()
        facts |= {"act_by": act_by, "compiled": history.compiled, "backend": self.config.backend}
        facts |= {"stopped_early": True} if history.done < self._total else {}
        facts |= {f"best_{history.unit}": history.best["at"]} if history.best else {}
        facts |= {"out": str(self.folder), **extra}
        return dict(ranks.on_first_rank(lambda: self._conclude(judge, facts)))

    # Before the loop.

    def _open_stack(self) -> ExitStack:
        if self._stack is None or self._has_loop:
            raise RuntimeError("A run has one loop, inside `with Run(config) as run:`.")
        return self._stack

    def _restore(self, unit: str, others: dict[str, Any], **own: Any) -> bool:
        """Claim the folder, restore the parts and open the logs. Returns whether work is left."""
        stack, config, history = self._open_stack(), self.config, self._history
        self._parts = parts = Parts(own, others, config, history, self._files, self._evaluations)
        self._has_loop = True
        history.begin(unit, [*own.values(), *others.values()])
        self._files.check_ranks_agree()
        if config.init_from and parts.collector:
            self._warm_up = explore_gently(parts.collector)
        if config.init_from and not self._start.has_checkpoint:
            history.holds_actor = ranks.on_every_rank(lambda: take_weights(config, parts))
        if self.check_only:
            raise SystemExit(0)
        if self._start.summary is None:
            ranks.on_first_rank(lambda: stack.enter_context(self._files.claimed()))
            self._start = self._files.inspect()  # Another process may have used it meanwhile.
        start = self._start
        parts.start(resume=start.has_checkpoint)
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
        if config.profile:
            self._profile = Profile()
            stack.callback(self._profile.stop)
        return True

    @property
    def _is_unused(self) -> bool:
        return not (self._history.done or self._history.saves or self.config.resume)

    def _fill_folder(self, stack: ExitStack) -> None:
        @stack.callback
        def free_if_unused() -> None:  # The mended command of a run that failed at once reuses it.
            if self._is_unused:
                self._files.clear()

        self._files.write_settings()
        self._reporter.open(self.folder, self._history, stack)

    def _begin(self, total: int) -> None:
        self._total, self._first_done = total, self._history.done
        self._team = Team(self._parts.statistics) if ranks.world_size() > 1 else None
        self._remaining = 1 - self._first_done / total if total else 0.0
        if self._history.holds_actor:
            self._hold = ActorHold(self._parts, total, self._warm_up).follow(self._first_done)
        self._plan_row()
        self._save_at = time.monotonic() + self.config.checkpoint_seconds
        self._interrupts.hold()

    # Between two turns. An off-policy run has one for every frame, so the usual one only compares
    # numbers.

    def _collect(self, collector: Any, batches: Iterator[TensorDict]) -> TensorDict | None:
        frames = collector.frames
        try:
            batch = next(batches, None)
        except Exception as error:
            if self._team:
                self._team.who_failed(failed=True)
            self._rescue(error)
            raise
        if self._team and (failed := self._team.who_failed(failed=False)) is not None:
            collector.frames = frames
            self._rescue(lost := RuntimeError(f"The env of rank {failed} has failed."))
            raise lost
        return batch

    def _end_turn(self) -> None:
        done, parts, interrupts = self._history.done, self._parts, self._interrupts
        self._in_turn, self._remaining = False, 1 - done / self._total
        orders = interrupts.pending, interrupts.ending, time.monotonic() >= self._save_at
        signal, ending, save_is_due = self._team.meet(orders) if self._team else orders
        if parts.statistics.size:
            parts.statistics.mark()
        if self._hold:
            self._hold = self._hold.follow(done)
        is_best = False
        if done >= self._row_at:
            is_best = self._add_row(evaluate=done >= self._evaluation_at)
            self._plan_row()
        if signal:
            parts.save()
            # One may have come during the save, but ranks keep to what they have agreed on.
            self._deliver_signals(ending if self._team else interrupts.ending)
        elif (save_is_due or is_best) and done < self._total:
            try:
                parts.save()
            except OSError as error:
                warnings.warn(f"Training goes on without a new checkpoint. {error}", stacklevel=3)
            except FloatingPointError as error:  # A GPU reports its skipped updates late.
                self._rescue(error)
                raise
            self._save_at = time.monotonic() + self.config.checkpoint_seconds

    def _plan_row(self) -> None:
        self._evaluation_at = self._evaluations.next_at(self._total)
        spaced = self._history.logged + self._total / _ROWS
        self._row_at = min(spaced, self._evaluation_at, self._total)

    def _add_row(self, *, evaluate: bool) -> bool:
        """Returns whether the policy is the best so far."""
        history, evaluations = self._history, self._evaluations
        self._parts.last_good.keep()
        scores, is_best = self._evaluate() if evaluate else ({}, False)
        is_new = history.logged < history.done
        self._reporter.report_row(history.add_row(scores, evaluations.points > 0), history)
        history.stopped |= evaluate and evaluations.reaches_goal(scores)
        try:
            history.stopped |= is_new and self._reporter.callback_stops(history.rows[-1])
        except Exception as error:
            self._rescue(error, is_failure=False)
            raise
        return is_best

    @timed("evaluation", whole=True)
    def _evaluate(self) -> tuple[dict[str, float], bool]:
        with self._history.paused():
            policy = self._parts.policy()
            try:
                scores = self._evaluations.score(policy)
            except Exception as error:
                self._rescue(error)
                raise
            if is_best := self._evaluations.keep_if_best(policy, scores):
                self._parts.sample_behaviour(policy)
        return scores, is_best

    def _deliver_signals(self, ending: int) -> None:
        """Once the run has saved, let the signals that were put off take their course."""
        if ending:
            self._say_saved("saved")
            self._interrupts.deliver(ending)
        self._interrupts.pass_on()

    def _rescue(self, error: Exception, *, is_failure: bool = True) -> None:
        """Save before an error ends the run. A `failure` leaves only the last good state."""
        if self._is_unused:
            return
        try:
            if is_failure:
                self._parts.save_last_good(error)
            else:
                self._parts.save()
        except Exception as other:
            error.add_note(f"The run could not be saved: {other}")
        else:
            what = "saved the last good state" if is_failure else "saved"
            self._say_saved(what, diverged=is_failure and ADVICE in str(error))

    def _say_saved(self, what: str, *, diverged: bool = False) -> None:
        history = self._history
        advice = resume_advice(self.config, self._origin, self.folder, diverged)
        say(f"{what} after {history.done:,} {history.unit}. To continue, {advice}")

    # After the loop.

    def _conclude(self, judge: Judge | None, facts: dict[str, Any]) -> dict[str, Any]:
        config, history, policy = self.config, self._history, self._parts.policy()
        if history.best:
            policy.load_state_dict(self._evaluations.best.state_dict())
        vars(policy)["act_by"] = history.act_by
        scores: dict[str, Any] = {}
        if config.env:
            longest = history.episodes.longest
            result = play(config, policy, config.eval_episodes, config.eval_seed, longest)
            scores = means(result) | {
                "eval_return_std": result["return"].std(correction=0).item(),
                "eval_episodes": len(result["return"]),
            }
            title = f"{config.algorithm} on {config.env}, seed {config.seed}"
            path, best_at = self.folder / "curve.png", history.best["at"] if history.best else None
            try:
                plot_curve(history.rows, scores["eval_return"], title, path, best_at)
            except OSError as error:
                warnings.warn(f"curve.png could not be written: {error}", stacklevel=1)
        if judge is not None:
            with seeded(config.eval_seed):  # A resumed run is judged as an unbroken one.
                scores |= judge(policy)
        self._files.write_summary(scores | facts)
        final = {f"final_{n}": v for n, v in scores.items() if isinstance(v, int | float)}
        if history.done == self._first_done:  # A log's first entry replaces that of its step.
            final |= history.rows[-1]
        self._reporter.report_final(final, history.done)
        return scores | facts
