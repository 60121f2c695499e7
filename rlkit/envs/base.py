"""The interface of every env."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key, to_key
from rlkit._numbers import whole
from rlkit._tensordicts import build, flatten, groups_of
from rlkit.envs.lasting import episode_keys, fitted_state, saved_batch
from rlkit.envs.layout import DONE, IS_INIT, DoneGroup, EnvSpecs
from rlkit.envs.rollout import Policy, Runner, next_root
from rlkit.envs.seeds import check_seed, stream_seed
from rlkit.envs.state import Stateful, check_saved_shapes, extra_state_key, move, try_load
from rlkit.envs.stepper import Stepper
from rlkit.envs.tensors import PlainAttributes, TensorStepper
from rlkit.envs.transforms.vecnorm import VecNorm
from rlkit.specs import Composite, Spec
from rlkit.specs.leaves import Shape, to_size

Outputs = TensorDictBase | Mapping[Any, Any]


class EnvBase(Stateful):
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
    ...         self.x = torch.randn(self.x.shape, generator=self.rng, device=self.device)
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

    def __init__(
        self,
        observation_spec: Spec | Composite,
        action_spec: Spec | Composite,
        reward_spec: Spec | Composite | None = None,
        done_groups: Iterable[Key | DoneGroup] = (),
        batch_size: Shape = (),
        device: torch.device | str = "cpu",
    ) -> None:
        early, settings = dict(vars(self)), PlainAttributes()
        super().__init__(to_size(batch_size), torch.device(device))
        self.specs = EnvSpecs.of(observation_spec, action_spec, reward_spec, done_groups)
        saves_itself = type(self).get_extra_state is not EnvBase.get_extra_state
        self._stepper: Stepper = TensorStepper(self, self.specs, settings, saves_itself)
        settings.managed = vars(self).keys() - early.keys() | {"backend"}
        for name, value in early.items():
            settings.note(self, name, value)

    def _setup(self, stepper: Stepper) -> None:
        """The constructor of envs that are not written as `_reset` and `_step`."""
        super().__init__(stepper.batch_size, stepper.device)
        self.specs, self._stepper = stepper.specs, stepper

    def _set_attribute(self, name: str, value: Any) -> None:
        if isinstance(stepper := vars(self).get("_stepper"), TensorStepper):
            stepper.settings.note(self, name, value)
        super()._set_attribute(name, value)

    def _reset(self, mask: Tensor | None) -> Outputs:
        """Start episodes and return the observations of the whole batch.

        `mask` is `[*batch]`, true for the rows to reset, or None for all. Only those rows of the
        result and of registered state are kept, so an env with no other state can ignore it.
        To receive those of `reset(options=...)`, take a keyword `options=None`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _reset(self, mask).")

    def _step(self, td: TensorDictBase) -> Outputs:
        """Apply the actions in `td`, and return observations, rewards and any of the flags."""
        raise NotImplementedError(f"{type(self).__name__} must define _step(self, td).")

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
        return [to_key(path) for path in self.specs.flat.actions]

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
        stepper = self._use(started=False)
        if mask is not None:
            mask = self._as_mask(mask)
            if mask.all() and (seed is not None or not stepper.started):
                mask = None
            elif seed is not None:
                raise ValueError("A seed applies to every env, so it cannot go with a mask.")
            else:
                self._use()
        if seed is not None:
            self.set_seed(seed)
        if mask is None:
            stepper.reset(None, options)
            stepper.current[IS_INIT], stepper.status.lost = stepper.all_rows().unsqueeze(-1), None
        else:
            if mask.any():
                stepper.reset(mask, options)
            # An env that only its wrapper has driven has no `is_init` yet.
            stepper.current[IS_INIT] = mask.unsqueeze(-1) | stepper.current.get(IS_INIT, False)
        stepper.raise_faults()
        return stepper.build({path: value.clone() for path, value in stepper.root().items()})

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Take the actions in `td` and add the outcome to it as `"next"`. It never resets."""
        stepper = self._use()
        row = {path: value for path, value in flatten(td).items() if isinstance(value, Tensor)}
        outcome = stepper.step(row)
        stepper.current[IS_INIT] = torch.zeros_like(outcome[DONE])
        stepper.poll_faults()
        # Flags that `step_mdp` carried over would make this transition unlike an episode's first.
        for path in stepper.flat.flags.keys() & row.keys():
            del td[path]
        result = stepper.build({path: value.clone() for path, value in outcome.items()})
        written = td.get("next", None)
        return td.set("next", result if written is None else written.copy().update(result))

    def step_and_maybe_reset(self, td: TensorDictBase) -> tuple[TensorDictBase, TensorDict]:
        """Step, then reset the envs that ended. Returns the transition and the next root."""
        td, stepper = self.step(td), self._stepper
        outcome = flatten(td["next"])
        carried = {p: value for p, value in outcome.items() if p not in stepper.flat.outcome}
        root = next_root(stepper, outcome, carried, stepper.native)
        stepper.current[IS_INIT] = root[IS_INIT].clone()
        stepper.poll_faults()
        root = {path: value.clone() for path, value in root.items()}
        return td, build(root, self.batch_size, groups_of(td["next"]), self.device)

    def rollout(
        self, max_steps: int, policy: Policy | None = None, break_when_any_done: bool = True
    ) -> TensorDict:
        """Reset, then gather `[*batch, time]` transitions, with random actions if no policy."""
        steps = whole("max_steps", max_steps)
        return Runner(self._stepper, self.reset, policy).run(steps, break_when_any_done)

    def rand_action(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Write random actions into `td`, or into a new TensorDict. They honour action masks."""
        stepper = self._stepper
        root = {**stepper.current, **({} if td is None else flatten(td))}
        drawn = {path: values[0] for path, values in stepper.random.draw(1, self.device).items()}
        actions = stepper.build(stepper.random.legal(drawn, root))
        return actions if td is None else td.update(actions)

    def fake_tensordict(self) -> TensorDict:
        """A transition of zeros, with the keys, shapes and dtypes of a real one."""
        flat = self.specs.flat
        outcome = {("next", *path): spec for path, spec in flat.outcome.items()}
        specs = {**flat.root, **flat.actions, **outcome}
        return self._stepper.build(
            {path: spec.zero(self.batch_size, device=self.device) for path, spec in specs.items()}
        )

    def set_seed(self, seed: int) -> None:
        """Seed the episodes from the next reset on, and the random actions."""
        seed = check_seed(seed)
        self.rng.manual_seed(stream_seed(seed, 0))
        self._stepper.random.rng.manual_seed(stream_seed(seed, 1))

    def close(self) -> None:
        """Release simulators and workers. Calling it again does nothing."""
        status = self._stepper.status
        status.closed, status.driver = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def to(self, device: torch.device | str) -> Self:  # type: ignore[override]
        """Move the env's state and outputs to `device`. Simulators stay where they are."""
        device = torch.empty(0, device=device).device
        for part in self.modules():
            if isinstance(part, Stateful):
                move(part, device)
            if isinstance(part, EnvBase):
                stepper_of(part).move(device)
        return super().to(device)

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), **self._stepper.state_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._stepper.load_state_dict(state)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As for any module. From another number of envs, it takes what outlasts the episodes."""
        if why := self._other_batch(state_dict):
            return start_anew(self, state_dict, why)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _other_batch(self, state: Mapping[str, Any]) -> str | None:
        saved = saved_batch(state, self.specs)
        return None if saved in (None, self.batch_size) else other_batch(saved, self.batch_size)

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raise if `load_state_dict(state)` would, and change nothing.

        Simulators only look at their part, since what is done to them cannot be undone. Weights,
        transforms and a `set_extra_state` of your own are loaded on trial, and put back.
        """
        if self._other_batch(state):
            check_lasting(self, state)
            return
        looked_at, statuses = set(), []
        for name, part in self.named_modules(remove_duplicate=False):
            if isinstance(part, EnvBase):
                stepper, extra = stepper_of(part), state.get(extra_state_key(name))
                statuses.append((stepper.status, stepper.status.driver, stepper.status.lost))
                if not stepper.saves_itself and isinstance(extra, dict) and "now" in extra:
                    check_saved_shapes(part, extra["state"])
                    stepper.check_state(extra)
                    looked_at.add(extra_state_key(name))
        try:
            try_load(self, state, looked_at)
        finally:
            for status, driver, lost in statuses:
                status.driver, status.lost = driver, lost

    def lost_episodes(self) -> list[int] | None:
        """As `Collector.lost_episodes`. An env does not know the ids."""
        return [] if self._stepper.status.lost else None

    def extra_repr(self) -> str:
        return f"batch_size={tuple(self.batch_size)}"

    def _use(self, *, started: bool = True) -> Stepper:
        """The stepper, if the env can be used. A runner can then no longer go on with it."""
        stepper, status = self._stepper, self._stepper.status
        if status.closed:
            raise RuntimeError(f"This {type(self).__name__} is closed.")
        if started and not stepper.started:
            why = f" Its episodes were not restored: {status.lost}." if status.lost else ""
            raise RuntimeError(f"Reset all of this {type(self).__name__} before you step it.{why}")
        status.driver = None
        return stepper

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


def other_batch(saved: Any, own: Any) -> str:
    """Why episodes cannot go on in another number of envs."""
    return f"the saved envs had the batch size {tuple(saved)}, and these have {tuple(own)}"


def check_lasting(env: EnvBase, state: Mapping[str, Any]) -> None:
    """Raise if `start_anew` would, and change nothing."""
    try_load(env, fitted_state(env, state), episode_keys(env))


def start_anew(env: EnvBase, state: Mapping[str, Any], why: str) -> Any:
    """Load what outlasts the episodes in `state`, and give up the running ones."""
    check_lasting(env, state)
    result = nn.Module.load_state_dict(env, fitted_state(env, state), strict=False)
    result.missing_keys.clear()
    status = stepper_of(env).status
    status.driver, status.lost = None, why
    return result


def check_is_env(env: object) -> None:
    """Refuse anything but an rlkit env."""
    if not isinstance(env, EnvBase):
        raise TypeError(
            f"Expected an rlkit env, not a {type(env).__name__}. Wrap a Gymnasium env in GymEnv, "
            "and a Simulator in SimulatorEnv."
        )


def stepper_of(env: EnvBase) -> Stepper:
    """The machinery of an env. It is no public attribute, since those are its author's to name."""
    check_is_env(env)
    return vars(env)["_stepper"]


def attribute_of(env: EnvBase, name: str) -> Any:
    """The attribute `name` of an env, or of whatever it wraps."""
    while not hasattr(env, name) and isinstance(getattr(env, "base_env", None), EnvBase):
        env = env.get_submodule("base_env")  # type: ignore[assignment]
    return getattr(env, name) if hasattr(env, name) else stepper_of(env).attribute(name)


@contextmanager
def scoring(root: object) -> Iterator[None]:
    """Put an env or a policy in evaluation mode, and afterwards each part back as it was."""
    root = getattr(root, "__self__", root)  # A module's method may be the policy.
    modes = [(p, p.training) for p in root.modules()] if isinstance(root, nn.Module) else []

    def switch(on: bool) -> None:
        for part, mode in modes:
            if mode:
                part.training = not on
            if isinstance(part, VecNorm):  # A scale that drifts would make scores incomparable.
                part.scales_rewards = not on
            elif isinstance(part, EnvBase):
                stepper_of(part).scoring(on)

    try:
        switch(True)
        yield
    finally:
        switch(False)


def _unkeyed(name: str, spec: Composite) -> Spec | Composite:
    return spec[name] if list(spec.leaves()) == [(name,)] else spec
