"""The interface of every env."""

import copy
from collections.abc import Callable, Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlkit._keys import Key, to_key
from rlkit._numbers import whole
from rlkit._plain import is_plain
from rlkit._tensordicts import Leaves, build, flatten, groups_of
from rlkit.envs.dynamics import Dynamics
from rlkit.envs.layout import IS_INIT, DoneGroup, EnvSpecs
from rlkit.envs.random_actions import allowed, draw_actions
from rlkit.envs.runner import Policy, Runner, follow
from rlkit.envs.seeds import check_seed, stream_seed
from rlkit.envs.settings import Settings
from rlkit.envs.state import Stateful, is_spared, restore_generator, seeded_by_entropy
from rlkit.specs import Composite, Spec, Unbounded
from rlkit.specs.base import Shape, to_size

if TYPE_CHECKING:
    from rlkit.envs.transforms.base import Transform


class EnvBase(Dynamics):
    """An env, or a batch of envs. Subclasses give their specs and write `_reset` and `_step`.

    A spec that is not a `Composite` gets the usual key: `"observation"`, `"action"` or
    `"reward"`. `done_groups` lists the groups whose members report flags of their own.

    >>> from rlkit.specs import Bounded, Unbounded
    >>> class Walk(EnvBase):
    ...     native = True
    ...     def __init__(self):
    ...         super().__init__(Unbounded(1), Bounded(-1.0, 1.0, 1), batch_size=(4,))
    ...         self.register_state("x", Unbounded(1))
    ...     def _reset(self, mask):
    ...         self.x = torch.randn(self.x.shape, generator=self.rng)
    ...         return {"observation": self.x}
    ...     def _step(self, td):
    ...         self.x = self.x + td["action"]
    ...         return {"observation": self.x, "reward": -self.x.abs(), "terminated": self.x > 3}
    >>> Walk().rollout(10, break_when_any_done=False)["next", "reward"].shape
    torch.Size([4, 10, 1])
    """

    backend: str | None = None
    """The backend that `make_env` took."""
    time_limit: int | None = None
    """The steps after which its episodes are known to end."""

    _tracked_settings: Settings  # Only an env that calls this constructor has them.
    _hides_transforms = False  # If so they are part of the task, and do not go with a policy.

    def __init__(
        self,
        observation_spec: Spec | Composite,
        action_spec: Spec | Composite,
        reward_spec: Spec | Composite | None = None,
        done_groups: Iterable[Key | DoneGroup] = (),
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        groups = [done_groups] if isinstance(done_groups, str) else done_groups
        specs = EnvSpecs(
            _keyed("observation", observation_spec),
            _keyed("action", action_spec),
            _keyed("reward", Unbounded(1) if reward_spec is None else reward_spec),
            tuple(g if isinstance(g, DoneGroup) else DoneGroup(g) for g in groups),
        )
        early = dict(vars(self))
        self._setup(specs, to_size(batch_size), torch.device(device))
        managed = vars(self).keys() - early.keys() | {"backend", "_hides_transforms"}
        vars(self)["_tracked_settings"] = settings = Settings(managed)
        for name, value in early.items():
            settings.note(self, name, value)

    def _setup(self, specs: EnvSpecs, batch_size: torch.Size, device: torch.device) -> None:
        """The constructor of envs that wrap something whose `EnvSpecs` are at hand."""
        Dynamics.__init__(self, specs, batch_size, device)
        self._action_rng = seeded_by_entropy(torch.device("cpu"))
        self._closed = False
        self._owner: int | None = None  # The id of the runner that last stepped this env.

    @property
    def observation_spec(self) -> Composite:
        """The observations of one env."""
        return self.specs.observation

    @property
    def action_spec(self) -> Any:
        """The spec of `"action"` if that is the only action, and otherwise a `Composite`."""
        return _unkeyed("action", self.specs.action)

    @property
    def reward_spec(self) -> Any:
        """The spec of `"reward"` if that is the only reward, and otherwise a `Composite`."""
        return _unkeyed("reward", self.specs.reward)

    @property
    def done_spec(self) -> Composite:
        """The flags of the root and of every done group."""
        return self.specs.done

    @property
    def action_keys(self) -> list[Key]:
        """The keys that a policy must write."""
        return [to_key(path) for path in self.specs._actions]

    @property
    def reward_keys(self) -> list[Key]:
        """The keys of the rewards under `"next"`."""
        return [to_key(path) for path in self.specs.reward.leaves()]

    def reset(
        self, mask: Any = None, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> TensorDict:
        """Start new episodes in the rows where `mask` is true, or in all, and observe every row.

        `options` reach the `reset` of each of those envs, on this reset only.
        """
        if options is not None:
            self._offer_reset_options(options)
            try:
                return self.reset(mask, seed)
            finally:
                self._offer_reset_options(None)
        self._claim(started=False)
        if mask is not None:
            mask = self._as_mask(mask)
            if mask.all() and (seed is not None or not self._started()):
                mask = None
            elif seed is not None:
                raise ValueError("A seed applies to every env, so it cannot go with a mask.")
            else:
                self._claim()
        if seed is not None:
            self.set_seed(seed)
        if mask is None:
            self._restart(None)
            self._now[IS_INIT] = self._all_rows().unsqueeze(-1)
        elif mask.any():
            self._restart(mask)
            self._now[IS_INIT] = self._now[IS_INIT] | mask.unsqueeze(-1)
        self._raise_faults()
        return self._build(self._observe())

    def _restart(self, mask: Tensor | None) -> Leaves:
        if mask is None and "_tracked_settings" in vars(self):
            self._tracked_settings.running = True
        return super()._restart(mask)

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Take the actions in `td` and add the outcome to it as `"next"`. It never resets."""
        self._claim()
        row = {path: value for path, value in flatten(td).items() if isinstance(value, Tensor)}
        outcome = self._advance(row)
        self._now[IS_INIT] = ~self._all_rows().unsqueeze(-1)
        self._raise_faults()
        # Flags that `step_mdp` carried over would make this transition unlike an episode's first.
        for path in self.specs._flags.keys() & row.keys():
            del td[path]
        result = self._build({path: value.clone() for path, value in outcome.items()})
        written = td.get("next", None)
        return td.set("next", result if written is None else written.copy().update(result))

    def step_and_maybe_reset(self, td: TensorDictBase) -> tuple[TensorDictBase, TensorDict]:
        """Step, then reset the envs that ended. Returns the transition and the next root."""
        td = self.step(td)
        outcome = flatten(td["next"])
        carried = {
            path: value for path, value in outcome.items() if path not in self.specs._outcome
        }
        root = follow(self, outcome, carried)
        self._now[IS_INIT] = root[IS_INIT].clone()
        self._raise_faults()
        root = {path: value.clone() for path, value in root.items()}
        return td, build(root, self.batch_size, groups_of(td["next"]), self.device)

    def rollout(
        self, max_steps: int, policy: Policy | None = None, break_when_any_done: bool = True
    ) -> TensorDict:
        """Reset, then gather `[*batch, time]` transitions, with random actions if no policy."""
        steps = whole("max_steps", max_steps)
        return Runner(self, policy).run(steps, break_when_any_done=break_when_any_done)

    def rand_action(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Write random actions into `td`, or into a new TensorDict. They honour action masks."""
        root = {**self._now, **({} if td is None else flatten(td))}
        drawn = {path: values[0] for path, values in draw_actions(self, 1).items()}
        actions = self._build(allowed(self, drawn, root))
        return actions if td is None else td.update(actions)

    def fake_tensordict(self) -> TensorDict:
        """A transition of zeros, with the keys, shapes and dtypes of a real one."""
        specs = self.specs
        outcome = {("next", *path): spec for path, spec in specs._outcome.items()}
        leaves = {**specs._observed, IS_INIT: specs._flags["done",], **specs._actions, **outcome}
        return self._build(
            {p: s.zero(self.batch_size, device=self.device) for p, s in leaves.items()}
        )

    def set_seed(self, seed: int) -> None:
        """Seed the episodes from the next reset on, and the random actions."""
        seed = check_seed(seed)
        self.rng.manual_seed(stream_seed(seed, 0))
        self._action_rng.manual_seed(stream_seed(seed, 1))

    def close(self) -> None:
        """Release simulators and workers. Calling it again does nothing."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def to(self, device: torch.device | str) -> Self:  # type: ignore[override]
        """Move the env's state and outputs to `device`. Simulators stay where they are."""
        device = torch.empty(0, device=device).device
        for module in self.modules():
            if isinstance(module, Stateful):
                module._move(device)
        return super().to(device)

    def get_extra_state(self) -> dict[str, Any]:
        state = {**super().get_extra_state(), "action_rng": self._action_rng.get_state()}
        if "_tracked_settings" in vars(self):
            changed = self._tracked_settings.changed(self)
            state["settings"] = {n: copy.deepcopy(v) for n, v in changed.items() if is_plain(v)}
            if unsaved := self._unsaved_attributes(changed.keys(), state["settings"].keys()):
                state["unsaved"] = unsaved
        return state

    def _unsaved_attributes(self, changed: Set[str], saved: Set[str]) -> list[str]:
        """The attributes on whose account the running episodes cannot be trusted to go on."""
        if type(self).get_extra_state is not EnvBase.get_extra_state:  # It saves them itself.
            return []
        return sorted(
            changed - saved if self.native else {*changed, *self._tracked_settings.opaque(self)}
        )

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        restore_generator(self._action_rng, state["action_rng"])
        if is_spared(self):
            return
        self._owner = None
        if "settings" in state:
            self._tracked_settings.restore(self, state["settings"])
            self._tracked_settings.running |= self._started()
        if "unsaved" in state:
            names = ", ".join(state["unsaved"])
            self._lose(f"{type(self).__name__} keeps {names} outside register_state")
            # It may have a generator of its own, which would repeat the first episodes.
            self.set_seed(int(torch.randint(2**31, (), generator=self._action_rng)))

    def lost_episodes(self) -> list[int] | None:
        """As `Collector.lost_episodes`. An env does not know the ids."""
        return [] if self._lost and not self._started() else None

    def extra_repr(self) -> str:
        return f"batch_size={tuple(self.batch_size)}"

    def _transforms(self) -> "list[tuple[Transform, EnvSpecs]]":
        """Each transform between the simulator and the policy, with the specs that it receives."""
        return []

    def _transform_settings(self) -> list[str]:
        """A description of each transform, by which the members of a batch can be compared."""
        return [transform._describe() for transform, _ in self._transforms()]

    def _lookup(self, name: str) -> Callable[..., Any] | Any:
        """The attribute `name` of this env, or of whatever it wraps."""
        return getattr(self, name)

    def _claim(self, owner: int | None = None, *, started: bool = True) -> None:
        """Check that the env can be used, and note who uses it."""
        if self._closed:
            raise RuntimeError(f"This {type(self).__name__} is closed.")
        if started and not self._started():
            why = f" Its episodes were not restored: {self._lost}." if self._lost else ""
            raise RuntimeError(f"Reset all of this {type(self).__name__} before you step it.{why}")
        vars(self)["_owner"] = owner  # A module's own assignment costs as much as a small step.

    def _owned_by(self, owner: int) -> bool:
        return self._owner == owner

    def _as_mask(self, mask: Any) -> Tensor:
        if isinstance(mask, TensorDictBase | Mapping):
            raise TypeError('reset takes a mask, such as td["next", "done"], not a TensorDict.')
        mask = torch.as_tensor(mask, device=self.device)
        if mask.dtype != torch.bool or mask.shape not in (self.batch_size, (*self.batch_size, 1)):
            raise ValueError(
                f"A reset mask holds one bool per env, so its shape is {tuple(self.batch_size)}, "
                f"but got {mask.dtype} of shape {tuple(mask.shape)}."
            )
        return mask.reshape(self.batch_size)


def check_is_env(env: object) -> None:
    """Refuse anything but an rlkit env."""
    if not isinstance(env, EnvBase):
        raise TypeError(
            f"Expected an rlkit env, not a {type(env).__name__}. Wrap a Gymnasium env in GymEnv."
        )


def _keyed(name: str, spec: Spec | Composite) -> Composite:
    if isinstance(spec, Composite):
        return spec
    return Composite(spec if isinstance(spec, Mapping) else {name: spec})


def _unkeyed(name: str, spec: Composite) -> Spec | Composite:
    return spec[name] if list(spec.leaves()) == [(name,)] else spec
