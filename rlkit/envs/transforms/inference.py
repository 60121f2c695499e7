"""A policy together with the transforms that it was trained behind."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit._keys import KeyPath, show, to_path
from rlkit._modes import copy_of
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of, read, write
from rlkit.envs.base import EnvBase, stepper_of
from rlkit.envs.layout import IS_INIT, EnvSpecs
from rlkit.envs.predictor import Predictor
from rlkit.envs.rollout import Policy
from rlkit.envs.state import merge, resize
from rlkit.envs.stepper import Placed
from rlkit.envs.transforms.actions import repeats_of
from rlkit.envs.transforms.base import Compose, Transform, is_learning, is_trusted, seed_transforms

STATE = "transform_state"


class Segment(nn.Module):
    """Frozen transforms from `start` on, and behind them the `policy` or the next segment.

    Segments end where the chains of a `TransformedEnv` do. `outermost` are the policy's specs.

    Attributes:
        specs: The specs of what it is given.
        steps_differ: Whether its transforms may treat a step unlike a reset, even without state.
    """

    def __init__(self, policy: Policy, placed: Placed, outermost: EnvSpecs, start: int) -> None:
        super().__init__()
        members = [member for member, _ in placed]
        specs = [*(inside for _, inside in placed), outermost]
        stop = start
        while stop < len(members) and repeats_of(members[stop]) == 1:
            stop += 1
            if not is_trusted(members[stop - 1], "on_action"):
                break
        frozen = (member.for_inference() for member in members[start:stop])
        self.transform = Compose(*(member for member in frozen if member is not None))
        seed_transforms(self.transform, 0)  # Its generators are saved but never drawn from.
        for member in self.transform:  # Saved weights must not depend on the number of envs.
            resize(member, torch.Size(), member.device)
        if start < stop < len(members) and not is_trusted(members[stop - 1], "on_action"):
            policy = Segment(policy, placed, outermost, stop)
        elif stop < len(members):
            rest = Segment(policy, placed, outermost, stop + 1)
            policy = _Hold(rest, repeats_of(members[stop]), f"skip_{stop}")
        self.policy, self.specs, self._seen = policy, specs[start], specs[stop].flat
        self._slots: dict[KeyPath, tuple[Transform, str]] = {
            (STATE, f"{index}_{name}"): (member, name)
            for index, member in enumerate(self.transform, start)
            for name in member.registered_state
        }
        self.steps_differ = not all(is_trusted(member, "on_step") for member in self.transform)
        self._from_rewards = self._made_from_rewards() if self.steps_differ else []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.transform.eval()
        return self

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        given, flat = flatten(td), self.specs.flat
        raw = {path: given[path] for path in flat.observed if path in given}
        batch = self._batch_of(td, raw)
        device = next((value.device for value in raw.values()), td.device or torch.device("cpu"))
        groups = {**flat.groups, **self._seen.groups, **groups_of(td)}
        with self._resized(batch, device):
            seen = self._observe(raw, given, batch, device)
            inputs = {path: value for path, value in given.items() if path not in raw}
            # The policy may work in place, which must not reach `td` or the transforms' state.
            inputs.update({p: v.clone() for p, v in seen.items() if p not in self._from_rewards})
            decided = self._decide(build(inputs, batch, groups | self._seen.groups))
            actions = {path: read(decided, path) for path in self._seen.actions}
            written = {
                path: value
                for path, value in flatten(decided).items()
                if value is not inputs.get(path) and path not in actions and path not in raw
            }
            sent = self.transform.on_action(build(seen | actions, batch, self._seen.groups))
            written.update({path: read(sent, path) for path in flat.actions})
            written.update({("next", *path): getattr(*slot) for path, slot in self._slots.items()})
        is_flat = all(len(path) == 1 for path in written)
        if td.batch_size == batch and is_flat and td.device in (None, device):
            for path, value in written.items():  # A tenth of the time that `update` takes.
                write(td, path, value)
            return td
        return td.update(build(written, batch, groups_of(decided) | groups))

    def _batch_of(self, td: TensorDictBase, raw: Leaves) -> torch.Size:
        return td.batch_size

    def _decide(self, offered: TensorDictBase) -> TensorDictBase:
        try:
            decided = self.policy(offered)
        except KeyError as error:
            if self._from_rewards:
                error.add_note(
                    f"A transform makes {show(*self._from_rewards)} from rewards, which an "
                    "inference policy never sees. Put that transform into the env that it runs in."
                )
            raise
        return offered if decided is None else decided

    @contextmanager
    def _resized(self, batch: torch.Size, device: torch.device) -> Iterator[None]:
        """Give the transforms this batch for one call."""
        initial = [(slot, getattr(*slot)) for slot in self._slots.values()]
        try:
            for member in self.transform:
                resize(member, batch, device)
            yield
        finally:
            for member in self.transform:
                vars(member)["batch_size"] = torch.Size()
            for slot, value in initial:
                setattr(*slot, value)

    def _made_from_rewards(self) -> list[KeyPath]:
        """The observations that change with the rewards. They would be wrong, and are withheld."""
        flat, device = self.specs.flat, self.transform[0].device
        step = {path: spec.zero(device=device) for path, spec in flat.outcome.items()}

        def seen(reward: float) -> Leaves:
            probe = copy.deepcopy(self.transform)
            filled = step | {path: step[path] + reward for path in self.specs.reward.leaves()}
            with torch.random.fork_rng(devices=[]):
                first = build({p: step[p] for p in flat.observed}, torch.Size(), flat.groups)
                probe.on_reset(first, torch.tensor(True, device=device))
                return flatten(probe.on_step(build(filled, torch.Size(), flat.groups)))

        zero, one = seen(0.0), seen(1.0)
        observed = (path for path in self._seen.observed if path in zero)
        return [path for path in observed if not zero[path].allclose(one[path], equal_nan=True)]

    def _observe(
        self, raw: Leaves, given: Leaves, batch: torch.Size, device: torch.device
    ) -> Leaves:
        """The observations as the policy sees them."""
        flat = self.specs.flat
        mask = torch.ones(batch, dtype=torch.bool, device=device)
        remembers = all(path in given for path in self._slots)
        if not (remembers and (self._slots or self.steps_differ)):
            return flatten(self.transform.on_reset(build(raw, batch, flat.groups), mask))
        for path, slot in self._slots.items():
            setattr(*slot, given[path].clone())
        mask = given[IS_INIT].reshape(batch) if IS_INIT in given else ~mask
        blank = {  # Not `spec.zero`, which would fix the batch size of an exported policy.
            path: torch.zeros(batch + spec.shape, dtype=spec.dtype, device=device)
            for path, spec in flat.outcome.items()
        }
        stepped = flatten(self.transform.on_step(build(blank | raw, batch, flat.groups)))
        started = flatten(self.transform.on_reset(build(raw, batch, flat.groups), mask))
        return merge(mask, started, stepped)


class InferencePolicy(Segment):
    """A frozen copy of a policy and of an env's transforms: raw observations in, env actions out.

    It takes any batch. Transforms that remember earlier steps keep their state the way that a
    recurrent policy does: it is written under `"next"`, read back from the root on the following
    step, and started afresh where `is_init` is true or the entry is absent. A `FrameSkip` is
    such a transform: the policy repeats its action.

    With `frozen=False` it holds the policy itself, which can go on training. `predict` and `reset`
    run it in a loop of your own, on the simulator's own values.
    """

    def __init__(self, policy: Policy, env: EnvBase, *, frozen: bool = True) -> None:
        check_members(env)
        if frozen and isinstance(policy, nn.Module):
            policy = copy_of(policy)
        super().__init__(policy, stepper_of(env).transforms(), env.specs, 0)
        self._required = self.specs.observation.exclude(*self.specs.reported).leaves()
        self._predictor = Predictor(self, self.specs)
        self._frozen = frozen
        if frozen:
            self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """The transforms and a frozen policy stay in evaluation mode, whatever holds them."""
        return super().train(mode and not self._frozen)

    def predict(self, observation: Any, info: Any = None) -> Any:
        """An action of the env's own space for one of its own observations.

        Pass `info` if the action mask is there. Memories and frame stacks last until `reset`.
        """
        return self._predictor.predict(observation, info)

    def reset(self) -> None:
        """Start an episode for `predict`."""
        self._predictor.reset()

    def _batch_of(self, td: TensorDictBase, raw: Leaves) -> torch.Size:
        """The batch of the observations, once checked. A TensorDict made by hand often has none."""
        batch = td.batch_size
        for path, spec in self._required.items():
            if path not in raw:
                raise KeyError(
                    f"The observation {show(path)} is missing from {show(*flatten(td))}."
                )
            if not spec.fits_shape(raw[path]):
                raise ValueError(
                    f"{show(path)} has shape {tuple(raw[path].shape)}, but the env's raw "
                    f"observation has {tuple(spec.shape)}. This policy holds the transforms, so "
                    "run it in an env without them."
                )
            batch = raw[path].shape[: raw[path].ndim - len(spec.shape)]
        return batch


class _Hold(nn.Module):
    """Lets `policy` decide on one step in `repeats`. On the others its outputs are kept."""

    def __init__(self, policy: Segment, repeats: int, name: str) -> None:
        super().__init__()
        self.policy, self.repeats, self.name = policy, repeats, name

    def _key(self, kind: str, path: KeyPath = ()) -> KeyPath:
        """Where to remember `path`. `step_mdp` would drop a key that ends in "action"."""
        return STATE, self.name, "_".join((kind, *path))

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        given, batch = flatten(td), td.batch_size
        age = given.get(self._key("age"))
        starts = given[IS_INIT].reshape(batch) if IS_INIT in given else None
        members = self._members(given, age, starts)
        inputs = given | members
        decided = self.policy(build(inputs, batch, groups_of(td)))
        written = {p: v for p, v in flatten(decided).items() if v is not inputs.get(p)}
        memory = {p: p[1:] if p[0] == "next" else self._key("held", p) for p in written}
        if age is None:
            age = torch.zeros(batch, dtype=torch.int64, device=next(iter(written.values())).device)
        else:
            age = age if starts is None else age.masked_fill(starts, 0)
            written = merge(age == 0, written, {p: given[key] for p, key in memory.items()})
        kept = {key: written[path] for path, key in memory.items()}
        kept.update({self._key("seen", path): value for path, value in members.items()})
        kept[self._key("age")] = (age + 1) % self.repeats
        written.update({("next", *key): value for key, value in kept.items()})
        return td.update(build(written, batch, groups_of(decided)))

    def _members(self, given: Leaves, age: Tensor | None, starts: Tensor | None) -> Leaves:
        """What groups observe. As in the env, a member that ends within a skip stops there."""
        specs, members = self.policy.specs, {}
        for group in specs.done_groups:
            key, active = to_path(group.key), group.path("active")
            if active not in given:
                continue
            own = {p: given[p] for p in specs.flat.observed if p[: len(key)] == key and p in given}
            if age is not None:
                before = {path: given[self._key("seen", path)] for path in own}
                running = before[active].squeeze(-1)
                anew = age == 1 if starts is None else (age == 1) | starts
                own = merge(running | align(anew, running), own, before)
            members.update(own)
        return members


def check_members(env: EnvBase) -> None:
    """Transforms inside a batch can go with the policy only if they are all the same."""
    base = stepper_of(env).base
    placed = base.transforms()
    for transform, _ in placed:
        if is_learning(transform) and base.batch_size[0] > 1:
            raise ValueError(
                f"Each env in the batch has its own {type(transform).__name__}, so none of them is "
                "the policy's. Put it around the batch instead."
            )
    if placed and not base.members_agree():
        raise ValueError(
            "The envs in the batch have different transforms, so none of them is the policy's. "
            "Put one around the batch instead."
        )
