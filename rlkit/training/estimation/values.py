"""A policy's value: a critic from some episodes, corrected by its errors on the others."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.nn import functional as F

from rlkit.modules import MLP, ValueOperator
from rlkit.objectives import SoftUpdate
from rlkit.objectives.fqe import FQELoss
from rlkit.training.estimation.steps import Steps
from rlkit.training.learner.learner import Learner

_FOLDS = 2
_BATCH, _LR, _TAU = 128, 6e-3, 0.1
_TURN = 100  # Updates between two changes of the learning rate.
_RARE = 1e-3  # Features that vary less than this share of the most would give a few huge weights.
_RIDGE = 0.3  # Damps the weights in directions that change more slowly than an episode lasts.


class Task(NamedTuple):
    """What is to be valued. The tensors have a row for each step.

    Attributes:
        clock: What the critic knows of the time before the step, and `next_clock` after it.
        last: Whether nothing counts after the step.
        span: The discounted length of the longest episode.
        limits: The lowest and the highest value that the rewards allow.
        horizons: For each episode, the steps that it could have lasted.
    """

    steps: Steps
    reward: Tensor
    clock: Tensor
    next_clock: Tensor
    last: Tensor
    gamma: float
    span: float
    limits: tuple[float, float]
    horizons: Tensor


class Scores(NamedTuple):
    """What the critics say of the episodes. One that saw an episode never scores it.

    Attributes:
        start: For each episode, the value of its first state.
        correction: For each episode, the weighted sum of the critic's errors.
        weight: For each step, how much more often the policy would take it than the log did.
        impossible: For each step, how often its value lies far beyond the task's limits.
        by_critic: For each critic, its mean value of all the first states.
    """

    start: Tensor
    correction: Tensor
    weight: Tensor
    impossible: Tensor
    by_critic: Tensor


def cross_fit(task: Task, splits: int, updates: int, compile: bool) -> Scores:
    """The mean of the scores from several random splits of the episodes."""
    each = [_one_split(task, updates, compile) for _ in range(splits)]
    *scores, by_critic = map(torch.stack, zip(*each, strict=True))
    return Scores._make([*(part.double().mean(0) for part in scores), by_critic.flatten()])


def _one_split(task: Task, updates: int, compile: bool) -> Scores:
    """Fit a critic to each half of the episodes, and score the other half with it.

    The value of a policy is a critic's value of the first states, plus its TD errors summed over
    the steps that the policy would take. Weights turn that into a sum over the logged steps
    (Kallus and Uehara, 2020). A lone episode has to score itself.
    """
    steps, (low, high) = task.steps, task.limits
    count, first = int(steps.episode[-1]) + 1, steps.time == 0
    now = {"state": torch.cat([steps.state, task.clock], 1), "action": steps.action}
    after = {"state": torch.cat([steps.next_state, task.next_clock], 1)}
    after |= {"chosen": steps.next_chosen, "reward": task.reward[:, None].float()}
    after |= dict.fromkeys(("done", "terminated"), task.last[:, None])
    data = TensorDict({**now, "next": after}, batch_size=first.shape)

    folds, by_critic = torch.randperm(count) % _FOLDS, []
    start, correction = torch.zeros(2, count, dtype=torch.float64)
    weight, impossible = torch.zeros_like(task.reward), torch.zeros_like(task.last)
    for fold in range(min(_FOLDS, count)):
        held = folds[steps.episode] == fold
        net = _fit(data[~held] if count > 1 else data, task, updates, compile)
        opening, at_start = _read(net, now["state"][first], steps.chosen[first])
        value, taken = _read(net, now["state"], steps.action)
        later, following = _read(net, after["state"], steps.next_chosen)
        discount = task.gamma * ~task.last
        error = task.reward + discount * later - value
        ratio = _weights(taken, following * discount[:, None], at_start, task.span)

        by_critic.append(opening.mean())
        start[folds == fold] = opening[folds == fold]
        correction.index_add_(0, steps.episode[held], (ratio * error)[held])
        weight[held] = ratio[held]
        impossible[held] = ((later - later.clamp(low, high)).abs() > 0.1 * (high - low))[held]
    return Scores(start, correction, weight, impossible & (high > low), torch.stack(by_critic))


def _fit(data: Any, task: Task, updates: int, compile: bool) -> MLP:
    inputs = data["state"].shape[1] + data["action"].shape[1]
    net = make_net(inputs, 1)
    # The policy never changes, so its actions were worked out once.
    actor = TensorDictModule(nn.Identity(), ["chosen"], ["action"])
    critic, (low, high) = ValueOperator(net, ["state", "action"]), task.limits
    loss = FQELoss(actor, critic, gamma=task.gamma, min_value=low, max_value=high)
    minimize(loss, data, updates, compile, SoftUpdate(loss, tau=_TAU))
    return net


def make_net(inputs: int, outputs: int) -> MLP:
    """A network that is wider for more inputs."""
    return MLP(inputs, outputs, (64, 64) if inputs <= 12 else (128, 128))


def minimize(
    loss: nn.Module, data: Any, updates: int, compile: bool, updater: SoftUpdate | None = None
) -> None:
    """Train on random rows of `data`, at a rate that falls to zero."""
    optimizer = torch.optim.Adam(loss.parameters(), _LR)
    learner = Learner(loss, optimizer, target_updater=updater, compile=compile)
    with torch.enable_grad():
        for done in range(0, updates, _TURN):
            learner.scale_lr(1 - done / updates)
            learner.steps(data[torch.randint(len(data), (min(_TURN, updates - done), _BATCH))])


@torch.no_grad()
def _read(net: MLP, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The critic's values, and the features of which they are a linear function."""
    hidden = net.layers[:-1](torch.cat([state, action], 1))
    return net.layers[-1](hidden)[:, 0].double(), F.pad(hidden, (0, 1), value=1.0).double()


def _weights(taken: Tensor, following: Tensor, at_start: Tensor, span: float) -> Tensor:
    """Weights, linear in the features φ, with `Σ w (φ(s, a) - γ φ(s', π(s'))) = Σ φ(s₀, π(s₀))`.

    The policy's discounted visits obey that equation: what flows into a feature flows out.
    """
    variance, axes = torch.linalg.eigh(taken.T @ taken / len(taken))
    whiten = axes / (variance.clamp_min(0) + _RARE * variance[-1]).sqrt()
    flow = whiten.T @ ((taken - following).T @ taken) @ whiten / len(taken)
    source = whiten.T @ at_start.sum(0) / len(taken)
    ridge = (_RIDGE / span) ** 2 * torch.eye(len(flow))
    return taken @ (whiten @ torch.linalg.solve(flow.T @ flow + ridge, flow.T @ source))
