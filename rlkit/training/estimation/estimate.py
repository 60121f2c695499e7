"""`estimate_return`, and what it says in words."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._seeding import seeded
from rlkit._tensordicts import flatten
from rlkit.data import episode_returns, load_dataset
from rlkit.data.continuity import DONE, TERMINATED
from rlkit.data.datasets.info import cut_rewards
from rlkit.envs.rollout import Policy, check_is_policy
from rlkit.training.estimation.model import modelled_returns
from rlkit.training.estimation.steps import ACTION, REWARD, WIDEST, Steps, observation_keys, replay
from rlkit.training.estimation.values import Scores, Task, cross_fit

_MOST_STEPS = 200_000  # Of a larger dataset, the critics get a sample of whole episodes.
_SPLIT_STEPS, _MOST_SPLITS = 60_000, 5
_FEWEST_UPDATES = 2000
_FEWEST_EPISODES = 10
_MOST_OUTSIDE = 0.2
_LEAST_OVERLAP = 0.02
_MOST_IMPOSSIBLE = 0.01
# The standard error of a gain over the log, as a share of it: at least, and if all is extrapolated.
_LEAST_ERROR, _MOST_ERROR = 0.05, 0.25
_QUERIES, _REFERENCES = 1000, 20_000
_NEAR = 0.2  # Standard deviations within which an action counts as a logged one in any case.


def estimate_return(
    policy: Policy,
    data: TensorDictBase | str | os.PathLike[str],
    *,
    gamma: float = 0.99,
    updates: int | None = None,
    seed: int = 0,
    compile: bool = True,
) -> dict[str, Any]:
    """What `policy` would have earned in the episodes of a dataset, by fitted Q evaluation.

    The policy takes the dataset's observations, and acts as `evaluate` would have it. `updates`
    are those of each critic, and by default follow from the horizon. The result has:

    - "estimated_return" and "logged_return": means over the episodes, discounted by `gamma` from
      their starts, and up to the same time limits.
    - "estimated_return_low" and "estimated_return_high": an interval that aims at 95%.
    - "action_distance": how far the policy's actions lie from the logged ones, in standard
      deviations of those. If "actions_are_discrete", it is the share that differ.
    - "actions_outside_data": the share of them that no similar state of the log has seen.
    - "estimate_trusted", and in "estimate_doubts" the reasons if it is not.
    """
    check_is_policy(policy)
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, but got {gamma}.")
    data = data if isinstance(data, TensorDictBase) else load_dataset(data)
    columns = flatten(data)
    if data.ndim != 1 or not len(data) or {ACTION, REWARD, DONE, TERMINATED} - columns.keys():
        raise ValueError(
            f"estimate_return needs a flat dataset with {show(ACTION, REWARD, DONE, TERMINATED)}, "
            f"but got one of size {tuple(data.shape)} with {show(*columns)}. Pass transitions "
            "through save_dataset first."
        )
    with seeded(seed):
        task, unit, offsets = _task(policy, data, gamma)
        if updates is None:
            updates = min(max(_FEWEST_UPDATES, round(50 * task.span)), 20_000)
        # A small log depends most on how it is split, and costs least to split again.
        splits = min(max(1, _SPLIT_STEPS // len(task.last)), _MOST_SPLITS)
        is_trial = whole("updates", updates) < _FEWEST_UPDATES
        scores = cross_fit(task, 1 if is_trial else splits, updates, compile)
        distance, outside = _distances(task.steps)
        choose = None if is_trial else task.steps.choose
        played = modelled_returns(task, choose, compile) if choose else None
    logged = episode_returns(data, gamma).mean().item()
    value, margin = _with_margin(scores, offsets / unit, logged / unit)
    # No policy earns more than the best logged reward on every step, as far as the log can tell.
    least, most = (limit + float(offsets.mean()) / unit for limit in task.limits)
    value = min(max(value, least), most)
    low, high, doubts = value - margin, value + margin, _doubts(scores, outside)
    if played is not None and played.isfinite().all():  # The interval must hold both opinions.
        other = float(played.mean() + offsets.mean() / unit)
        slack = 2 * _LEAST_ERROR * abs(other - value)
        low, high = min(low, other - slack), max(high, other + slack)
        if abs(other - value) > 2 * margin:
            doubts.append(f"Played in a model of the logged steps, it earns {unit * other:.6g}.")
    if any(columns[key][0].numel() > WIDEST for key in observation_keys(columns)):
        doubts.append(f"The critics see only {WIDEST} averages of each large observation.")
    return {
        "estimated_return": unit * value,
        "estimated_return_low": unit * max(low, least),
        "estimated_return_high": unit * min(high, most),
        "logged_return": logged,
        "estimate_gamma": gamma,
        "action_distance": distance,
        "actions_are_discrete": task.steps.discrete,
        "actions_outside_data": outside,
        "estimate_trusted": not doubts,
        "estimate_doubts": doubts,
    }


def report(estimate: Mapping[str, Any]) -> str:
    """The result of `estimate_return`, for a terminal. Its last word is the estimate."""
    low, high = estimate["estimated_return_low"], estimate["estimated_return_high"]
    logged, distance = estimate["logged_return"], estimate["action_distance"]
    if estimate["actions_are_discrete"]:
        apart = f"differ from the logged ones in {distance:.0%} of the steps"
    else:
        apart = f"lie {distance:.2f} standard deviations from the logged ones"
    if estimate["estimate_doubts"]:
        verdict = " ".join(["The estimate cannot be trusted.", *estimate["estimate_doubts"]])
    elif low <= logged <= high:
        verdict = "The policy is not clearly better or worse than the log."
    else:
        verdict = f"The policy is likely {'better' if low > logged else 'worse'} than the log."
    return (
        f"The policy's actions {apart}.\n{verdict}\n"
        f"Logged return, discounted by {estimate['estimate_gamma']:g}: {logged:.6g}\n"
        f"Estimated return (from {low:.6g} to {high:.6g}): {estimate['estimated_return']:.6g}"
    )


def _discounted(gamma: float, steps: Tensor) -> Tensor:
    """The return of that many rewards of 1."""
    return steps.double() if gamma == 1 else (1 - gamma ** steps.double()) / (1 - gamma)


def _task(policy: Policy, data: TensorDictBase, gamma: float) -> tuple[Task, float, Tensor]:
    """The task, the unit of its rewards, and what they leave out of each episode's return."""
    columns = flatten(data)
    ends = F.pad(columns[DONE][:-1, 0], (0, 1), value=True).nonzero()[:, 0]
    lengths, terminated = ends.diff(prepend=torch.tensor([-1])), columns[TERMINATED][ends, 0]
    # An episode that terminated could have run to the time limit. The log shows one if its longest
    # episodes were cut, or are the rule.
    longest = lengths == lengths.max()
    limited = (longest & ~terminated).any() or longest.double().mean() > 0.5
    horizons = torch.where(terminated, float(lengths.max()) if limited else math.inf, lengths)

    order = torch.randperm(len(ends))
    fitting = int((lengths[order].cumsum(0) <= _MOST_STEPS).sum())
    chosen = order[: max(fitting, _FEWEST_EPISODES)].sort().values
    ends, lengths, horizons = ends[chosen], lengths[chosen], horizons[chosen]
    steps = replay(policy, data, ends - lengths + 1, lengths)
    span = float(_discounted(gamma, lengths.max()))

    def clock(time: Tensor) -> Tensor:
        """How much is still to come, how near the end is, and how near the start."""
        left = horizons[steps.episode] - time
        ahead = 2 * _discounted(gamma, left).clamp_max(span) / span - 1
        behind = (-time / lengths.double().mean()).exp()
        return torch.stack([ahead, 1 / left.clamp_min(1), behind], 1).float()

    reward = columns[REWARD][steps.rows, 0].double()
    # Where no action changes how long an episode lasts, a constant in the rewards is known exactly.
    constant = reward.mean() * (horizons == lengths).all()
    cut = cut_rewards(data)[steps.rows].double()
    reward = reward - constant + gamma * (cut - constant * (cut != 0))
    counted = lengths + (cut_rewards(data)[ends] != 0)
    unit = float(reward.square().mean().sqrt()) * span**0.75 or 1.0  # It keeps values near 1.
    reward = reward / unit
    most = float(_discounted(gamma, horizons.max().clamp_max(1e3 * lengths.max())))
    limits = most * min(0, float(reward.min())), most * max(0, float(reward.max()))
    last = steps.time == lengths[steps.episode] - 1
    clocks = clock(steps.time), clock(steps.time + 1)
    task = Task(steps, reward, *clocks, last, gamma, span, limits, horizons)
    return task, unit, constant * _discounted(gamma, counted)


def _with_margin(scores: Scores, offsets: Tensor, logged: float) -> tuple[float, float]:
    """The estimate, and half the width of its interval."""
    each = scores.start + scores.correction + offsets
    if (count := len(each)) < 2:
        return float(each), math.inf
    sampling = each.var() / count
    # What the critics disagree on, and what had to be corrected, show how inexact they are.
    fitting = scores.by_critic.var() + scores.correction.mean().square()
    # All critics may err alike, the more so where they extrapolate, as negative weights show.
    beyond = (-scores.weight).clamp_min(0).sum() / scores.weight.clamp_min(0).sum()
    share = _LEAST_ERROR + (_MOST_ERROR - _LEAST_ERROR) * beyond.nan_to_num(1).clamp_max(1)
    fitting += (share * (each.mean() - logged)).square()
    quantile = 1.96 + 2.4 / (count - 1) + 8.4 / (count - 1) ** 3  # Student's t, within 5%.
    return float(each.mean()), quantile * float((sampling + fitting).sqrt())


def _distances(steps: Steps) -> tuple[float, float]:
    """How far the policy's actions are from the logged ones, and the share that has no support.

    An action has support if a similar state had a similar one: as similar as nearly every logged
    action finds.
    """
    order = torch.randperm(len(steps.rows))
    asked, known = order[:_QUERIES], order[:_REFERENCES]
    apart = torch.cdist(steps.state[asked], steps.state[known]).fill_diagonal_(math.inf)
    near = steps.action[known[apart.topk(math.isqrt(len(known)), largest=False).indices]]

    def gaps(actions: Tensor) -> Tensor:
        return (near - actions[asked, None]).square().mean(-1).sqrt().amin(1)

    difference = steps.chosen - steps.action
    if steps.discrete:
        distance, limit = difference.any(1).float().mean(), 0.0
    else:
        distance = difference.square().mean().sqrt()
        limit = max(_NEAR, float(gaps(steps.action).quantile(0.95)))
    return float(distance), float((gaps(steps.chosen) > limit).float().mean())


def _doubts(scores: Scores, outside: float) -> list[str]:
    doubts = []
    if outside > _MOST_OUTSIDE:
        doubts.append(
            f"The policy leaves the data: in {outside:.0%} of the logged states it takes an action "
            "that no similar state has seen."
        )
    # The effective sample size of the weights, as a share of the steps.
    overlap = float(scores.weight.mean().square() / scores.weight.square().mean())
    if overlap < _LEAST_OVERLAP:
        doubts.append(
            f"Step by step, the policy drifts to states that the log seldom reached: the estimate "
            f"rests on {overlap:.1%} of the steps."
        )
    if scores.impossible.float().mean() > _MOST_IMPOSSIBLE:
        doubts.append("The fit diverged: it gives values that the logged rewards cannot add up to.")
    if (count := len(scores.start)) < _FEWEST_EPISODES:
        doubts.append(f"It needs at least {_FEWEST_EPISODES} episodes, and the log has {count}.")
    return doubts
