"""Choosing whether the policy of a run acts by its mode or by sampling.

Where the policy cannot tell two states apart, its most likely action may loop for ever, although
its samples earn a good return. Otherwise the mode is as good or better, and it is repeatable.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn

from rlkit.envs.predictor import MODE, SAMPLING
from rlkit.modules import StochasticActor

FEWEST_EPISODES = 5
_CLEAR = 3.0  # Standard errors by which sampling must lead.
_POSSIBLE = 0.9  # Below this, no more episodes are played. A lone success gives a lead of 1.
_MORE = 4  # The second look has this many times the episodes of the first.
_ROUNDING = 1e-5


def has_distribution(policy: nn.Module) -> bool:
    """Whether the policy has learned a distribution. Noise that is only for exploring is none."""
    kinds = StochasticActor, ProbabilisticTensorDictModule
    return any(isinstance(part, kinds) for part in policy.modules())


def choose(
    play: Callable[[str, int, bool], TensorDict],
    episodes: int,
    trained: Sequence[float] = (),
    cost_limit: float = math.inf,
) -> tuple[str, TensorDict]:
    """The mode unless sampling is clearly better, and how that did in the first `episodes`.

    `play(act_by, count, again)` plays so many episodes, which are other ones if `again`. `trained`
    are the latest returns of training. They were sampled, so a mode that matches them has no rival.
    """
    mode = play(MODE, episodes, False)
    if trained and mode["return"].mean() >= fmean(trained) and _excess(mode, cost_limit) < 0:
        return MODE, mode
    sampled = play(SAMPLING, episodes, False)
    lead = _lead(mode, sampled, cost_limit)
    # A few episodes may miss a cost that is rare.
    is_sure = lead >= _CLEAR and episodes >= FEWEST_EPISODES and cost_limit == math.inf
    if lead >= _POSSIBLE and not is_sure:
        more = _MORE * max(episodes, FEWEST_EPISODES)
        lead = _lead(play(MODE, more, True), play(SAMPLING, more, True), cost_limit)
    return (SAMPLING, sampled) if lead >= _CLEAR else (MODE, mode)


def _lead(mode: TensorDict, sampled: TensorDict, cost_limit: float) -> float:
    """How clearly sampling keeps to the limit, and either earns more or is alone in keeping it."""
    gain = _standard_errors_above(sampled["return"], mode["return"])
    return min(max(gain, _excess(mode, cost_limit)), -_excess(sampled, cost_limit))


def _excess(result: TensorDict, cost_limit: float) -> float:
    if cost_limit == math.inf or "cost" not in result:
        return -math.inf
    return _standard_errors_above(result["cost"], torch.tensor([cost_limit]))


def _standard_errors_above(values: Tensor, others: Tensor) -> float:
    """Welch's t. With no spread it is infinite, and negative for a tie."""
    values, others = values.double(), others.double()
    gap = float(values.mean() - others.mean() - _ROUNDING * others.mean().abs())
    variance = sum(float(each.var()) / len(each) for each in (values, others) if len(each) > 1)
    if variance:
        return gap / math.sqrt(variance)
    return math.inf if gap > 0 else -math.inf
