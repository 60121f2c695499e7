"""The evaluations before the final one: how the policy acts, which was best, and when to stop."""

import copy
import json
import math
from typing import Any

from tensordict import TensorDict
from torch import nn

from rlkit.envs.predictor import MODE, SAMPLING
from rlkit.training.distributed.ranks import on_first_rank
from rlkit.training.runs.acting import FEWEST_EPISODES, choose, has_distribution
from rlkit.training.runs.config import RunConfig
from rlkit.training.runs.history import History
from rlkit.training.runs.scores import means, play
from rlkit.training.runs.sources import digest

_POINTS = 20  # Evaluations for `keep_best` and `stop_at_return`, unless the settings give others.
_CHOOSING_EPISODES = 10
# What is added to the final evaluation's seed for each other kind of episode.
_CURVE, _GOAL, _CHOICE, _SECOND_LOOK = 1, 2, 3, 4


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
        self._cost_limit: float = getattr(config, "cost_limit", math.inf)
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
        """The means of the episodes, with `eval_sampled` if the policy sampled in them."""
        config = self._config
        episodes = min(config.curve_episodes, config.eval_episodes)
        scores = self._play(policy, episodes, _CURVE, self._fixed_choice(policy))
        if self.reaches_goal(scores) and episodes < config.eval_episodes:  # It may have been luck.
            scores = self._play(policy, config.eval_episodes, _GOAL, _act_by(scores))
        if not config.keep_best:
            self._history.act_by = _act_by(scores)
        return scores

    def final_choice(self, policy: nn.Module) -> str:
        """How the run's policy is to act, given the last one."""
        history, last = self._history, self._history.rows[-1]
        if act_by := self._fixed_choice(policy):
            return act_by
        if history.best or ("eval_return" in last and self.reaches_goal(last)):
            return history.act_by  # It was picked for what it earned in that way.
        episodes = min(max(self._config.eval_episodes // 5, FEWEST_EPISODES), _CHOOSING_EPISODES)
        return str(on_first_rank(lambda: self._choose(policy, episodes, _CHOICE)[0]))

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
        history.act_by = _act_by(scores)
        self.best.load_state_dict(policy.state_dict())
        return True

    def _merit(self, scores: dict[str, float]) -> list[float]:
        """Under a limit on the cost, keeping to it comes before the return."""
        return [min(0.0, self._cost_limit - scores.get("eval_cost", 0.0)), scores["eval_return"]]

    def _fixed_choice(self, policy: nn.Module) -> str | None:
        """How the policy acts, unless episodes are to decide that."""
        config = self._config
        if config.act_by != "auto":
            return config.act_by
        can_tell = config.env and config.eval_episodes >= FEWEST_EPISODES
        return None if can_tell and has_distribution(policy) else MODE

    def _play(
        self, policy: nn.Module, episodes: int, kind: int, act_by: str | None
    ) -> dict[str, float]:
        """Rank 0 plays, and every rank gets the means. With no `act_by`, the episodes choose it."""

        def scores() -> dict[str, float]:
            if act_by:
                chosen, result = act_by, self._episodes(policy, act_by, episodes, kind)
            else:
                chosen, result = self._choose(policy, episodes, kind)
            found = {n: value for n, value in means(result).items() if value or n != "eval_cut"}
            return found | ({"eval_sampled": 1} if chosen == SAMPLING else {})

        return dict(on_first_rank(scores))

    def _choose(self, policy: nn.Module, episodes: int, kind: int) -> tuple[str, TensorDict]:
        def look(act_by: str, count: int, again: bool) -> TensorDict:
            return self._episodes(policy, act_by, count, _SECOND_LOOK if again else kind)

        return choose(look, episodes, self._history.training_returns, self._cost_limit)

    def _episodes(self, policy: nn.Module, act_by: str, count: int, kind: int) -> TensorDict:
        seed, longest = self._config.eval_seed + kind, self._history.episodes.longest
        options = {"deterministic": act_by == MODE, "patient": kind in (_CURVE, _GOAL)}
        return play(self._config, policy, count, seed, longest, **options)


def _act_by(scores: dict[str, float]) -> str:
    return SAMPLING if "eval_sampled" in scores else MODE
