"""One Gymnasium env, behind the array protocol."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rlkit._extras import missing
from rlkit.envs.adapters.codec import REWARD, Codec, leaf_spaces, observation_codec, put
from rlkit.envs.adapters.infos import Cost, Costs, InfoKeys, Infos, Metrics
from rlkit.envs.adapters.layers import Layer, layers_of
from rlkit.envs.adapters.masks import MaskReader, declares_mask, late_mask, mask_width, shows_mask
from rlkit.envs.adapters.tape import TapedSimulator
from rlkit.envs.contract import at_step
from rlkit.envs.layout import TERMINATED, TRUNCATED, EnvSpecs, Foreign
from rlkit.envs.simulator import Arrays, Mask
from rlkit.specs import Binary, Bounded, Composite
from rlkit.specs.choices import MASK, Choices, choice_counts

PIXELS = ("pixels",)


class Reading(NamedTuple):
    """The options of `GymEnv` that say what is read from the env."""

    info_keys: InfoKeys
    info_metrics: Iterable[str]
    from_pixels: bool
    cost: Cost
    masks: bool
    float_dtype: torch.dtype


class GymSimulator(TapedSimulator):
    """One Gymnasium env."""

    batch_size: tuple[int, ...] = ()

    def __init__(self, env: Any, reading: Reading) -> None:
        self.env, self.from_pixels, dtype = env, reading.from_pixels, reading.float_dtype
        self.name = name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        observation_space, action_space = map(self._space, ("observation_space", "action_space"))
        self.action = Codec(action_space, ("action",), dtype, name)
        self.infos = Infos(reading.info_keys, name)
        self.metrics = Metrics(reading.info_metrics, name)
        self.costs = Costs(reading.cost, name)

        self.mask = MaskReader(action_space, mask_width(self.action.spec), name)
        wants_mask = reading.masks and self.mask.width > 0
        # A mask that the space or `info_keys` lists is an observation like any other.
        seeks = wants_mask and not (declares_mask(observation_space) or MASK in self.infos.paths)
        self.asks_for_mask = seeks and self._has_action_masks()
        self.found_mask = self.asks_for_mask or (seeks and self._gives_mask(observation_space))
        self.expects_no_mask = seeks and not self.found_mask

        taken, skipped = ["cost"] if self.costs else [], [(MASK,)] if self.found_mask else []
        self.observation = observation_codec(observation_space, dtype, name, taken, skipped)
        observed = self._observed(dtype)
        if wants_mask and MASK in observed:
            self.mask.check_size(observed[MASK].shape.numel())
        foreign = Foreign(action_space, found_mask=self.found_mask, from_info=self.infos.names)
        specs = EnvSpecs(observed, self.action.spec, self.costs.rewards(dtype), foreign=foreign)
        super().__init__(specs, self._layers(), self.observation.spec.leaves())
        limits = [layer.part for layer in self.layers if type(layer.part) is TimeLimit]
        self.time_limit = min((each._max_episode_steps for each in limits), default=None)  # noqa: SLF001

    def _layers(self) -> list[Layer]:
        return layers_of(self.env)

    def _space(self, name: str) -> Any:
        space = getattr(self.env, f"single_{name}" if self.batch_size else name, None)
        if not hasattr(space, "sample"):
            raise TypeError(
                f"{self.name} has no {name}. Set it to a space of gymnasium.spaces in __init__."
            )
        return space

    def _has_action_masks(self) -> bool:
        return self.env.has_wrapper_attr("action_masks")

    def _action_masks(self) -> Any:
        found = self.find("action_masks")
        return found() if callable(found) else found

    def _gives_mask(self, observation_space: Any) -> bool:
        """Whether the observation has a nested mask, or a reset shows one."""
        base = self.env.unwrapped
        if any(indices[:1] == (MASK,) for indices in leaf_spaces(observation_space)):
            return True
        if type(base).__module__.startswith(("gymnasium.envs.classic_control.", "ale_py.")):
            return False
        before = copy.deepcopy(vars(base).get("_np_random"))
        result = self._reset_env(None)
        if before is not None:  # The env's random stream stays where it was.
            base.np_random.bit_generator.state = before.bit_generator.state
        return shows_mask(*result)

    def _observed(self, dtype: torch.dtype) -> Composite:
        observed = self.observation.spec
        if self.infos.paths or self.from_pixels:
            observation, first = self._reset_env(None)
            info = self.env.step(self._trial_action(observation, first))[-1]
            info = {**info, **info.get("final_info", {})}
            observed = self.infos.extend(observed, info, len(self.batch_size), dtype, first)
        if self.from_pixels:
            if self.env.render_mode != "rgb_array":
                raise ValueError(
                    f'from_pixels needs {self.name} made with render_mode="rgb_array".'
                )
            observed = observed.set(PIXELS, Bounded(0, 255, self.render().shape[-3:], torch.uint8))
        if self.found_mask:
            observed = observed.set(MASK, Binary(self.mask.width))
        return self.metrics.extend(observed)

    def _trial_action(self, observation: Any, info: Any) -> Any:
        """An action for the step that shows what `info` holds. It is legal, if there is a mask."""
        leaves, batch = self.action.spec.leaves(), torch.Size(self.batch_size)
        actions = {path: spec.project(spec.zero(batch)) for path, spec in leaves.items()}
        discrete = {path: spec for path, spec in leaves.items() if choice_counts(spec)}
        if discrete and (self.found_mask or shows_mask(observation, info)):
            legal = torch.tensor(self._read_mask(observation, info, False))
            actions |= Choices((MASK,), discrete, ()).best(legal.float(), batch)
        return self.action.reader({path: value.numpy() for path, value in actions.items()})()

    def _read_mask(self, observation: Any, info: Any, ended: Any) -> Any:
        if self.asks_for_mask and not shows_mask(observation):
            info = {MASK: self._action_masks()}
        return self.mask.read(observation, info, ended=ended)

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.read_action = self.action.reader(arrays)
        self.reward, self.terminated, self.truncated = (
            arrays[path][..., 0] for path in (REWARD, TERMINATED, TRUNCATED)
        )

    def _reset_env(self, seed: Any, options: Any = None) -> tuple[Any, Any]:
        result = self.env.reset(seed=seed, **({} if options is None else {"options": options}))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(
                f"A reset of {self.name} must return (observation, info), where info is a dict, "
                f"but returned {result!r:.80}."
            )
        return result

    def reset(self, mask: Mask, options: Any = None) -> None:
        self.record_reset(options)
        try:
            observation, info = self._reset_env(self.pending_seed, copy.copy(options))
            self.pending_seed = None
            self.observe(observation, info, False)
        except Exception as error:
            error.add_note(f"It happened in {self.name}{at_step(0)}.")
            if "keyword argument 'seed'" in str(error):
                error.add_note("Define reset(self, *, seed=None, options=None).")
            raise

    def step(self, mask: Mask) -> None:
        self.record_step()
        try:
            result = self.env.step(self.read_action())
            if len(result) != 5 or self.costs.source:
                result, sixth = self.costs.split(result)
                self.costs.write(self.arrays, sixth, result[-1])
            observation, reward, terminated, truncated, info = result
            if isinstance(reward, float | int):
                self.reward[()] = reward
            else:
                put(self.reward, reward, self.name, REWARD)
            self.terminated[()] = terminated = bool(terminated)
            self.truncated[()] = truncated = bool(truncated)
            self.observe(observation, info, terminated or truncated)
        except Exception as error:
            error.add_note(f"It happened in {self.name}{at_step(self.steps)}.")
            self.costs.explain(error)
            raise

    def observe(self, observation: Any, info: Any, ended: Any) -> None:
        """Write everything that is observed."""
        if self.found_mask:
            self.arrays[MASK,][...] = self._read_mask(observation, info, ended)
            # As in PettingZoo, the space may describe only the "observation" beside the mask.
            if self.observation.root and shows_mask(observation):
                observation = observation["observation"]
        elif self.expects_no_mask and info and MASK in info:
            raise late_mask(self.name)
        self.observation.write(self.arrays, observation)
        if self.infos.paths:
            self.infos.write(self.arrays, info)
            if self.infos.unseen and np.any(ended):
                self.infos.episode_ended(info)
        if self.metrics.paths:
            self._write_metrics(info)
            if self.metrics.unseen and ended is True:
                self.metrics.episode_ended(info)
        if self.from_pixels:
            put(self.arrays[PIXELS], self.render(), self.name, PIXELS)

    def _write_metrics(self, info: Any) -> None:
        self.metrics.write(self.arrays, info)

    def render(self) -> Any:
        """The current frame, or frames."""
        try:
            return np.asarray(self.env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing(
                f"Rendering {self.name}", "gymnasium[classic-control]", "video"
            ) from error

    def find(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def load_state_dict(self, state: Any) -> str | None:
        from_pixels, self.from_pixels = self.from_pixels, False  # The last frame was saved.
        try:
            return super().load_state_dict(state)
        finally:
            self.from_pixels = from_pixels


class CostInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Moves the cost of a step of six values to `info["cost"]`. It has no state."""

    def step(self, action: Any) -> Any:
        step: Any = self.env.step(action)
        if len(step) != 6:
            return step
        observation, reward, cost, terminated, truncated, info = step
        return observation, reward, terminated, truncated, {**info, "cost": cost}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def pass_cost_on(env: Any) -> Any:
    """A newly made `env`, in which a sixth value gets through wrappers that take only five."""
    wrapper, inner = None, env
    while type(inner) in (OrderEnforcing, PassiveEnvChecker, TimeLimit):
        wrapper, inner = inner, inner.env
    if wrapper is None:
        return CostInInfo(env)
    wrapper.env = CostInInfo(inner)
    return env
