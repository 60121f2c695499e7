"""The one loop of policy, step and reset, behind `rollout`, `Collector` and `evaluate`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from itertools import count
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import KeyPath, aside, show, to_path
from rlkit._modes import acting
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of
from rlkit.envs.layout import DONE, IS_INIT, EnvSpecs
from rlkit.envs.stepper import Stepper
from rlkit.specs.choices import usual_mask_key

Policy = Callable[[Any], Any]
"""Any callable from TensorDict to TensorDict."""

_RUNNER_IDS = count()
_CHUNK = 128  # Steps stacked at once. More small tensors alive would slow the garbage collector.


class Runner:
    """Runs a policy in an env, and carries on where it stopped.

    Attributes:
        env: The stepper of the env.
        reset: The env's public `reset`, which starts new episodes whenever it cannot carry on.
        carried: What the policy last wrote under `"next"`, which it reads at the next root.
        groups: The shapes of the env's groups, and of those that the policy has written.
        known: The keys that the policy has written.
    """

    def __init__(self, env: Stepper, reset: Callable[[], object], policy: Policy | None) -> None:
        check_is_policy(policy)
        _check_reads_masks(env.specs, policy)
        self.env, self.reset, self.policy = env, reset, policy
        self.id = next(_RUNNER_IDS)
        self.carried: Leaves = {}
        self.groups = dict(env.flat.groups)
        self.known: set[KeyPath] = set()
        self._names = [*[None] * len(env.batch_size), "time"]

    def in_control(self) -> bool:
        """Whether the env is where this runner left it."""
        return self.env.status.driver == self.id

    def take_control(self) -> None:
        """Go on from where the env is, if its episodes are running."""
        if self.env.started:
            self.env.status.driver = self.id

    def run(self, steps: int, stop_at_end: bool = False) -> TensorDict:
        """Gather `[*batch, steps]` transitions."""
        with torch.no_grad():
            return self.as_batch(self.gather(steps, stop_at_end=stop_at_end))

    def as_batch(self, leaves: Leaves) -> TensorDict:
        """The TensorDict of what `gather` returns."""
        shape = leaves[IS_INIT].shape[:-1]
        return build(leaves, shape, self.groups, self.env.device, self._names)

    def gather(self, steps: int, random_steps: int = 0, stop_at_end: bool = False) -> Leaves:
        """The leaves of `run`, the first `random_steps` with random actions. Use no gradients."""
        env, rank = self.env, len(self.env.batch_size)
        if not self.in_control():
            self.reset()
            self.carried = {path: torch.zeros_like(value) for path, value in self.carried.items()}
        env.status.driver = None  # If the loop fails, the next run starts afresh.
        random_steps = steps if self.policy is None else min(steps, random_steps)
        chunks, done = [], 0
        while done < steps:
            if done < random_steps:
                chunk = self._random_chunk(min(_CHUNK, random_steps - done), stop_at_end)
            else:
                chunk = self._policy_chunk(min(_CHUNK, steps - done), stop_at_end)
            chunks.append(chunk)
            done += chunk[IS_INIT].shape[rank]
            if stop_at_end and chunk["next", *DONE].any():
                break
        env.status.driver = self.id
        return join(torch.cat, chunks, rank) if chunks[1:] else chunks[0]

    def _random_chunk(self, steps: int, stop_at_end: bool) -> Leaves:
        """Steps with random actions. A policy still runs, so that all rows have the same keys."""
        drawn = self.env.random.draw(steps, self.env.device)
        if self.policy is None:
            chunk = self.env.run_actions(drawn, stop_at_end)
            return chunk or self._steps(steps, stop_at_end, drawn)
        chunk = self._steps(steps, stop_at_end, drawn)
        self.env.random.rescore(chunk)
        return chunk

    def _policy_chunk(self, steps: int, stop_at_end: bool) -> Leaves:
        """Up to that many steps with the policy's actions."""
        return self._steps(steps, stop_at_end)

    def _steps(self, steps: int, stop_at_end: bool, drawn: Leaves | None = None) -> Leaves:
        env, native, rank = self.env, self.env.native, len(self.env.batch_size)
        # An env may change its own observations in place when it steps.
        root = {path: value.clone() for path, value in env.root().items()} | self.carried
        columns = [(path, values.unbind()) for path, values in (drawn or {}).items()]
        rows, outcomes = [], []
        with self._stepping(steps):
            for step in range(steps):
                if drawn is None:
                    row, outcome, after = self._policy_step(root)
                else:
                    actions = env.random.legal({p: each[step] for p, each in columns}, root)
                    row = (root if self.policy is None else self._decide(root)) | actions
                    outcome, after = env.step(row), None
                rows.append(row)
                outcomes.append(outcome)
                if stop_at_end and outcome[DONE].any():
                    root = {IS_INIT: torch.zeros_like(outcome[DONE])}
                    break
                root = after or next_root(env, outcome, self._carry(row), native)
        env.raise_faults()
        self.go_on_from(root)
        for path, value in self._carry(rows[0]).items():  # The very first root has no memory.
            rows[0].setdefault(path, torch.zeros_like(value))
        stacked = join(torch.stack, outcomes, rank)
        return join(torch.stack, rows, rank) | {("next", *p): v for p, v in stacked.items()}

    def go_on_from(self, root: Leaves) -> None:
        """Keep what the env does not of the root that follows some steps."""
        self.env.current[IS_INIT] = root[IS_INIT]
        self.carried = {p: value for p, value in root.items() if p not in self.env.flat.root}

    def _stepping(self, steps: int) -> AbstractContextManager[object]:
        """The context of that many steps in a row."""
        return acting(self.policy)

    def _policy_step(self, root: Leaves) -> tuple[Leaves, Leaves, Leaves | None]:
        """The row, the outcome, and the next root if the resets have been made too."""
        row = self._decide(root)
        return row, self.env.step(row), None

    def _decide(self, root: Leaves) -> Leaves:
        """The root, with all that the policy writes."""
        assert self.policy is not None
        given = {path: value.clone() for path, value in root.items()}  # It may work in place.
        td = build(given, self.env.batch_size, self.groups, self.env.device)
        result = self.policy(td) if self.known else _first_call(self.policy, td)
        result = td if result is None else result
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The policy returned a {type(result).__name__}, not a TensorDict. "
                "Wrap a plain network in Actor or StochasticActor."
            )
        row, observed = dict(root), self.env.flat.observed
        for path, value in flatten(result).items():
            # Later parts cut episodes at `is_init`, so only the env has a say in it.
            if value is not given.get(path) and path != IS_INIT:
                if path not in self.known:
                    self._learn(path, value, result)
                # An observation keeps its value. The policy may reuse its tensor.
                row[aside(path) if path in observed else path] = value.clone()
        return row

    def _learn(self, path: KeyPath, value: object, result: TensorDictBase) -> None:
        """Check a key when the policy first writes it, and note its group."""
        if not isinstance(value, Tensor):
            raise TypeError(f"The policy wrote {show(path)}, which is not a tensor: {value!r}.")
        if path[0] == "next" and path[1:] in (*self.env.flat.outcome, IS_INIT):
            raise ValueError(f"The policy wrote {show(path)}, which belongs to the env.")
        self.known.add(path)
        for group, shape in groups_of(result).items():
            self.groups[group] = self.groups[group[1:] if group[0] == "next" else group] = shape

    def _carry(self, row: Leaves) -> Leaves:
        return {path[1:]: row[path] for path in row if path[0] == "next"} if self.known else {}


def next_root(env: Stepper, outcome: Leaves, carried: Leaves, native: bool) -> Leaves:
    """The root that follows a step, after resetting the envs that ended.

    A `native` env is reset after every step, by mask, since a graph cannot branch on `done`.
    """
    done = outcome[DONE]
    if native or env.always_resets or env.any_ended(done):
        mask = done.squeeze(-1)
        root = env.reset(mask)
        carried = {p: value.masked_fill(align(mask, value), 0) for p, value in carried.items()}
    else:
        if env.source.native:  # Its episodes must not depend on what its transforms declare.
            env.source.reset(done.squeeze(-1))
        root = {path: outcome[path] for path in env.flat.observed}
    root[IS_INIT] = done
    root.update(carried)
    return root


def join(how: Callable[[list[Tensor], int], Tensor], parts: list[Leaves], dim: int) -> Leaves:
    """Steps or chunks as one, stacked or concatenated along `dim`."""
    keys = parts[0].keys()
    for part in parts:
        if part.keys() != keys:
            check_same_keys(part, parts[0])
    return {path: how([part[path] for part in parts], dim) for path in keys}


def check_same_keys(one: Mapping[KeyPath, Any], other: Mapping[KeyPath, Any]) -> None:
    """Refuse two steps with different entries."""
    if one.keys() != other.keys():
        odd = show(*(one.keys() ^ other.keys()))
        raise KeyError(f"The policy wrote {odd} on some steps only. Write it on every step.")


def check_is_policy(policy: object) -> None:
    """Refuse what cannot be a policy. None stands for random actions."""
    if isinstance(policy, nn.Module) and _takes_tensors(policy):
        raise TypeError(
            "A policy takes a TensorDict. Wrap this network in Actor or StochasticActor."
        )
    if policy is not None and not callable(policy):
        raise TypeError(f"A policy is a callable from TensorDict to TensorDict, not {policy!r}.")


def _takes_tensors(module: nn.Module) -> bool:
    """Whether the signature of a module's `forward` says that it takes tensors."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    hints = getattr(module.forward, "__annotations__", {})
    return next((hint for name, hint in hints.items() if name != "return"), None) is Tensor


def _check_reads_masks(specs: EnvSpecs, policy: object) -> None:
    """An actor finds a mask with the usual name by itself, and must be told of any other."""
    in_keys = getattr(policy, "in_keys", None)
    for action, mask in specs.action_masks.items() if in_keys else ():
        if mask != usual_mask_key(action) and mask not in map(to_path, in_keys or ()):
            raise ValueError(
                f"The env masks {show(action)} with {show(mask)}, but the policy reads only "
                f"{show(*in_keys or ())}, so it would choose illegal actions. Give the actor "
                f"action_mask_key={show(mask)}, or take the ActionMask out."
            )


def _first_call(policy: Policy, td: TensorDictBase) -> Any:
    """`policy(td)`, unless two of its modules keep a memory under one key.

    Each would be handed the state of the later. One that does not run, such as a target, is free.
    """
    writers: dict[KeyPath, nn.Module] = {}

    def claim(module: nn.Module, *_: object) -> None:
        for key in _memories(module):
            if writers.setdefault(key, module) is not module:
                raise ValueError(
                    f"Two recurrent modules keep their state at {show(key)}. Give each its own "
                    "state_key."
                )

    owner = getattr(policy, "__self__", policy)  # A module's method may be the policy.
    recurrent = list(filter(_memories, owner.modules())) if isinstance(owner, nn.Module) else []
    with ExitStack() as hooks:
        for module in recurrent if len(recurrent) > 1 else ():
            hooks.enter_context(module.register_forward_pre_hook(claim))
        return policy(td)


def _memories(module: nn.Module) -> set[KeyPath]:
    """The keys that a module itself, not one inside it, reads and writes again under `"next"`."""
    written = [key for key in getattr(module, "out_keys", None) or () if type(key) is tuple]
    if not written or any(hasattr(part, "out_keys") for part in list(module.modules())[1:]):
        return set()
    read = map(to_path, getattr(module, "in_keys", None) or ())
    return {key for key in read if ("next", *key) in map(to_path, written)}
