"""One Gymnasium env, behind the array protocol."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkit._extras import missing
from rlkit.envs.adapters.codec import Codec, leaf_spaces, observation_codec, put
from rlkit.envs.adapters.costs import Cost, Costs
from rlkit.envs.adapters.infos import InfoKeys, Infos, Metrics
from rlkit.envs.adapters.layers import Layer, layers_of
from rlkit.envs.adapters.masks import (
    MaskReader,
    check_mask_size,
    declares_mask,
    late_mask,
    mask_width,
    shows_mask,
)
from rlkit.envs.adapters.tape import Tape
from rlkit.envs.contract import at_step
from rlkit.envs.layout import TERMINATED, TRUNCATED, EnvSpecs, Foreign
from rlkit.envs.simulator import Arrays, Mask, Simulator
from rlkit.specs import Binary, Bounded, Composite
from rlkit.specs.choices import MASK, Choices, choice_counts

REWARD, PIXELS = ("reward",), ("pixels",)


class Reading(NamedTuple):
    """The options of `GymEnv` that say what is read from the env."""

    info_keys: InfoKeys
    info_metrics: Iterable[str]
    from_pixels: bool
    cost: Cost
    masks: bool
    float_dtype: torch.dtype


class GymSimulator(Simulator):
    """One Gymnasium env."""

    batch_size: tuple[int, ...] = ()

    def __init__(self, env: Any, reading: Reading) -> None:
        self.env, self.from_pixels, dtype = env, reading.from_pixels, reading.float_dtype
        self.name = getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        self.pending_seed: Any = None
        self.tape = Tape(self.name, self._layers(), self._find, int(np.prod(self.batch_size)))
        observation_space, action_space = map(self._space, ("observation_space", "action_space"))
        self.action = Codec(action_space, ("action",), dtype, self.name)
        self.infos = Infos(reading.info_keys, self.name)
        self.metrics = Metrics(reading.info_metrics, self.name)
        self.costs = Costs(reading.cost, self.name)

        width = mask_width(self.action.spec) if reading.masks else 0
        named = declares_mask(observation_space) or MASK in self.infos.paths
        self.mask = self._find_mask(observation_space, width) if width and not named else None
        self.expects_no_mask = bool(width) and not named and self.mask is None
        self.observation = observation_codec(
            observation_space,
            dtype,
            self.name,
            ["cost"] if self.costs else [],
            [(MASK,)] if self.mask else [],
        )
        is_one_array = ("observation",) in [r[0] for r in self.observation.routes if not r[1]]
        self.unwraps = bool(self.mask) and is_one_array
        observed = self._observed(dtype)
        if width and MASK in observed:
            check_mask_size(observed[MASK].shape.numel(), width, action_space, self.name)
        specs = EnvSpecs(
            observed,
            self.action.spec,
            self.costs.rewards(dtype),
            foreign=Foreign(action_space, found_mask=bool(self.mask)),
        )
        super().__init__(specs, self.batch_size, self.name)
        stock = (x.part for x in self.tape.layers if x.name == "TimeLimit" and x.fields)
        self.time_limit = min((each._max_episode_steps for each in stock), default=None)  # noqa: SLF001

    def _layers(self) -> list[Layer]:
        return layers_of(self.env)

    def _space(self, name: str) -> Any:
        space = getattr(self.env, f"single_{name}" if self.batch_size else name, None)
        if not hasattr(space, "sample"):
            raise TypeError(
                f"{self.name} has no {name}. Set it to a space of gymnasium.spaces in __init__."
            )
        return space

    def _find_mask(self, observation_space: Any, width: int) -> MaskReader | None:
        """Where the env gives a mask that is not one array of its observation space."""
        method = self._mask_method()
        nested = any(indices[:1] == (MASK,) for indices in leaf_spaces(observation_space))
        if not (nested or method or shows_mask(*self._glance())):
            return None
        return MaskReader(self.action.space, width, self.name, method)

    def _mask_method(self) -> Any:
        if not self.env.has_wrapper_attr("action_masks"):
            return None
        found = self._find("action_masks")
        return found if callable(found) else lambda: self._find("action_masks")

    def _glance(self) -> tuple[Any, Any]:
        """The result of a reset that leaves the env's random stream where it was."""
        base = self.env.unwrapped
        if type(base).__module__.startswith(("gymnasium.envs.classic_control.", "ale_py.")):
            return None, None  # They have no mask.
        before = copy.deepcopy(vars(base).get("_np_random"))
        result = self._reset_env(None)
        if before is not None:
            base.np_random.bit_generator.state = before.bit_generator.state
        return result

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
        if self.mask:
            observed = observed.set(MASK, Binary(self.mask.width))
        return self.metrics.extend(observed)

    def _trial_action(self, observation: Any, info: Any) -> Any:
        """An action for the step that shows what `info` holds. It is legal, if there is a mask."""
        leaves, batch = self.action.spec.leaves(), torch.Size(self.batch_size)
        actions = {path: spec.project(spec.zero(batch)) for path, spec in leaves.items()}
        discrete = {path: spec for path, spec in leaves.items() if choice_counts(spec)}
        if discrete and (self.mask or shows_mask(observation, info)):
            choices = Choices((MASK,), discrete, ())
            reader = self.mask or MaskReader(self.action.space, choices.width, self.name, None)
            legal = torch.tensor(self._read_mask(reader, observation, info, False))
            actions |= choices.best(legal.float(), batch)
        return self.action.reader({path: value.numpy() for path, value in actions.items()})()

    def _read_mask(self, reader: MaskReader, observation: Any, info: Any, ended: Any) -> Any:
        return reader.read(observation, info, ended=ended)

    def bind(self, arrays: Arrays) -> None:
        super().bind(arrays)
        self.read_action = self.action.reader(arrays)
        self.tape.bind(
            [arrays[path] for path in self.specs.flat.actions],
            [arrays[path] for path in self.observation.spec.leaves()],
        )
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
        self.tape.reset(self.pending_seed, options)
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
        self.tape.step()
        try:
            result = self.env.step(self.read_action())
            if len(result) != 5 or self.costs.source:
                result = self.costs.take(self.arrays, result)
            observation, reward, terminated, truncated, info = result
            if isinstance(reward, float | int):
                self.reward[()] = reward
            else:
                put(self.reward, reward, self.name, REWARD)
            self.terminated[()] = terminated = bool(terminated)
            self.truncated[()] = truncated = bool(truncated)
            self.observe(observation, info, terminated or truncated)
        except Exception as error:
            error.add_note(f"It happened in {self.name}{at_step(self.tape.steps)}.")
            self.costs.explain(error)
            raise

    def observe(self, observation: Any, info: Any, ended: Any) -> None:
        """Write everything that is observed."""
        if self.mask is not None:
            self.arrays[MASK,][...] = self._read_mask(self.mask, observation, info, ended)
            # As in PettingZoo, the space may describe only the "observation" beside the mask.
            if self.unwraps and shows_mask(observation):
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
        import gymnasium

        try:
            return np.asarray(self.env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing(
                f"Rendering {self.name}", "gymnasium[classic-control]", "video"
            ) from error

    def seed(self, seed: int) -> None:
        self.pending_seed = seed

    def episode_step(self, row: tuple[int, ...]) -> int | None:
        return self.tape.steps

    def attribute(self, name: str) -> Any:
        found = self._find(name)
        return self.tape.setter(name) if name.startswith("set") and callable(found) else found

    def _find(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def state_dict(self) -> dict[str, Any]:
        return self.tape.state_dict(self.pending_seed)

    def check_state(self, state: Any) -> None:
        self.tape.check_state(state)

    def load_state_dict(self, state: Any) -> str | None:
        def reset(seed: Any, options: Any, mask: Mask) -> None:
            self.pending_seed = seed
            self.reset(mask, options)

        from_pixels, self.from_pixels = self.from_pixels, False  # The last frame was saved.
        try:
            lost, self.pending_seed = self.tape.load_state_dict(state, reset, self.step)
        finally:
            self.from_pixels = from_pixels
        return lost

    def close(self) -> None:
        self.env.close()
