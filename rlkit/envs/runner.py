"""The one loop of policy, step and reset, behind `rollout`, `Collector` and `evaluate`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Path, show
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of
from rlkit.envs.layout import DONE, IS_INIT
from rlkit.specs import OneHot

if TYPE_CHECKING:
    from rlkit.envs.base import EnvBase

Policy = Callable[[Any], Any]
"""Any callable from TensorDict to TensorDict."""

Stage = Callable[[Leaves], Leaves]

_SENT, _OUTCOME, _ROOT = "<sent>", "<outcome>", "<root>"  # Prefixes within a stage's results.
_RUNNER_IDS = count()
_DRAWN_AT_ONCE = 128


class Runner:
    """Runs a policy in an env, and carries on where it stopped.

    The tensor work is cut into stages that a collector replaces by compiled ones. A tensor-native
    env needs only `whole_step`. Around any other, `act` runs before the simulator and `observe`
    after it, and resets, which are rare, stay eager.
    """

    def __init__(self, env: "EnvBase", policy: Policy | None) -> None:
        if policy is not None and not callable(policy):
            raise TypeError(
                f"A policy is a callable from TensorDict to TensorDict, not {policy!r}."
            )
        self.env, self.policy = env, policy
        self.id = next(_RUNNER_IDS)
        self.carried: Leaves = {}  # What the policy last wrote under "next".
        self.groups = dict(env.specs._groups)
        self.stages: dict[str, Stage] = {}
        self._known: set[Path] = set()

    def in_control(self) -> bool:
        """Whether the env is where this runner left it."""
        return self.env._owned_by(self.id) and self.env._started()

    @torch.no_grad()
    def run(
        self, steps: int, random_steps: int = 0, break_when_any_done: bool = False
    ) -> TensorDict:
        """Gather `[*batch, steps]` transitions, the first `random_steps` with random actions."""
        env = self.env
        if not self.in_control():
            env.reset()
            self.carried = {path: torch.zeros_like(value) for path, value in self.carried.items()}
        env._claim()  # If the loop fails, the next run starts afresh.
        root = {**env._observe(), **self.carried}
        draws = random_actions(env, steps if self.policy is None else min(random_steps, steps))
        rows, outcomes = [], []
        step: Callable[[Leaves], tuple[Leaves, Leaves, Leaves | None]] | None = None
        for _ in range(steps):
            draw = next(draws, None)
            # The first step is eager: it shows what the policy carries and if the env is native.
            if draw is not None or not self._known or not self.stages:
                row = self._decide(root) if draw is None else self._explore(root, draw(root))
                outcome, after = env._advance(row), None
            else:
                step = step or (self._step_whole if env._is_native() else self._step_around)
                row, outcome, after = step(root)
            rows.append(row)
            outcomes.append(outcome)
            if break_when_any_done and outcome[DONE].any():
                root = {IS_INIT: torch.zeros_like(outcome[DONE])}
                break
            root = after or follow(env, outcome, self._carry(row))
        env._now[IS_INIT] = root.pop(IS_INIT)
        self.carried = {p: value for p, value in root.items() if p not in env.specs._observed}
        env._raise_faults()
        env._claim(self.id)
        return self._stack(rows, outcomes)

    def act(self, root: Leaves) -> Leaves:
        """The policy, then the transforms' actions."""
        row = self._decide(root)
        sent = self.env._to_source(row)
        actions = self.env._source().specs._actions
        return {**row, **{(_SENT, *p): sent[p] for p in actions if sent.get(p) is not row.get(p)}}

    def observe(self, outcome: Leaves) -> Leaves:
        """The transforms' view of a step."""
        return self.env._from_source(outcome)

    def whole_step(self, root: Leaves) -> Leaves:
        """The policy, the step and the resets."""
        row = self._decide(root)
        outcome = self.env._advance(row)
        after = follow(self.env, outcome, self._carry(row))
        parts = ((_OUTCOME, outcome), (_ROOT, after))
        return {
            **row,
            **{(part, *p): value for part, leaves in parts for p, value in leaves.items()},
        }

    def _step_whole(self, root: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        row = self.stages["whole_step"](root)
        return row, _pop(row, _OUTCOME), _pop(row, _ROOT)

    def _step_around(self, root: Leaves) -> tuple[Leaves, Leaves, None]:
        row = self.stages["act"](root)
        sent, source = _pop(row, _SENT), self.env._source()
        outcome = source._advance({**row, **sent})
        return row, outcome if source is self.env else self.stages["observe"](outcome), None

    def _decide(self, root: Leaves) -> Leaves:
        assert self.policy is not None
        td = build(root, self.env.batch_size, self.groups, self.env.device)
        result = self.policy(td)
        result = td if result is None else result
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The policy returned a {type(result).__name__}, not a TensorDict. "
                "Wrap a plain network in Actor or StochasticActor."
            )
        row = dict(root)
        for path, value in flatten(result).items():
            if value is not root.get(path):
                if path not in self._known:
                    self._learn(path, value, result)
                row[path] = value.clone()  # The policy may reuse its tensor.
        return row

    def _learn(self, path: Path, value: object, result: TensorDictBase) -> None:
        """Check a key when the policy first writes it, and note its group."""
        if not isinstance(value, Tensor):
            raise TypeError(f"The policy wrote {show(path)}, which is not a tensor: {value!r}.")
        if path[0] == "next" and path[1:] in self.env.specs._outcome:
            raise ValueError(f"The policy wrote {show(path)}, which belongs to the env.")
        self._known.add(path)
        for group, shape in groups_of(result).items():
            self.groups[group] = self.groups[group[1:] if group[0] == "next" else group] = shape

    def _explore(self, root: Leaves, actions: Leaves) -> Leaves:
        """A row with random actions. A policy still runs, so that all rows have the same keys."""
        if self.policy is None:
            return {**root, **actions}
        row = {**self._decide(root), **actions}
        # The policy's log-probability is that of an action which was not taken.
        for path in row:
            if path[-1].endswith("_log_prob"):
                row[path] = _random_log_prob(self.env, row, path)
        return row

    def _carry(self, row: Leaves) -> Leaves:
        return {path[1:]: row[path] for path in row if path[0] == "next"} if self._known else {}

    def _stack(self, rows: list[Leaves], outcomes: list[Leaves]) -> TensorDict:
        for path, value in self._carry(rows[0]).items():
            rows[0].setdefault(path, torch.zeros_like(value))
        batch = self.env.batch_size
        for row in rows:
            if row.keys() != rows[0].keys():
                odd = show(*(row.keys() ^ rows[0].keys()))
                raise KeyError(
                    f"The policy wrote {odd} on some steps only. Write it on every step."
                )
        leaves = {
            prefix + path: torch.stack([step[path] for step in steps], len(batch))
            for prefix, steps in (((), rows), (("next",), outcomes))
            for path in steps[0]
        }
        names = [*[None] * len(batch), "time"]
        return build(leaves, torch.Size((*batch, len(rows))), self.groups, self.env.device, names)


def _pop(leaves: Leaves, prefix: str) -> Leaves:
    return {path[1:]: leaves.pop(path) for path in [p for p in leaves if p[0] == prefix]}


def follow(env: "EnvBase", outcome: Leaves, carried: Leaves) -> Leaves:
    """The root that follows a step, after resetting the envs that ended."""
    done = outcome[DONE]
    if env._is_native() or 1 in done.numpy(force=True).tobytes():
        mask = done.squeeze(-1)
        root = env._restart(mask)
        carried = {
            path: value.masked_fill(align(mask, value), 0) for path, value in carried.items()
        }
    else:
        root = {path: outcome[path] for path in env.specs._observed}
    root[IS_INIT] = done
    root.update(carried)
    return root


def random_actions(env: "EnvBase", steps: int) -> Iterator[Callable[[Leaves], Leaves]]:
    """For each of `steps` steps, a function from the root to random actions that it allows."""
    specs, rng = env.specs, env._action_rng

    def choose(actions: Leaves, root: Leaves) -> Leaves:
        for path, mask in specs.action_masks.items():
            spec = specs._actions[path]
            scores = torch.rand(root[mask].shape, generator=rng).to(env.device) + 2 * root[mask]
            chosen = spec.project(scores if isinstance(spec, OneHot) else scores.argmax(-1))
            actions[path] = chosen
        return actions

    for start in range(0, steps, _DRAWN_AT_ONCE):
        shape = (min(_DRAWN_AT_ONCE, steps - start), *env.batch_size)
        drawn = {
            path: spec.rand(shape, generator=rng).to(env.device).unbind()
            for path, spec in specs._actions.items()
        }
        for step in range(shape[0]):
            yield partial(choose, {path: values[step] for path, values in drawn.items()})


def _random_log_prob(env: "EnvBase", row: Leaves, key: Path) -> Tensor:
    """The log-density of the random actions that the log-probability at `key` stands for."""
    beside = [path for path in env.specs._actions if path[: len(key) - 1] == key[:-1]]
    named = [path for path in beside if f"{path[-1]}_log_prob" == key[-1]]
    total = torch.zeros_like(row[key])
    for path in named or beside:
        if path in env.specs.action_masks:
            terms = -row[env.specs.action_masks[path]].sum(-1).clamp_min(1).log()
        else:
            terms = env.specs._actions[path]._rand_log_prob(row[path])
        total = total + terms.reshape(*total.shape, -1).sum(-1)
    return total if beside else row[key]
