"""The smallest game in which a team's value is no sum of its agents' values."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import Key
from rlkit.envs.tasks.timed import TimedEnv
from rlkit.specs import Categorical, Composite, Spec, Unbounded
from rlkit.specs.leaves import Shape


class TwoStepEnv(TimedEnv):
    """The two-step game of Rashid et al. (2018), for the two agents of the group `"agents"`.

    The first agent's first action chooses the game of the second step. Game 0 pays 7 whatever they
    do. Game 1 pays 0, 1 or 8 if none, one or both take action 1. Both agents get that reward. Their
    `"observation"` and the root's `"state"` are one-hot: the start, game 0 or game 1.

    >>> def bold(td):
    ...     return td.set(("agents", "action"), torch.ones(2, dtype=torch.int64))
    >>> TwoStepEnv().rollout(5, bold)["next", "agents", "reward"][:, 0, 0]
    tensor([0., 8.])
    """

    native = True
    stage: Tensor

    def __init__(
        self,
        *,
        max_episode_steps: int = 2,
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        def agents(name: str, spec: Spec) -> Composite:
            return Composite(agents=Composite({name: spec}, shape=2))

        super().__init__(
            agents("observation", Unbounded((2, 3))).set("state", Unbounded(3)),
            agents("action", Categorical(2, 2)),
            agents("reward", Unbounded((2, 1))),
            max_episode_steps=max_episode_steps,
            batch_size=batch_size,
            device=device,
        )
        self.register_state("stage", Unbounded(1, torch.int64))

    def _reset(self, mask: Tensor | None) -> dict[Key, Tensor]:
        self._start_clock()
        self.stage = torch.zeros_like(self.stage)
        return self._view()

    def _step(self, td: TensorDictBase) -> dict[Key, Tensor]:
        first, second = td["agents", "action"].split(1, -1)
        plays = self.stage > 0
        pay = torch.where(self.stage == 1, 7, first + second + 6 * first * second) * plays
        self.stage = self.stage.where(plays, 1 + first)
        return {
            **self._view(),
            ("agents", "reward"): torch.stack([pay, pay], -2).float(),
            "terminated": plays,
            "truncated": self._tick() & ~plays,
        }

    def _view(self) -> dict[Key, Tensor]:
        state = (self.stage == torch.arange(3, device=self.stage.device)).float()
        return {("agents", "observation"): torch.stack([state, state], -2), "state": state}
