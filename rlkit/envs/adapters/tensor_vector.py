"""Simulators that take and give batched tensors, such as Isaac Lab, ManiSkill and Brax."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlkit._keys import ASIDE, KeyPath, show, to_paths
from rlkit._numbers import whole
from rlkit._tensordicts import Leaves, build, flatten
from rlkit.envs.adapters.batched import BatchedStepper, Driver
from rlkit.envs.adapters.codec import OBSERVED, REWARD, TAKEN, observation_codec
from rlkit.envs.base import EnvBase
from rlkit.envs.contract import wrong_shape
from rlkit.envs.layout import TERMINATED, TRUNCATED, EnvSpecs
from rlkit.envs.seeds import stream_seed
from rlkit.specs import Binary, Bounded, Composite, Spec, Unbounded, from_gymnasium

ACTION: KeyPath = ("action",)


class TensorVectorEnv(EnvBase):
    """A simulator that steps all its envs as tensors, which it may reuse.

    Its `reset()` gives the observations, alone or with an info. Its `step(actions)` gives
    observations, rewards, terminated, truncated and an info, or one `done` for the two flags.
    Observations are a tensor or a mapping of them, whose entries keep their keys.

    Args:
        num_envs: Use only the first so many of the simulator's envs.
        autoreset: Whether `step` resets the envs that end. By default, what the simulator's
            `metadata["autoreset_mode"]` says.
        final_key: The entry of the info that then holds their last observations.
        time_limit: The step on which episodes time out. Where final observations are lost, episodes
            are truncated one step before, and without `reset_rows` all of them at once.
        reset_rows: Takes a tensor of indices, resets those envs, and returns what `reset` does.
        timeout_key: With one `done`, the entry of the info that marks time-outs. None says that
            every end is a termination.
        observation_keys: The entries of the observations to keep. By default, all.
        action_spec: A spec or a Gymnasium space, for one env. By default, `single_action_space`.
        shared: The simulator can be made only once, so several envs take turns at it. It is never
            closed.

    >>> class Counter:
    ...     x = torch.zeros(8, 1)
    ...     def reset(self, rows=slice(None)):
    ...         self.x[rows] = 0
    ...         return self.x
    ...     def step(self, action):
    ...         self.x += 1
    ...         return self.x, action.sum(1), self.x > 1, self.x < 0, {}
    >>> counter, spec = Counter(), Bounded(-1.0, 1.0, 2)
    >>> env = TensorVectorEnv(counter, autoreset=False, reset_rows=counter.reset, action_spec=spec)
    >>> env.rollout(4, break_when_any_done=False)["next", "observation"][0, :, 0]
    tensor([1., 2., 1., 2.])
    """

    def __init__(
        self,
        simulator: Any,
        num_envs: int | None = None,
        *,
        autoreset: bool | None = None,
        final_key: str | None = None,
        time_limit: int | None = None,
        reset_rows: Callable[[Tensor], Any] | None = None,
        timeout_key: str | None = "time_outs",
        observation_keys: Iterable[str] | None = None,
        action_spec: Any = None,
        shared: bool = False,
    ) -> None:
        driver = VectorDriver(simulator, reset_rows, timeout_key)
        driver.autoreset = _declared_mode(simulator) if autoreset is None else autoreset
        driver.final_key, driver.shared = final_key, shared
        driver.time_limit = None if time_limit is None else whole("time_limit", time_limit, 2)
        if not driver.autoreset and (final_key or not reset_rows):
            raise ValueError(
                "autoreset=False takes no final_key, but a function that resets some envs, such as "
                f"reset_rows=lambda rows: simulator.reset(env_ids=rows). If {driver.name}.step "
                "itself resets the envs that end, pass autoreset=True instead."
            )
        driver.describe(num_envs, observation_keys, _action_spec(simulator, action_spec))
        self._drive(driver)

    def _drive(self, driver: Driver) -> None:
        self._setup(BatchedStepper(driver))
        self._driver, self.time_limit = driver, driver.time_limit

    @property
    def simulator(self) -> Any:
        """The simulator inside."""
        return self._driver.simulator

    def set_seed(self, seed: int) -> None:
        super().set_seed(seed)
        self._driver.seed(stream_seed(seed, 2) >> 1 if seed >= 2**31 else int(seed))

    def close(self) -> None:
        if not (self._stepper.status.closed or self._driver.shared):
            getattr(self.simulator, "close", lambda: None)()
        super().close()

    def extra_repr(self) -> str:
        return f"{self._driver.name}, {super().extra_repr()}"


class VectorDriver(Driver):
    """Reads what such a simulator returns.

    Attributes:
        size: The simulator's own number of envs, which may be more than `num_envs`.
        sources: For the key of each observation, its key in what the simulator returns.
    """

    def __init__(
        self, simulator: Any, reset_rows: Callable[[Tensor], Any] | None, timeout_key: str | None
    ) -> None:
        if isinstance(simulator, type) or not hasattr(simulator, "step"):
            raise TypeError(f"Expected a simulator with reset() and step(), not {simulator!r}.")
        self.simulator, self.name = simulator, _name(simulator)
        self.reset_some, self.resets_rows = reset_rows, reset_rows is not None
        self.timeout_key = timeout_key

    def describe(self, num_envs: int | None, keys: Iterable[str] | None, action: Any) -> None:
        """Find the specs, the device and the batch, which costs one reset."""
        found = _leaves(_without_info(self.simulator.reset()))
        wanted = [] if keys is None else to_paths(keys)
        for key in wanted:
            if not any(path[: len(key)] == key for path in found):
                raise KeyError(f"{self.name} observes no {show(key)}, but {show(*found)}.")
        self.sources = {
            (OBSERVED + path[0], *path[1:]) if path[0] in (*TAKEN, ASIDE) else path: path
            for path in found
            if keys is None or any(path[: len(key)] == key for key in wanted)
        }
        values = {path: self._tensor(found[source], path) for path, source in self.sources.items()}
        if len(sizes := {value.shape[:1] for value in values.values()}) != 1 or () in sizes:
            shapes = {show(path): tuple(value.shape) for path, value in values.items()}
            raise ValueError(
                f"The observations of {self.name} must each have a row for every env, but their "
                f"shapes are {shapes}. Choose some with observation_keys."
            )
        first = next(iter(values.values()))
        self.size, self.device = len(first), first.device
        self.num_envs = self.size if num_envs is None else whole("num_envs", num_envs)
        if self.num_envs > self.size:
            raise ValueError(f"{self.name} has {self.size} envs, but {num_envs} were asked for.")
        declared = _declared_specs(self.simulator)
        observed = {path: _spec_of(value, declared.get(path)) for path, value in values.items()}
        self.specs = EnvSpecs.of(Composite(observed), Composite(action=action))
        for path, spec in (self.specs.flat.observed | self.specs.flat.actions).items():
            if torch.as_tensor(getattr(spec, "start", 0)).any():
                raise ValueError(f"{show(path)} of {self.name} is {spec}. Let it start at 0.")

    def seed(self, seed: int) -> None:
        self.pending_seed = seed

    def reset(self, options: Any = None) -> Leaves:
        simulator, given = self.simulator, {} if options is None else {"options": options}
        seed, self.pending_seed = self.pending_seed, None
        if seed is not None and "seed" in inspect.signature(simulator.reset).parameters:
            given["seed"] = seed
        elif seed is not None and callable(getattr(simulator, "seed", None)):
            simulator.seed(seed)
        return self._observed(_without_info(simulator.reset(**given)))

    def reset_rows(self, rows: Tensor) -> Leaves:
        assert self.reset_some is not None
        if (result := self.reset_some(rows)) is None:
            raise TypeError(f"reset_rows must return the observations of all envs of {self.name}.")
        return self._observed(_without_info(result))

    def step(self, actions: Leaves) -> tuple[Leaves, Leaves | None]:
        if self.num_envs < self.size:  # The envs that are not used copy the actions of the others.
            rows = torch.arange(self.size, device=self.device) % self.num_envs
            actions = {path: value[rows] for path, value in actions.items()}
        action: Any = actions.get(ACTION)
        if action is None:
            action = build(actions, torch.Size([self.size]), {})["action"].to_dict()
        try:
            results = self.simulator.step(action)
        except Exception as error:
            shapes = ", ".join(str(tuple(value.shape)) for value in actions.values())
            error.add_note(
                f"It happened in {self.name}.step, on actions of shape {shapes}: for each env, "
                "one of action_spec."
            )
            raise
        if not isinstance(results, tuple | list) or len(results) not in (4, 5):
            raise TypeError(
                f"{self.name}.step must return observations, rewards, terminated, truncated and "
                f"an info, or one done for the two flags, but returned {results!r:.80}."
            )
        observations, reward, *flags, info = results
        outcome = self._observed(observations) | {REWARD: self._fitted(reward, REWARD)}
        if len(flags) == 2:
            outcome[TERMINATED] = self._fitted(flags[0], TERMINATED)
            outcome[TRUNCATED] = self._fitted(flags[1], TRUNCATED)
        else:
            done = self._fitted(flags[0], TERMINATED)
            late = self._timed_out(info) if self.timeout_key else torch.zeros_like(done)
            outcome[TERMINATED], outcome[TRUNCATED] = done & ~late, done & late
        final = info.get(self.final_key) if self.final_key else None
        if self.final_key and final is None:
            self.info_keys = tuple(info)
        if final is observations:
            raise ValueError(
                f"info[{self.final_key!r}] is what {self.name}.step returns as its observations, "
                "which follow the resets. If no entry has those from before, leave final_key out "
                "and give time_limit=."
            )
        return outcome, None if final is None else self._observed(final, copy=False)

    def _timed_out(self, info: Any) -> Tensor:
        if self.timeout_key not in info:
            raise KeyError(
                f"{self.name}.step gives one done flag, and its info has no {self.timeout_key!r} "
                f"to tell time-outs from terminations, only {list(info)}. Name the entry as "
                "timeout_key=, or pass timeout_key=None if every end is a termination."
            )
        return self._fitted(info[self.timeout_key], TRUNCATED)

    def _observed(self, observations: Any, copy: bool = True) -> Leaves:
        found = _leaves(observations)
        return {p: self._fitted(found.get(source), p, copy) for p, source in self.sources.items()}

    def _fitted(self, value: Any, path: KeyPath, copy: bool = True) -> Tensor:
        """The rows in use, with the dtype of their spec. Rewards and flags may be flat."""
        value, spec = self._tensor(value, path), self.specs.flat.outcome[path]
        if value.ndim == 1 and spec.shape == (1,):
            value = value.unsqueeze(-1)
        if value.shape != (self.size, *spec.shape):
            raise wrong_shape(self.name, path, value.shape, (self.size, *spec.shape))
        value = value.detach()[: self.num_envs]
        return value.to(self.device, spec.dtype, copy=copy, memory_format=torch.contiguous_format)

    def _tensor(self, value: Any, path: KeyPath) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{show(path)} from {self.name} must be a tensor, but is a "
                f"{type(value).__name__}. Convert it in a wrapper, or for a simulator in NumPy "
                "use GymEnv or Simulator."
            )
        return value


def _name(simulator: Any) -> str:
    return type(getattr(simulator, "unwrapped", simulator)).__name__


def _without_info(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _leaves(observations: Any) -> Leaves:
    if isinstance(observations, Mapping | TensorDictBase):
        return flatten(observations)
    return {("observation",): observations}


def _declared_mode(simulator: Any) -> bool:
    """Whether it resets within a step, by Gymnasium's convention."""
    mode = (getattr(simulator, "metadata", None) or {}).get("autoreset_mode")
    mode = getattr(mode, "value", mode)
    if mode not in ("SameStep", "Disabled"):
        found = f"Its autoreset_mode, {mode}, is not supported. " if mode else ""
        raise ValueError(
            f"How does {_name(simulator)} reset? {found}Pass autoreset=True if its step resets "
            "the envs that end, or autoreset=False and reset_rows= if it waits to be asked."
        )
    return bool(mode == "SameStep")


def _action_spec(simulator: Any, given: Any) -> Spec | Composite:
    from gymnasium import Space

    space = getattr(simulator, "single_action_space", None) if given is None else given
    if isinstance(space, Space):
        space = from_gymnasium(space, float_dtype=torch.float32)
    if not isinstance(space, Spec | Composite):
        raise TypeError(
            f"The action of one env of {_name(simulator)} is unknown. Give it as a spec or a "
            "Gymnasium space, as in action_spec=Bounded(-1.0, 1.0, 12)."
        )
    return space


def _declared_specs(simulator: Any) -> dict[KeyPath, Spec]:
    from gymnasium import Space

    space = getattr(simulator, "single_observation_space", None)
    if not isinstance(space, Space):
        return {}
    return observation_codec(space, torch.float32, _name(simulator)).spec.leaves()


def _spec_of(value: Tensor, declared: Spec | None) -> Spec:
    """The spec of one row. A space only tells what whole numbers stand for: many are inexact."""
    shape = value.shape[1:]
    if value.is_floating_point():
        return Unbounded(shape)
    if declared is not None and declared.shape == shape and not declared.dtype.is_floating_point:
        return declared
    if value.dtype == torch.uint8:
        return Bounded(0, 255, shape, torch.uint8)
    return Binary(shape) if value.dtype == torch.bool else Unbounded(shape, torch.int64)
