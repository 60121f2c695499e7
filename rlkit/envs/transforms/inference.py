"""A policy together with the transforms that it was trained behind."""

import copy
import warnings
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rlkit._keys import Path, show
from rlkit._tensordicts import Leaves, build, flatten, groups_of
from rlkit.envs.base import EnvBase
from rlkit.envs.layout import IS_INIT
from rlkit.envs.runner import Policy
from rlkit.envs.state import merge
from rlkit.envs.transforms.base import Compose
from rlkit.envs.transforms.env import TransformedEnv


class InferencePolicy(nn.Module):
    """A frozen copy of a policy and of an env's transforms: raw observations in, env actions out.

    It takes any batch. Transforms that remember earlier steps keep their state the way that a
    recurrent policy does: it is written under `"next"`, read back from the root on the following
    step, and started afresh where `is_init` is true or the entry is absent.
    """

    def __init__(self, policy: Policy, env: EnvBase) -> None:
        super().__init__()
        chain = env._transforms()
        _refuse_unshared_statistics(env)
        for transform, _ in chain:
            if transform._repeats > 1:
                warnings.warn(
                    f"A policy cannot skip frames: run it in an env with {transform}.", stacklevel=3
                )
        frozen = (transform.for_inference() for transform, _ in chain)
        self.transform = Compose(*(transform for transform in frozen if transform is not None))
        for transform in self.transform:  # Saved weights must not depend on the number of envs.
            transform._resize(torch.Size(), transform.device)
        self.policy = copy.deepcopy(policy) if isinstance(policy, nn.Module) else policy
        self._raw, self._seen = chain[0][1] if chain else env.specs, env.specs
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "InferencePolicy":
        """It stays in evaluation mode, whatever holds it."""
        return super().train(False)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        given = flatten(td)
        raw = {path: given[path].clone() for path in self._raw._observed if path in given}
        if missing := [path for path in self._raw.observation.leaves() if path not in raw]:
            raise KeyError(f"The observation {show(*missing)} is missing from {show(*given)}.")
        batch, device = td.batch_size, td.device or torch.device("cpu")
        for path, value in raw.items():  # A TensorDict made by hand often has no batch size.
            batch = value.shape[: value.ndim - len(self._raw._observed[path].shape)]
            device = value.device
        groups = {**self._raw._groups, **self._seen._groups, **groups_of(td)}

        def wrap(leaves: Leaves) -> TensorDict:
            return build(leaves, batch, groups)

        slots: dict[Path, tuple[nn.Module, str]] = {
            ("transform_state", f"{index}_{name}"): (transform, name)
            for index, transform in enumerate(self.transform)
            for name in transform._state_specs
        }
        initial = {path: getattr(*slot) for path, slot in slots.items()}
        try:
            for transform in self.transform:
                transform._resize(batch, device)
            seen = self._observe(raw, given, slots, wrap, batch, device)
            rest = {path: value for path, value in given.items() if path not in raw}
            inputs = {**rest, **seen}
            decided = self.policy(wrap(inputs))
            written = {p: v for p, v in flatten(decided).items() if v is not inputs.get(p)}
            groups.update(groups_of(decided))
            actions = {p: written.pop(p) for p in self._seen._actions if p in written}
            sent = flatten(self.transform.on_action(wrap({**seen, **actions})))
            written.update({path: sent[path] for path in self._raw._actions if path in sent})
            written.update({("next", *path): getattr(*slot) for path, slot in slots.items()})
        finally:
            for transform in self.transform:
                transform.batch_size = torch.Size()
            for path, slot in slots.items():
                setattr(*slot, initial[path])
        return td.update(wrap({p: v for p, v in written.items() if p not in raw}))

    def _observe(
        self,
        raw: Leaves,
        given: Leaves,
        slots: dict[Path, tuple[nn.Module, str]],
        wrap: Callable[[Leaves], TensorDict],
        batch: torch.Size,
        device: torch.device,
    ) -> Leaves:
        """The observations as the policy sees them."""
        mask = torch.ones(batch, dtype=torch.bool, device=device)
        if not slots or not all(path in given for path in slots):
            return flatten(self.transform.on_reset(wrap(raw), mask))
        for path, (transform, name) in slots.items():
            setattr(transform, name, given[path].clone())
        mask = given[IS_INIT].reshape(batch) if IS_INIT in given else ~mask
        blank = {p: spec.zero(batch, device=device) for p, spec in self._raw._outcome.items()}
        stepped = flatten(
            self.transform.on_step(wrap(blank | {p: v.clone() for p, v in raw.items()}))
        )
        return merge(mask, flatten(self.transform.on_reset(wrap(raw), mask)), stepped)


def _refuse_unshared_statistics(env: EnvBase) -> None:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    for transform, _ in env._transforms():
        if transform._has_statistics and transform.training and env.batch_size[0] > 1:
            raise ValueError(
                f"Each env in the {type(env).__name__} has its own {type(transform).__name__}, so "
                "none of them is the policy's. Put it around the batch instead."
            )
