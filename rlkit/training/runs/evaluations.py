"""The evaluations along a run: when they are due, which policy was best, and when to stop."""

import copy
import json
import math
from typing import Any

from torch import nn

from rlkit.training.distributed.ranks import on_first_rank
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.history import History
from rlkit.training.runs.scores import means, play
from rlkit.training.runs.sources import digest

_POINTS = 20  # Evaluations for `keep_best` and `stop_at_return`, unless the settings give others.


class BestPolicy:
    """The state of the best policy so far, as a part of the checkpoint."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        """What the policy's own `state_dict` gave."""
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep a copy of a policy's state."""
        self._state = copy.deepcopy(state)


class Evaluations:
    """Plays a few episodes at evenly spaced points, seeded apart from the final evaluation's.

    Attributes:
        points: How many evaluations the whole run has.
        best: With `keep_best`, the policy of the best one so far.
    """

    def __init__(self, config: RunConfig, history: History) -> None:
        chooses = config.keep_best or config.stop_at_return is not None
        if chooses and not config.env:
            raise ValueError(
                "--keep-best and --stop-at-return go by evaluations on an env, and this run has "
                "none. Name the env, or leave them out."
            )
        self._config, self._history, self._chooses = config, history, chooses
        self.best = BestPolicy()

    @property
    def points(self) -> int:
        config = self._config
        return (config.curve_points or _POINTS * self._chooses) if config.env else 0

    def next_at(self, total: int) -> float:
        """The frame or update, in a run of `total`, at which the next one is due."""
        points = self.points
        return (self._history.done * points // total + 1) * total / points if points else math.inf

    def score(self, policy: nn.Module) -> dict[str, float]:
        """The means of the episodes. Rank 0 plays them, and every rank gets them."""
        config = self._config
        episodes = min(config.curve_episodes, config.eval_episodes)
        scores = self._play(policy, episodes, config.eval_seed + 1)
        if self.reaches_goal(scores) and episodes < config.eval_episodes:  # It may have been luck.
            scores = self._play(policy, config.eval_episodes, config.eval_seed + 2)
        return scores

    def reaches_goal(self, scores: dict[str, float]) -> bool:
        """Whether an evaluation ends the run."""
        goal = self._config.stop_at_return
        return goal is not None and self._merit(scores) >= [0, goal]

    def keep_if_best(self, policy: nn.Module, scores: dict[str, float]) -> bool:
        """Returns whether the policy is the new best. Of equals, the later has trained longer."""
        history, merit = self._history, self._merit(scores)
        if not (config := self._config).keep_best:
            return False
        # A resumed run may have another env, whose returns do not compare with the earlier ones.
        task = [config.env_kwargs, config.wrappers, config.max_episode_steps, config.task_digests()]
        stamp = digest([json.dumps(task, sort_keys=True)])
        if history.best and history.best["task"] == stamp and merit < history.best["merit"]:
            return False
        history.best = {"at": history.done, "merit": merit, "task": stamp}
        self.best.load_state_dict(policy.state_dict())
        return True

    def _merit(self, scores: dict[str, float]) -> list[float]:
        """Under a limit on the cost, keeping to it comes before the return."""
        limit = getattr(self._config, "cost_limit", math.inf)
        return [min(0.0, limit - scores.get("eval_cost", 0.0)), scores["eval_return"]]

    def _play(self, policy: nn.Module, episodes: int, seed: int) -> dict[str, float]:
        config, longest = self._config, self._history.episodes.longest
        found = on_first_rank(lambda: means(play(config, policy, episodes, seed, longest)))
        return {name: value for name, value in found.items() if value or name != "eval_cut"}
