"""The objects of a training loop, and how a run saves and restores them."""

import warnings
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rlkit._moments import MomentSync
from rlkit._timing import timed
from rlkit.envs.base import stepper_of
from rlkit.training.learner.learner import Learner
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.evaluations import Evaluations
from rlkit.training.runs.folder import RunFolder
from rlkit.training.runs.history import History
from rlkit.training.runs.origin import sample_behaviour
from rlkit.training.runs.recovery import LastGood, change_settings, stored_settings
from rlkit.training.runs.saved import fixed_settings

_RESERVED = {"run", "policy", "last_policy", "collector"}


class Parts:
    """A learner, a collector or else a live policy, and the loop's other objects.

    Attributes:
        statistics: Those of the env's normalisers. They are marked after each good turn.
        last_good: The learner's weights, as they were at the last row or checkpoint.
    """

    def __init__(
        self,
        own: dict[str, Any],
        others: dict[str, Any],
        config: RunConfig,
        history: History,
        files: RunFolder,
        evaluations: Evaluations,
    ) -> None:
        if taken := others.keys() & _RESERVED:
            raise ValueError(f"The checkpoint uses the name {min(taken)!r} itself. Choose another.")
        self.learner: Learner = own["learner"]
        self.collector: Any = own.get("collector")
        if self.collector and self.collector.total_frames is None:
            raise TypeError("A run needs to know its length. Give the collector total_frames.")
        self.others, self._own = others, own
        self._config, self._history, self._files = config, history, files
        self._best = evaluations.best

    def policy(self) -> nn.Module:
        """The present policy, on raw observations. With a collector it is a copy."""
        if not self.collector:
            return self._own["policy"]
        with torch.random.fork_rng(devices=[]):  # When a run saves must not change what it learns.
            return self.collector.inference_policy()

    def start(self, *, resume: bool) -> None:
        """Get ready for the first turn, from the checkpoint if the run is to `resume`."""
        built = stored_settings(self.learner)
        if resume:
            self._load(built)
        else:
            self.learner.updates = 0  # One that was loaded has the count of another run.
        self._history.built, self._first_done = built, self._history.done
        self.statistics, self.last_good = MomentSync(), LastGood(self.learner)
        if self.collector:
            # Workers that have no transforms are asked only once, and a rescue may find them dead.
            # Those of a MultiCollector take their statistics from these transforms.
            placed = stepper_of(env := self.collector.env).transforms()
            self.statistics = MomentSync(env, *(transform for transform, _ in placed))

    def _load(self, built: dict[str, float]) -> None:
        history, longest = self._history, self._history.episodes.longest
        self._files.load(history, self._by_name(self.policy()))
        history.episodes.longest = max(history.episodes.longest, longest)
        if history.failure:  # Or the saved learner would bring back the settings that failed.
            changed = {n: value for n, value in built.items() if history.built.get(n) != value}
            change_settings(self.learner, changed, self.others.values())
        now, goals = fixed_settings(self._config), (*self._config.may_grow, "stop_at_return")
        history.stopped &= all(history.settings.get(name) == now.get(name) for name in goals)

    def _by_name(self, policy: nn.Module) -> dict[str, Any]:
        """All that the checkpoint holds. Its "policy" is the one that the run stands for."""
        policies: dict[str, Any] = {"policy": policy}
        if self._config.keep_best:
            policies = {"last_policy": policy, "policy": self._best}
        return policies | {n: part for n, part in self._own.items() if n != "policy"} | self.others

    def sample_behaviour(self, policy: nn.Module) -> None:
        """Note what the policy does, so that whatever rebuilds it can be checked."""
        self._history.behaviour = None
        if self._config.raw_specs is not None:
            with suppress(Exception):  # A policy that refuses made-up observations is still saved.
                self._history.behaviour = sample_behaviour(policy, self._config.raw_specs)

    def save(self) -> None:
        """Write a checkpoint from which the run goes on exactly."""
        if self._history.done > self._first_done:
            self._history.failure = None
        self._save({})
        self.last_good.keep()

    def save_last_good(self, error: Exception) -> None:
        """Write a checkpoint that has nothing of the turn that failed, and no running episodes."""
        self.statistics.adopt([])
        self.last_good.go_back(only_if_wrecked=not isinstance(error, FloatingPointError))
        self._history.failure = f"{type(error).__name__}: {error}"
        stand_ins = {}
        if self.collector:  # Its envs may be broken, or closed by now.
            state = partial(self.collector.state_dict, episodes=False)
            stand_ins["collector"] = SimpleNamespace(state_dict=state, load_state_dict=None)
        self._save(stand_ins)

    @timed("checkpoints", whole=True)
    def _save(self, stand_ins: dict[str, Any]) -> None:
        history, policy = self._history, self.policy()
        if history.done > self._first_done and not history.failure:
            history.compiled = all(part.compiled for part in (self.collector, self.learner) if part)
        if not history.best:
            self.sample_behaviour(policy)
            if self._config.keep_best:
                self._best.load_state_dict(policy.state_dict())
        history.settings = fixed_settings(self._config)
        parts = self._by_name(policy) | stand_ins
        try:
            self._files.save(history, parts)
        except OSError as error:
            # The disk may still have room for all but the buffers.
            large = [name for name, part in self.others.items() if hasattr(part, "held_state")]
            if not (large := [name for name in large if name not in history.dropped]):
                raise
            self._files.save(history, parts, stale=large)
            warnings.warn(
                f"The checkpoint has the policy and all else, but its {', '.join(large)} is that "
                f"of an earlier one, or empty, since it could not be written: {error.__cause__}.",
                stacklevel=1,
            )
