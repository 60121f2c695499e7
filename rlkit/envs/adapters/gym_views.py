"""The Gymnasium envs that `as_gymnasium` returns."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase

from rlkit._devices import numpy_dtype
from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves, flatten
from rlkit.envs.adapters.codec import Codec
from rlkit.envs.base import EnvBase, attribute_of, stepper_of
from rlkit.envs.layout import COST, DONE, TERMINATED, TRUNCATED
from rlkit.specs import Composite, OneHot, to_gymnasium


class _Translator:
    """Converts between an env's TensorDicts and values of its Gymnasium spaces."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self.observed = env, env.specs.observation.leaves()
        self.observation = _codec("observation", env.specs.observation)
        self.action = _codec("action", env.specs.action)

    def observe(self, leaves: Mapping[KeyPath, torch.Tensor]) -> Any:
        """The observation among `leaves`, which may be of a batch."""
        arrays = {
            path: leaves[path].byte().argmax(-1) if isinstance(spec, OneHot) else leaves[path]
            for path, spec in self.observed.items()
        }
        return self.observation.reader({p: v.numpy(force=True) for p, v in arrays.items()})()

    def actions(self, action: Any) -> TensorDictBase:
        """An action of the space, or a batch of them, as the env takes it."""
        env = self.env
        arrays = {
            path: np.zeros(env.batch_size + spec.shape, numpy_dtype(spec.dtype))
            for path, spec in self.action.spec.leaves().items()
        }
        self.action.write(arrays, action)
        leaves = {path: torch.from_numpy(array).to(env.device) for path, array in arrays.items()}
        for path, spec in env.specs.flat.actions.items():
            if isinstance(spec, OneHot):
                leaves[path] = spec.encode(leaves[path].unsqueeze(-1))
        return stepper_of(env).build(leaves)

    def results(self, outcome: Leaves) -> list[Any]:
        """The reward, terminated and truncated, each of shape `[*batch]`."""
        paths = (*self.env.specs.reward.leaves().keys() - {COST}, TERMINATED, TRUNCATED)
        return [outcome[path].reshape(self.env.batch_size).numpy(force=True) for path in paths]

    def info(self, outcome: Leaves) -> dict[str, Any]:
        """The cost, if there is one."""
        if COST not in self.env.specs.reward:
            return {}
        return {"cost": outcome[COST].squeeze(-1).numpy(force=True)[()]}

    def rendering(self) -> tuple[str | None, dict[str, Any]]:
        """The `render_mode` of what is inside the env, if it has one, and the metadata for it."""
        mode, metadata = (self._setting(name) for name in ("render_mode", "metadata"))
        rate = {"render_fps": metadata["render_fps"]} if "render_fps" in (metadata or ()) else {}
        return mode, {"render_modes": [mode], **rate} if mode else {"render_modes": []}

    def _setting(self, name: str) -> Any:
        try:
            found = attribute_of(self.env, name)
            return found()[0] if callable(found) else found  # A container asks its members.
        except AttributeError:
            return None

    def render(self, mode: str | None) -> Any:
        """What the simulator renders."""
        if mode is None:
            raise ValueError(
                'The env has no render_mode. Make it as in GymEnv(id, render_mode="rgb_array"), or '
                "give your own env that attribute and a method render()."
            )
        return attribute_of(self.env, "render")()


def _codec(name: str, specs: Composite) -> Codec:
    root = (name,) if list(specs) == [name] else ()
    return Codec(to_gymnasium(specs[root]), root, torch.float64, "the caller")


class GymView(gymnasium.Env[Any, Any]):
    """One env. `rlkit_env` is the env inside."""

    def __init__(self, env: EnvBase) -> None:
        self.rlkit_env, self._translator = env, _Translator(env)
        self.observation_space = self._translator.observation.space
        self.action_space = self._translator.action.space
        self.render_mode, self.metadata = self._translator.rendering()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._translator.observe(
            flatten(self.rlkit_env.reset(None, seed, options or None))
        ), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        translator = self._translator
        outcome = flatten(self.rlkit_env.step(translator.actions(action))["next"])
        reward, terminated, truncated = translator.results(outcome)
        info = translator.info(outcome)
        return translator.observe(outcome), float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return self._translator.render(self.render_mode)

    def state_dict(self) -> dict[str, Any]:
        """The state of the env inside."""
        return dict(self.rlkit_env.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. It raises if the episode cannot go on."""
        self.rlkit_env.load_state_dict(state)
        if lost := stepper_of(self.rlkit_env).status.lost:
            raise RuntimeError(lost)

    def close(self) -> None:
        self.rlkit_env.close()


class VectorView(VectorEnv[Any, Any, Any]):
    """A batch of envs. The last observation of an episode is in `info["final_obs"]`."""

    def __init__(self, env: EnvBase) -> None:
        self.rlkit_env, self._translator = env, _Translator(env)
        self.num_envs = env.batch_size[0]
        self.render_mode, self.metadata = self._translator.rendering()
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        self.single_observation_space = self._translator.observation.space
        self.single_action_space = self._translator.action.space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        td = self.rlkit_env.reset(options.pop("reset_mask", None), seed, options or None)
        super().reset(seed=seed)
        return self._translator.observe(flatten(td)), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        translator = self._translator
        td, root = self.rlkit_env.step_and_maybe_reset(translator.actions(actions))
        outcome = flatten(td["next"])
        info = translator.info(outcome)
        done = outcome[DONE].squeeze(-1).numpy(force=True)
        if done.any():
            final = np.full(self.num_envs, None, object)
            for row in np.flatnonzero(done):
                final[row] = translator.observe({p: value[row] for p, value in outcome.items()})
            info = {**info, "final_obs": final, "final_info": info}
            info |= {"_final_obs": done, "_final_info": done}
        reward, terminated, truncated = translator.results(outcome)
        return translator.observe(flatten(root)), reward, terminated, truncated, info

    def render(self) -> tuple[Any, ...]:
        return tuple(self._translator.render(self.render_mode))

    def close_extras(self, **options: Any) -> None:
        self.rlkit_env.close()
