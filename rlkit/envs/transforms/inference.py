"""A policy together with the transforms that it was trained behind."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Path, show, to_path
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of, read
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import IS_INIT, EnvSpecs
from rlkit.envs.predictor import Predictor
from rlkit.envs.runner import Policy
from rlkit.envs.state import merge
from rlkit.envs.transforms.base import Compose, Transform
from rlkit.envs.transforms.env import TransformedEnv

STATE = "transform_state"


class InferencePolicy(nn.Module):
    """A frozen copy of a policy and of an env's transforms: raw observations in, env actions out.

    It takes any batch. Transforms that remember earlier steps keep their state the way that a
    recurrent policy does: it is written under `"next"`, read back from the root on the following
    step, and started afresh where `is_init` is true or the entry is absent. A `FrameSkip` is
    such a transform: the policy repeats its action.

    `predict` and `reset` run it in a loop of your own, on the simulator's own values.
    """

    def __init__(
        self,
        policy: Policy,
        env: EnvBase,
        *,
        frozen: bool = True,
        _start: int = 0,
        _live: bool = False,
    ) -> None:
        super().__init__()
        _live = _live or not frozen
        if not _start:
            check_members(env)
        chain = env._transforms()
        # The chain is cut where `TransformedEnv` cuts it, and another module takes the rest.
        cuts = (
            index + (member._repeats == 1)
            for index, (member, _) in enumerate(chain)
            if index >= _start and (member._repeats > 1 or member._is_users("on_action"))
        )
        stop = next(cuts, len(chain))
        specs: list[EnvSpecs] = [*(inside for _, inside in chain), env.specs]
        copies = (member.for_inference() for member, _ in chain[_start:stop])
        self.transform = Compose(*(member for member in copies if member is not None))
        self.transform._seed(0)  # Its generators are saved but never drawn from.
        for member in self.transform:  # Saved weights must not depend on the number of envs.
            member._resize(torch.Size(), member.device)
        if stop < len(chain) and stop > _start and chain[stop - 1][0]._is_users("on_action"):
            policy = InferencePolicy(policy, env, _start=stop)
        elif stop < len(chain):
            rest = InferencePolicy(policy, env, _start=stop + 1)
            policy = _Hold(rest, chain[stop][0]._repeats, f"skip_{stop}")
        elif isinstance(policy, nn.Module) and not _live:
            policy = copy.deepcopy(policy)
        self.policy, self._raw, self._seen = policy, specs[_start], specs[stop]
        # After a skip, the inputs lack whatever the transforms that were left out would add.
        self._required = (
            {} if _start else self._raw.observation.exclude(*self._raw.reported).leaves()
        )
        self._predictor = Predictor(self, self._raw)
        self._slots: dict[Path, tuple[Transform, str]] = {
            (STATE, f"{index}_{name}"): (member, name)
            for index, member in enumerate(self.transform, _start)
            for name in member._state_specs
        }
        self._steps_differ = any(member._is_users("on_step") for member in self.transform)
        if not _live:  # A live one shares a policy that is still being trained.
            self.requires_grad_(False).eval()
        if self._steps_differ:
            self._warn_about_rewards(env.device)

    def train(self, mode: bool = True) -> "InferencePolicy":
        """It stays in evaluation mode, whatever holds it."""
        return super().train(False)

    def predict(self, observation: Any, info: Any = None) -> Any:
        """An action of the env's own space for one of its own observations.

        Pass `info` if the action mask is there. Memories and frame stacks last until `reset`.
        """
        return self._predictor.predict(observation, info)

    def reset(self) -> None:
        """Start an episode for `predict`."""
        self._predictor.reset()

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        given = flatten(td)
        raw = {path: given[path] for path in self._raw._observed if path in given}
        batch, device = self._locate(td, raw)
        groups = {**self._raw._groups, **self._seen._groups, **groups_of(td)}
        with self._resized(batch, device):
            seen = self._observe(raw, given, batch, device)
            inputs = {path: value for path, value in given.items() if path not in raw}
            # The policy may work in place, which must not reach `td` or the transforms' state.
            inputs.update({path: value.clone() for path, value in seen.items()})
            offered = build(inputs, batch, groups | self._seen._groups)
            decided = self.policy(offered)
            decided = offered if decided is None else decided
            actions = {path: read(decided, path) for path in self._seen._actions}
            written = {
                path: value
                for path, value in flatten(decided).items()
                if value is not inputs.get(path) and path not in actions
            }
            sent = flatten(
                self.transform.on_action(build(seen | actions, batch, self._seen._groups))
            )
            written.update({path: sent[path] for path in self._raw._actions})
            written.update({("next", *path): getattr(*slot) for path, slot in self._slots.items()})
        written = {path: value for path, value in written.items() if path not in raw}
        return td.update(build(written, batch, groups_of(decided) | groups))

    def _locate(self, td: TensorDictBase, raw: Leaves) -> tuple[torch.Size, torch.device]:
        """The batch and the device. A TensorDict made by hand often has neither."""
        batch = td.batch_size
        device = next((value.device for value in raw.values()), td.device or torch.device("cpu"))
        for path, spec in self._required.items():
            if path not in raw:
                raise KeyError(
                    f"The observation {show(path)} is missing from {show(*flatten(td))}."
                )
            if not spec._ends(raw[path]):
                raise ValueError(
                    f"{show(path)} has shape {tuple(raw[path].shape)}, but the env's raw "
                    f"observation has {tuple(spec.shape)}. This policy holds the transforms, so "
                    "run it in an env without them."
                )
            batch = raw[path].shape[: raw[path].ndim - len(spec.shape)]
        return batch, device

    @contextmanager
    def _resized(self, batch: torch.Size, device: torch.device) -> Iterator[None]:
        """Give the transforms this batch for one call."""
        initial = [(slot, getattr(*slot)) for slot in self._slots.values()]
        try:
            for member in self.transform:
                member._resize(batch, device)
            yield
        finally:
            for member in self.transform:
                member.batch_size = torch.Size()
            for slot, value in initial:
                setattr(*slot, value)

    def _warn_about_rewards(self, device: torch.device) -> None:
        """A policy gets no rewards, so find the observations that transforms make from them."""
        rewards = self._raw.reward.leaves()
        step = {path: spec.zero(device=device) for path, spec in self._raw._outcome.items()}
        transform = copy.deepcopy(self.transform)

        def seen(reward: float) -> Leaves:
            probe = copy.deepcopy(transform)
            probe.on_reset(
                build({p: step[p] for p in self._raw._observed}, torch.Size(), self._raw._groups),
                torch.tensor(True, device=device),
            )
            filled = step | {path: step[path] + reward for path in rewards}
            with torch.random.fork_rng(devices=[]):
                return flatten(probe.on_step(build(filled, torch.Size(), self._raw._groups)))

        zero, one = seen(0.0), seen(1.0)
        observed = (path for path in self._seen._observed if path in zero)
        if fed := [p for p in observed if not zero[p].allclose(one[p], equal_nan=True)]:
            warnings.warn(
                f"A transform makes {show(*fed)} from rewards, which an inference policy never "
                "sees. It takes them as zero, so a policy that reads this will act differently.",
                stacklevel=4,
            )

    def _observe(
        self, raw: Leaves, given: Leaves, batch: torch.Size, device: torch.device
    ) -> Leaves:
        """The observations as the policy sees them."""

        def wrap(leaves: Leaves) -> TensorDict:
            return build(leaves, batch, self._raw._groups)

        mask = torch.ones(batch, dtype=torch.bool, device=device)
        if not (self._slots or self._steps_differ) or not all(
            path in given for path in self._slots
        ):
            return flatten(self.transform.on_reset(wrap(raw), mask))
        for path, slot in self._slots.items():
            setattr(*slot, given[path].clone())
        mask = given[IS_INIT].reshape(batch) if IS_INIT in given else ~mask
        blank = {  # Not `spec.zero`, which would fix the batch size of an exported policy.
            path: torch.zeros(batch + spec.shape, dtype=spec.dtype, device=device)
            for path, spec in self._raw._outcome.items()
        }
        stepped = flatten(self.transform.on_step(wrap(blank | raw)))
        return merge(mask, flatten(self.transform.on_reset(wrap(raw), mask)), stepped)


class _Hold(nn.Module):
    """Lets `policy` decide on one step in `repeats`. On the others its outputs are kept."""

    def __init__(self, policy: InferencePolicy, repeats: int, name: str) -> None:
        super().__init__()
        self.policy, self.repeats, self.name = policy, repeats, name

    def _key(self, kind: str, path: Path = ()) -> Path:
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
        specs, members = self.policy._raw, {}
        for group in specs.done_groups:
            key, active = to_path(group.key), group.path("active")
            if active not in given:
                continue
            own = {p: given[p] for p in specs._observed if p[: len(key)] == key and p in given}
            if age is not None:
                before = {path: given[self._key("seen", path)] for path in own}
                running = before[active].squeeze(-1)
                anew = age == 1 if starts is None else (age == 1) | starts
                own = merge(running | align(anew, running), own, before)
            members.update(own)
        return members


def check_members(env: EnvBase) -> None:
    """Transforms inside a batch can go with the policy only if they are all the same."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    for transform, _ in env._transforms():
        if transform._has_statistics and transform.training and env.batch_size[0] > 1:
            raise ValueError(
                f"Each env in the {type(env).__name__} has its own {type(transform).__name__}, so "
                "none of them is the policy's. Put it around the batch instead."
            )
    if env._transforms() and hasattr(env, "call"):
        first, *others = env._lookup("call")("_transform_settings")
        if any(other != first for other in others):
            raise ValueError(
                f"The envs in the {type(env).__name__} have different transforms, so none of "
                "them is the policy's. Put one around the batch instead."
            )
