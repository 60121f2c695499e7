"""A second opinion on a policy's value, from playing it in a model of the logged steps.

A critic is smooth in the state, so it misses a drift that is slight in each step and fatal after
many, as of a swing that slowly grows. A model repeats the step, and so adds the drift up.
"""

import math
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit.training.estimation.steps import LIMIT
from rlkit.training.estimation.values import Task, make_net, minimize

_UPDATES = 4000
_EPISODES, _RESIDUALS = 500, 20_000
_NEGLIGIBLE = 0.003  # The discounted share of the episodes at which the play ends.


class _Model(nn.Module):
    """From a state, an action and the time left to the change, the reward and a logit of an end."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.net = make_net(inputs, width + 2)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        found = self.net(batch["inputs"])
        error = (found[:, :-1] - batch["outcome"]).square() * batch["known"]
        end = F.binary_cross_entropy_with_logits(found[:, -1], batch["ends"])
        return TensorDict(loss=error.sum(1).mean() + end)


def modelled_returns(task: Task, choose: Callable[[Tensor], Tensor], compile: bool) -> Tensor:
    """The returns of some episodes from the logged starts. `choose` gives the policy's actions."""
    steps, left = task.steps, task.horizons[task.steps.episode] - task.steps.time
    outcome = torch.cat([steps.next_state - steps.state, task.reward[:, None].float()], 1)
    known = torch.ones_like(outcome)
    known[task.last, :-1] = 0  # A log may lack the observation after an end.
    unit = (outcome * known).square().mean(0).sqrt().clamp_min(1e-12)
    data = TensorDict(
        inputs=_inputs(steps.state, steps.action, left),
        outcome=outcome * known / unit,
        known=known,
        ends=(task.last & (left > 1)).float(),
        batch_size=left.shape,
    )
    model = _Model(data["inputs"].shape[1], steps.state.shape[1])
    minimize(model, data, _UPDATES, compile)
    net = model.net
    with torch.no_grad():
        sample = data[torch.randint(len(data), (_RESIDUALS,))]
        noise = ((sample["outcome"] - net(sample["inputs"])[:, :-1]) * sample["known"])[:, :-1]
        starts = (steps.time == 0).nonzero()[:, 0]
        starts = starts[torch.randperm(len(starts))].repeat(math.ceil(_EPISODES / len(starts)))
        state, left = steps.state[starts[:_EPISODES]], left[starts[:_EPISODES]]
        weight, total = torch.ones(len(state)), torch.zeros(len(state), dtype=torch.float64)
        for _ in range(10 * (int(steps.time.max()) + 1)):
            found = net(_inputs(state, choose(state), left))
            total += weight * found[:, -2] * unit[-1]
            change = found[:, :-2] + noise[torch.randint(len(noise), (len(state),))]
            state, left = (state + change * unit[:-1]).clamp(-LIMIT, LIMIT), left - 1
            # No episode terminates in the model if none does in the log.
            weight *= task.gamma * (left > 0) * (1 - found[:, -1].sigmoid() * data["ends"].max())
            if weight.mean() < _NEGLIGIBLE:
                break
    return total


def _inputs(state: Tensor, action: Tensor, left: Tensor) -> Tensor:
    return torch.cat([state, action, 1 / left[:, None].clamp_min(1).float()], 1)
