"""The one loop of policy, step and reset, behind `rollout`, `Collector` and `evaluate`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import ASIDE, Path, aside, show, to_path
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of
from rlkit.envs.layout import DONE, IS_INIT
from rlkit.envs.random_actions import allowed, draw_actions, random_log_prob
from rlkit.specs.choices import usual_mask_key

if TYPE_CHECKING:
    from rlkit.envs.base import EnvBase

Policy = Callable[[Any], Any]
"""Any callable from TensorDict to TensorDict."""

Stage = Callable[[Leaves], Leaves]

SENT, OUTCOME, ROOT = "<sent>", "<outcome>", "<root>"  # Prefixes within a stage's results.
_RUNNER_IDS = count()
_CHUNK = 128  # Steps stacked at once. More small tensors alive would slow the garbage collector.


class Runner:
    """Runs a policy in an env, and carries on where it stopped.

    The tensor work is cut into stages that a collector replaces by compiled ones. A tensor-native
    env needs only `whole_step`. Around any other, `act` runs before the simulator and `observe`
    after it, and resets, which are rare, stay eager.
    """

    def __init__(self, env: "EnvBase", policy: Policy | None) -> None:
        check_is_policy(policy)
        _warn_about_unread_masks(env, policy)
        self.env, self.policy = env, policy
        self.id = next(_RUNNER_IDS)
        self.carried: Leaves = {}  # What the policy last wrote under "next".
        self.groups = dict(env.specs._groups)
        self.stages: dict[str, Stage] = {}
        self.shortcut: Any = None
        """From a compiled collector. `take(steps)` may make some of them, and else `pinned(steps)`
        is entered while the stages do."""
        self._known: set[Path] = set()

    def in_control(self) -> bool:
        """Whether the env is where this runner left it."""
        return self.env._owned_by(self.id) and self.env._started()

    def run(
        self, steps: int, random_steps: int = 0, break_when_any_done: bool = False
    ) -> TensorDict:
        """Gather `[*batch, steps]` transitions, the first `random_steps` with random actions."""
        with torch.no_grad():
            return self.as_batch(self.gather(steps, random_steps, break_when_any_done))

    def as_batch(self, leaves: Leaves) -> TensorDict:
        """The TensorDict of what `gather` returns."""
        shape, names = leaves[IS_INIT].shape[:-1], [*[None] * len(self.env.batch_size), "time"]
        return build(leaves, shape, self.groups, self.env.device, names)

    def gather(self, steps: int, random_steps: int = 0, stop_at_end: bool = False) -> Leaves:
        """The leaves of `run`. Call it without gradients."""
        env, rank = self.env, len(self.env.batch_size)
        if not self.in_control():
            env.reset()
            self.carried = {path: torch.zeros_like(value) for path, value in self.carried.items()}
        env._claim()  # If the loop fails, the next run starts afresh.
        chunks, start = [], 0
        while start < steps:
            length = min(_CHUNK, steps - start)
            randoms = length if self.policy is None else min(length, max(0, random_steps - start))
            drawn = draw_actions(env, randoms) if randoms else {}
            chunk = env._play(drawn, stop_at_end) if self.policy is None else None
            if self.shortcut and self._known and not (randoms or stop_at_end):
                chunk = self.shortcut.take(length)
            if chunk is None:
                with self.shortcut.pinned(length) if self.shortcut else nullcontext():
                    chunk = self._chunk(length, randoms, drawn, stop_at_end)
            chunks.append(chunk)
            start += chunks[-1][IS_INIT].shape[rank]
            if stop_at_end and chunks[-1]["next", *DONE].any():
                break
        env._raise_faults()
        env._claim(self.id)
        return chunks[0] if len(chunks) == 1 else _join(torch.cat, chunks, rank)

    def _chunk(self, steps: int, randoms: int, drawn: Leaves, stop_at_end: bool) -> Leaves:
        env = self.env
        root = {**env._observe(), **self.carried}
        actions = {path: values.unbind() for path, values in drawn.items()}
        rows, outcomes = [], []
        for step in range(steps):
            after = None
            if step < randoms:
                chosen = allowed(env, {path: each[step] for path, each in actions.items()}, root)
                row = self._explore(root, chosen)
                outcome = env._advance(row)
            # The first step is eager: it shows what the policy writes and carries.
            elif not (self._known and self.stages):
                row = self._decide(root)
                outcome = env._advance(row)
            elif env._is_native():
                row = self.stages["whole_step"](root)
                outcome, after = _pop(row, OUTCOME), _pop(row, ROOT)
            else:
                row, source = self.stages["act"](root), env._source()
                sent = _pop(row, SENT)
                outcome = source._advance({**row, **sent})
                outcome = outcome if source is env else self.stages["observe"](outcome)
            rows.append(row)
            outcomes.append(outcome)
            if stop_at_end and outcome[DONE].any():
                root = {IS_INIT: torch.zeros_like(outcome[DONE])}
                break
            root = after or follow(env, outcome, self._carry(row))
        env._now[IS_INIT] = root.pop(IS_INIT)
        self.carried = {p: value for p, value in root.items() if p not in env.specs._observed}
        for path, value in self._carry(rows[0]).items():
            rows[0].setdefault(path, torch.zeros_like(value))
        stacked = _join(torch.stack, outcomes, len(env.batch_size))
        leaves = _join(torch.stack, rows, len(env.batch_size))
        return leaves | {("next", *path): value for path, value in stacked.items()}

    def act(self, root: Leaves) -> Leaves:
        """The policy, then the transforms' actions."""
        row = self._decide(root)
        sent = self.env._to_source(row)
        actions = self.env._source().specs._actions
        return {**row, **{(SENT, *p): sent[p] for p in actions if sent.get(p) is not row.get(p)}}

    def observe(self, outcome: Leaves) -> Leaves:
        """The transforms' view of a step."""
        return self.env._from_source(outcome)

    def whole_step(self, root: Leaves) -> Leaves:
        """The policy, the step and the resets."""
        row = self._decide(root)
        outcome = self.env._advance(row)
        after = follow(self.env, outcome, self._carry(row))
        parts = ((OUTCOME, outcome), (ROOT, after))
        return {
            **row,
            **{(part, *p): value for part, leaves in parts for p, value in leaves.items()},
        }

    def _decide(self, root: Leaves) -> Leaves:
        assert self.policy is not None
        given = {path: value.clone() for path, value in root.items()}  # It may work in place.
        td = build(given, self.env.batch_size, self.groups, self.env.device)
        result = self.policy(td)
        result = td if result is None else result
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The policy returned a {type(result).__name__}, not a TensorDict. "
                "Wrap a plain network in Actor or StochasticActor."
            )
        row, observed = dict(root), self.env.specs._observed
        for path, value in flatten(result).items():
            if value is not given.get(path):
                if path not in self._known:
                    self._learn(path, value, result)
                # An observation keeps its value. The policy may reuse its tensor.
                row[aside(path) if path in observed else path] = value.clone()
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
        for path in row.keys() - self.env.specs._observed.keys():
            if path[-1].endswith("_log_prob"):
                usual = tuple(name for name in path if name != ASIDE)
                row[path] = random_log_prob(self.env, row, usual, row[path])
        return row

    def _carry(self, row: Leaves) -> Leaves:
        return {path[1:]: row[path] for path in row if path[0] == "next"} if self._known else {}


def check_is_policy(policy: object) -> None:
    """Refuse what cannot be a policy. None stands for random actions."""
    if isinstance(policy, nn.Module) and _takes_tensors(policy):
        raise TypeError(
            "A policy takes a TensorDict. Wrap this network in Actor or StochasticActor."
        )
    if policy is not None and not callable(policy):
        raise TypeError(f"A policy is a callable from TensorDict to TensorDict, not {policy!r}.")


def _warn_about_unread_masks(env: "EnvBase", policy: object) -> None:
    """An actor finds a mask with the usual name by itself, and must be told of any other."""
    in_keys = getattr(policy, "in_keys", None)
    for action, mask in env.specs.action_masks.items() if in_keys else ():
        if mask != usual_mask_key(action) and mask not in map(to_path, in_keys or ()):
            warnings.warn(
                f"The env masks {show(action)} with {show(mask)}, which the policy does not read, "
                f"so it may choose illegal actions. Give the actor action_mask_key={show(mask)}.",
                stacklevel=4,
            )


def _takes_tensors(module: nn.Module) -> bool:
    """Whether the signature of a module's `forward` says that it takes tensors."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    hints = getattr(module.forward, "__annotations__", {})
    return next((hint for name, hint in hints.items() if name != "return"), None) is Tensor


def check_same_keys(one: Mapping[Path, Any], other: Mapping[Path, Any]) -> None:
    """Refuse two steps with different entries."""
    if one.keys() != other.keys():
        odd = show(*(one.keys() ^ other.keys()))
        raise KeyError(f"The policy wrote {odd} on some steps only. Write it on every step.")


def _join(join: Callable[[list[Tensor], int], Tensor], parts: list[Leaves], dim: int) -> Leaves:
    for part in parts[1:]:
        check_same_keys(part, parts[0])
    return {path: join([part[path] for part in parts], dim) for path in parts[0]}


def _pop(leaves: Leaves, prefix: str) -> Leaves:
    return {path[1:]: leaves.pop(path) for path in [p for p in leaves if p[0] == prefix]}


def follow(env: "EnvBase", outcome: Leaves, carried: Leaves) -> Leaves:
    """The root that follows a step, after resetting the envs that ended."""
    done = outcome[DONE]
    if env._is_native() or (done if done.numel() == 1 else 1 in done.numpy(force=True).tobytes()):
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
