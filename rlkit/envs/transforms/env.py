"""An env seen through transforms."""

from typing import Any

from torch import Tensor

from rlkit._tensordicts import Leaves, align, flatten
from rlkit.envs.base import EnvBase
from rlkit.envs.contract import conform, take_action
from rlkit.envs.dynamics import Dynamics
from rlkit.envs.flags import settle_flags, starting_flags
from rlkit.envs.layout import DONE, EnvSpecs
from rlkit.envs.seeds import stream_seed
from rlkit.envs.state import merge
from rlkit.envs.transforms.base import Compose, Transform


class TransformedEnv(EnvBase):
    """`env` with transforms, the first of which is nearest to it.

    >>> from rlkit.envs import GymEnv, RewardSum, StepCounter
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(3), RewardSum())
    >>> env.rollout(10)["next", "episode_reward"].flatten().tolist()
    [1.0, 2.0, 3.0]
    """

    base_env: EnvBase
    transform: Compose

    def __init__(self, env: EnvBase, *transforms: Transform) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(
                f"Expected an rlkit env, not a {type(env).__name__}. Wrap it in GymEnv."
            )
        transform = Compose(*transforms)
        inner, members = env, list(transform)
        # A transform that repeats steps repeats those before it too, so they go inside.
        last = max((i for i, member in enumerate(members) if member._repeats > 1), default=None)
        if last is not None:
            inside = TransformedEnv(env, *members[:last]) if last else env
            inner, members = _Repeated(inside, members[last]._repeats), members[last:]
        specs, inputs = inner.specs, []
        for member in members:
            inputs.append(specs)
            specs = member._join(specs, env.batch_size, env.device)
        self._setup(specs, env.batch_size, env.device)
        self.base_env, self.transform, self.backend = env, transform, env.backend
        self._inputs = inputs
        self._acts = any(type(m).on_action is not Transform.on_action for m in members)
        # These hold only what is registered above, so they stay out of the module tree.
        vars(self).update(_inner=inner, _chain=Compose(*members))
        self.register_load_state_dict_post_hook(_follow_base_env)

    _inner: EnvBase
    _chain: Compose

    def _restart(self, mask: Tensor | None) -> Leaves:
        td = self._inner._build(self._inner._restart(mask))
        td = self._chain.on_reset(td, self._all_rows() if mask is None else mask)
        fresh = self._conform("on_reset", flatten(td), self.specs._observed)
        fresh.update(starting_flags(self.specs, self.batch_size, self.device))
        self._now.update(fresh if mask is None else merge(mask, fresh, self._now))
        return {path: self._now[path] for path in self.specs._observed}

    def _advance(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        return self._from_source(self._source()._advance(self._to_source(row), mask))

    def _source(self) -> Dynamics:
        return self._inner._source()

    def _to_source(self, row: Leaves) -> Leaves:
        if self._acts:
            actions = {
                path: take_action(row, path, spec, self.batch_size).clone()
                for path, spec in self.specs._actions.items()
            }
            observed = {path: self._now[path] for path in self.specs._observed}
            row = flatten(self._chain.on_action(self._build({**observed, **actions})))
        return self._inner._to_source(row)

    def _from_source(self, outcome: Leaves) -> Leaves:
        specs, inner = self.specs, self._inner
        before = inner._from_source(outcome)
        outcome = flatten(self._chain.on_step(inner._build(before)))
        outcome = self._conform("on_step", outcome, specs._outcome)
        # A `done` that no transform replaced follows from the other two flags again.
        for path in (DONE, *(group.flags[0] for group in specs.done_groups)):
            if outcome.get(path) is before.get(path):
                outcome.pop(path, None)
        settle_flags(outcome, self._now, specs, self.batch_size, self.device)
        self._remember(outcome)
        return outcome

    def _conform(self, hook: str, leaves: Leaves, specs: Any) -> Leaves:
        who = f"the transforms' {hook}"
        return conform(who, leaves, specs, self._derived, self.batch_size, self.device)

    def _is_native(self) -> bool:
        return self._inner._is_native()

    def _raise_faults(self) -> None:
        self.base_env._raise_faults()

    def _claim(self, owner: int | None = None, *, started: bool = True) -> None:
        self.base_env._claim(owner, started=False)
        super()._claim(owner, started=started)

    def _owned_by(self, owner: int) -> bool:
        return super()._owned_by(owner) and self.base_env._owned_by(owner)

    def _transforms(self) -> list[tuple[Transform, EnvSpecs]]:
        return [*self._inner._transforms(), *zip(self._chain, self._inputs, strict=True)]

    def _lookup(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self.base_env._lookup(name)

    def _move(self, device: Any) -> None:
        super()._move(device)
        if isinstance(self._inner, _Repeated):
            self._inner._move(device)

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self.base_env.set_seed(seed)
        self.transform._seed(stream_seed(seed, 2 + len(list(self.base_env.modules()))))

    def close(self) -> None:
        super().close()
        self.base_env.close()
        for transform in self.transform:
            transform._taken = None


def _follow_base_env(env: TransformedEnv, _: object) -> None:
    """After a load, episodes go on only if the env inside could restore them."""
    if not env.base_env._started():
        env._now.clear()
    elif isinstance(env._inner, _Repeated):
        env._inner.resume()


class _Repeated(EnvBase):
    """Repeats each action and sums the rewards. A row whose episode ends stops there."""

    def __init__(self, env: EnvBase, repeats: int) -> None:
        self._setup(env.specs, env.batch_size, env.device)
        self.env, self.repeats = env, repeats

    def _restart(self, mask: Tensor | None) -> Leaves:
        return self.env._restart(mask)

    def _advance(self, row: Leaves, mask: Tensor | None = None) -> Leaves:
        outcome = self.env._advance(row, mask)
        for _ in range(self.repeats - 1):
            running = ~outcome[DONE].squeeze(-1)
            running = running if mask is None else running & mask
            if not self._is_native() and not running.any():
                break
            later = dict(self.env._advance(row, running))
            for path in self.specs.reward.leaves():
                later[path] = later[path] + outcome[path]
            for group in self.specs.done_groups:  # A member that has ended earns no more.
                for path in self.specs.reward.leaves():
                    if path[:-1] == group.key:
                        active = outcome[group.path("active")].squeeze(-1)
                        later[path] = later[path].where(align(active, later[path]), outcome[path])
            outcome = merge(running, later, outcome)
        return outcome

    def resume(self) -> None:
        """Refill what the transforms inside remember, which is not saved and is never output."""
        env = self.env
        if isinstance(env, TransformedEnv) and not env._now:
            fake = flatten(env.fake_tensordict())
            env._now.update({path: fake[path] for path in env.specs._observed})
            env._now.update(starting_flags(env.specs, env.batch_size, env.device))
            _follow_base_env(env, None)

    def _is_native(self) -> bool:
        return self.env._is_native()

    def _transforms(self) -> list[tuple[Transform, EnvSpecs]]:
        return self.env._transforms()

    def _move(self, device: Any) -> None:
        super()._move(device)
        self.env._move(device)
