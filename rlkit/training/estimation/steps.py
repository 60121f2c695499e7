"""Logged episodes, and what a policy would do in them, as matrices that have no units."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import set_interaction_type
from torch import Tensor
from torch.nn import functional as F

from rlkit._keys import KeyPath, show
from rlkit._seeding import seeded
from rlkit._tensordicts import Leaves, build, flatten
from rlkit.data.continuity import TERMINATED
from rlkit.envs.base import scoring
from rlkit.envs.layout import IS_INIT, ROOT_FLAGS
from rlkit.envs.predictor import interaction_of
from rlkit.envs.rollout import Policy

ACTION, REWARD = ("action",), ("next", "reward")
WIDEST = 512
"""An observation with more elements, such as an image, is averaged down to this many."""
_MOST_CATEGORIES = 256
_PIECE = 2048  # Rows that the policy gets at once.
LIMIT = 10.0  # The standard deviations at which states and actions are clipped.


class Steps(NamedTuple):
    """The steps of some episodes, back to back. Each tensor has a row for each step.

    Attributes:
        rows: Where the step lies in the dataset.
        episode: The number of its episode, from 0.
        time: How many steps of that episode came before it.
        state: Its observations, and what the policy remembers.
        action: The logged action.
        chosen: The policy's action.
        discrete: Whether those are choices, and so one-hot.
        choose: The policy, from any `state` to `chosen`, if the states can be turned back into
            its observations.
    """

    rows: Tensor
    episode: Tensor
    time: Tensor
    state: Tensor
    action: Tensor
    chosen: Tensor
    next_state: Tensor
    next_chosen: Tensor
    discrete: bool
    choose: Callable[[Tensor], Tensor] | None


def observation_keys(columns: Leaves) -> list[KeyPath]:
    """The entries that a transition has both before and after the step."""
    others = (*ROOT_FLAGS, ACTION, IS_INIT, REWARD[1:])
    return [key for key in columns if ("next", *key) in columns and key not in others]


def replay(policy: Policy, data: TensorDictBase, starts: Tensor, lengths: Tensor) -> Steps:
    """Show `policy` the episodes of `data` that begin at these rows, and note its actions."""
    columns, visits = flatten(data), _Visits(data, starts, lengths)
    with torch.no_grad(), scoring(policy), set_interaction_type(interaction_of(policy)):
        chosen, *memory = _act(policy, visits)
    logged = columns[ACTION][visits.rows]
    if chosen.shape[1:].numel() != logged.shape[1:].numel():
        raise ValueError(
            f"The policy's action has shape {tuple(chosen.shape[1:])}, but the dataset's has "
            f"{tuple(logged.shape[1:])}. Judge it on data of its own task."
        )
    pieces = ([_narrow(x) for x in visits.read(part).values()] for part in visits.pieces())
    seen = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    state = torch.cat([_encode_like(each, each) for each in seen + memory], 1)
    logged, chosen = _narrow(logged), _narrow(chosen)
    logged = logged.to(chosen.dtype)  # Choices may be stored as whole floats.
    discrete = bool(_categories(logged))
    action, chosen = _encode_like(logged, logged), _encode_like(chosen, logged)
    now = (~visits.is_final).nonzero()[:, 0]
    where = visits.rows[now], visits.episode[now], visits.time[now]
    after = state[now + 1], chosen[now + 1]
    examples = {key: columns[key][:1] for key in observation_keys(columns)}
    plain = all(each.is_floating_point() and each.numel() <= WIDEST for each in examples.values())
    choose = _chooser(policy, examples, seen, logged) if plain and not memory else None
    return Steps(*where, state[now], action[now], chosen[now], *after, discrete, choose)


def _chooser(
    policy: Policy, examples: Leaves, seen: list[Tensor], logged: Tensor
) -> Callable[[Tensor], Tensor]:
    """`Steps.choose`. `examples` has one row of each observation, for its shape and dtype."""
    mean, unit = _scale(torch.cat([each.double() for each in seen], 1))
    categories, scale = _categories(logged), _scale(logged)

    def choose(state: Tensor) -> Tensor:
        parts = (mean + unit * state).split([each.numel() for each in examples.values()], 1)
        given = {
            key: part.reshape(-1, *like.shape[1:]).to(like.dtype)
            for (key, like), part in zip(examples.items(), parts, strict=True)
        }
        with scoring(policy), set_interaction_type(interaction_of(policy)):
            action = _call(policy, given, {})[0]
        return _encode(_narrow(action), categories, *scale)

    return choose


class _Visits:
    """Every observation of the episodes: one before each step, and one after the last."""

    def __init__(self, data: TensorDictBase, starts: Tensor, lengths: Tensor) -> None:
        self.columns = flatten(data)
        self.episode = torch.repeat_interleave(lengths + 1)
        self.firsts = (lengths + 1).cumsum(0) - lengths - 1
        self.lengths = lengths
        self.time = torch.arange(len(self.episode)) - self.firsts[self.episode]
        self.is_final = self.time == lengths[self.episode]
        self.rows = starts[self.episode] + self.time - self.is_final.long()

    def pieces(self) -> Iterator[Tensor]:
        yield from torch.arange(len(self.rows)).split(_PIECE)

    def read(self, visits: Tensor) -> Leaves:
        rows = self.rows[visits]
        # What follows a termination counts for nothing, and a log may lack it.
        after = self.is_final[visits] & ~self.columns[TERMINATED][rows, 0]
        seen = {key: self.columns[key][rows] for key in observation_keys(self.columns)}
        for key, values in seen.items():
            values[after] = self.columns["next", *key][rows[after]]
        return seen


def _call(policy: Policy, seen: Leaves, memory: Leaves) -> tuple[Tensor, Leaves]:
    """The policy's action, and what it carries to the next step."""
    weights: Any = getattr(policy, "parameters", tuple)()
    device = next((weight.device for weight in weights), torch.device("cpu"))
    rows = next(iter(seen.values())).shape[:1]
    given = seen | {IS_INIT: torch.full((*rows, 1), not memory)}
    batch = build(given | memory, rows, {}).to(device)
    written = flatten(batch if (result := policy(batch)) is None else result)
    if ACTION not in written:
        raise KeyError(f'The policy must write "action", but gives {show(*written)}.')
    carried = {key[1:]: value.cpu() for key, value in written.items() if key[0] == "next"}
    return written[ACTION].cpu(), carried


def _act(policy: Policy, visits: _Visits) -> list[Tensor]:
    """The policy's action at each visit, and then all that it remembers from there."""

    def call(where: Tensor, memory: Leaves) -> tuple[Tensor, Leaves]:
        return _call(policy, visits.read(where), memory)

    # If the first step's memory changes nothing in the second, all visits can be played at once.
    firsts = visits.firsts[:_PIECE]
    with seeded(0):
        memory = call(firsts, {})[1]
    trials = []
    for given in ({}, memory):
        with seeded(0):
            trials.append(call(firsts + 1, given))
    (afresh, kept_afresh), (continued, kept) = trials
    if afresh.equal(continued) and all(kept[key].equal(kept_afresh[key]) for key in kept):
        return [torch.cat([call(part, {})[0] for part in visits.pieces()])]

    places, outputs = [], []
    for episodes in torch.arange(len(visits.lengths)).split(_PIECE):
        memory = {}
        for time in range(int(visits.lengths[episodes].max()) + 1):
            running = visits.lengths[episodes] >= time
            episodes, memory = episodes[running], {k: v[running] for k, v in memory.items()}
            places.append(visits.firsts[episodes] + time)
            action, memory = call(places[-1], memory)
            outputs.append([action, *map(_narrow, memory.values())])
    order = torch.cat(places).argsort()
    return [torch.cat(parts)[order] for parts in zip(*outputs, strict=True)]


def _narrow(values: Tensor) -> Tensor:
    """Flat rows of at most `WIDEST` numbers."""
    values = values.reshape(len(values), -1)
    return F.adaptive_avg_pool1d(values.float(), WIDEST) if values.shape[1] > WIDEST else values


def _categories(logged: Tensor) -> list[Tensor]:
    """The values of each column, if they are a few whole numbers."""
    kinds = [] if logged.is_floating_point() else [column.unique() for column in logged.T]
    return kinds if sum(map(len, kinds)) <= _MOST_CATEGORIES else []


def _encode_like(values: Tensor, logged: Tensor) -> Tensor:
    """Categories one-hot, and numbers standardised, by what the log holds."""
    return _encode(values, _categories(logged), *_scale(logged))


def _encode(values: Tensor, categories: list[Tensor], mean: Tensor, unit: Tensor) -> Tensor:
    if categories:
        pairs = zip(values.T, categories, strict=True)
        return torch.cat([column[:, None] == each for column, each in pairs], 1).float()
    return ((values - mean) / unit).clamp(-LIMIT, LIMIT).float()


def _scale(logged: Tensor) -> tuple[Tensor, Tensor]:
    std, mean = torch.std_mean(logged.double(), 0, correction=0)
    # Where the log never varies, any other value is as far from it as can be.
    return mean, std.maximum(1e-6 * mean.abs()).clamp_min(1e-30)
