"""Batches of transitions, one after another."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from rlkit._numbers import whole
from rlkit.collectors.loops import StepLoops
from rlkit.envs import EnvBase
from rlkit.envs.base import check_is_env
from rlkit.envs.checks import warn_about_declarations
from rlkit.envs.layout import IS_INIT
from rlkit.envs.runner import Policy, Runner
from rlkit.envs.state import is_spared
from rlkit.envs.transforms.inference import InferencePolicy
from rlkit.graphs import Graph
from rlkit.graphs.state import State


class Collector:
    """Iterates over batches of `[*envs, time]` transitions. Episodes run on across batches.

    The policy is used as it is, so every batch sees its latest weights, and it samples unless an
    interaction type is set. Without a policy, and for the first `init_random_frames`, actions are
    random. `total_frames` and `init_random_frames` round up, to whole batches and whole steps.
    `("collector", "traj_ids")` numbers the episodes. `compile=True` compiles the policy and the
    transforms, and a tensor-native env with them.

    >>> from rlkit.envs import GymEnv
    >>> collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=16, total_frames=32)
    >>> [batch.batch_size for batch in collector]
    [torch.Size([16]), torch.Size([16])]
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int | None = None,
        init_random_frames: int = 0,
        compile: bool | Literal["strict"] = False,
        cudagraph: bool = True,
    ) -> None:
        check_is_env(env)
        num_envs = env.batch_size.numel()
        frames_per_batch = whole("frames_per_batch", frames_per_batch)
        if frames_per_batch % num_envs:
            raise ValueError(
                f"frames_per_batch must be a multiple of the number of envs, {num_envs}, "
                f"but got {frames_per_batch}."
            )
        if total_frames is not None and total_frames < 0:
            raise ValueError(f"total_frames is {total_frames}. Pass None to collect without end.")
        self.env, self.policy = env, policy
        self.frames_per_batch, self.total_frames = frames_per_batch, total_frames
        self.init_random_frames = init_random_frames
        self.frames = 0
        """How many frames have been collected."""
        self._runner = runner = Runner(env, policy)
        self._traj_ids = torch.zeros(env.batch_size, dtype=torch.int64)
        self._trajs = 0
        around = env._around_source()
        stages: list[tuple[Any, str, list[object]]] = [
            (runner.act, "the collector's policy", [policy, *around]),
            (runner.observe, "the collector's transforms", around),
            (runner.whole_step, "the collector's step", [policy, env]),
        ]
        self._graphs = {
            stage.__name__: Graph(
                stage, watch=watch, name=name, compile=compile, cudagraph=cudagraph
            )
            for stage, name, watch in stages
            if compile and policy is not None
        }
        runner.stages.update(self._graphs)
        if self._graphs:
            warn_about_declarations(env)
            runner.shortcut = StepLoops(runner, self._graphs)

    @property
    def compiled(self) -> bool:
        """Whether the policy has run as compiled code, and nothing fell back to eager."""
        used = [graph for graph in self._graphs.values() if graph.compile_seconds]
        return bool(used) and all(graph.compiled for graph in used)

    @property
    def captured(self) -> bool:
        """Whether all of that code runs as CUDA graphs."""
        used = (graph for graph in self._graphs.values() if graph.compile_seconds)
        return self.compiled and all(graph.captured for graph in used)

    @property
    def compile_seconds(self) -> float:
        """The time spent on tracing, compiling and checking so far."""
        return sum(graph.compile_seconds for graph in self._graphs.values())

    def __iter__(self) -> Iterator[TensorDict]:
        while self.total_frames is None or self.frames < self.total_frames:
            yield self._collect()

    def __len__(self) -> int:
        if self.total_frames is None:
            raise TypeError("A collector without total_frames has no length.")
        return math.ceil(self.total_frames / self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def _collect(self) -> TensorDict:
        if not self.frames:
            self._check_device()
        if self.frames and not self._runner.in_control():
            what = "The env is not where the collector left it"
            why = "Something else used it, or a step failed"
            if self.env._lost and not self.env._started():
                what, why = (
                    "The saved episodes could not be restored",
                    f"The cause: {self.env._lost}",
                )
            warnings.warn(f"{what}, so new episodes start. {why}.", stacklevel=3)
        num_envs = self.env.batch_size.numel()
        steps = self.frames_per_batch // num_envs
        random_steps = max(0, math.ceil((self.init_random_frames - self.frames) / num_envs))
        try:
            with (
                set_interaction_type(interaction_type() or InteractionType.RANDOM),
                torch.no_grad(),
            ):
                leaves = self._runner.gather(steps, random_steps)
        except RuntimeError:
            self._check_device()
            raise
        self.frames += self.frames_per_batch
        leaves["collector", "traj_ids"] = self._number(leaves[IS_INIT])
        return self._runner.as_batch(leaves)

    def _warn_about_hidden_weights(self, loss: str) -> None:
        hidden = not isinstance(self.policy, nn.Module | None)
        if hidden and any(isinstance(t, nn.Parameter) for t in State([self.policy]).tensors):
            warnings.warn(
                f"The policy is a plain function, so the weights that it uses are not {loss}. "
                "Make it an nn.Module, such as a TensorDictModule.",
                stacklevel=3,
            )

    def _number(self, starts: Tensor) -> Tensor:
        """Give each episode the next free id, in the order in which they start."""
        # In NumPy, whose calls cost a fraction of torch's. That counts when a batch is one step.
        begins, running = starts.numpy(force=True)[..., 0], self._traj_ids.numpy(force=True)
        ids = running[..., None].repeat(begins.shape[-1], -1)
        if count := np.count_nonzero(begins):
            np.moveaxis(ids, -1, 0)[np.moveaxis(begins, -1, 0)] = np.arange(count) + self._trajs
            np.maximum.accumulate(ids, -1, out=ids)
            self._traj_ids, self._trajs = torch.tensor(ids[..., -1]), self._trajs + int(count)
        return torch.from_numpy(ids).to(starts.device)

    def _check_device(self) -> None:
        weight = (
            next(self.policy.parameters(), None) if isinstance(self.policy, nn.Module) else None
        )
        if weight is not None and weight.device.type != self.env.device.type:
            raise ValueError(
                f"The policy is on {weight.device} but the env delivers to {self.env.device}. "
                f'Call env.to("{weight.device}").'
            )

    def inference_policy(self) -> InferencePolicy:
        """A frozen copy of the policy and transforms: raw observations in, env actions out."""
        if self.policy is None:
            raise ValueError("This collector has no policy.")
        self._warn_about_hidden_weights("frozen or saved with it")
        return InferencePolicy(self.policy, self.env)

    def state_dict(self) -> dict[str, Any]:
        """The counters, the policy, and the env with its transforms and their statistics."""
        self._warn_about_hidden_weights("saved with the collector")
        return {
            "frames": self.frames,
            "trajs": self._trajs,
            "traj_ids": self._traj_ids.clone(),
            "running": self._runner.in_control(),
            "carried": [[list(path), value] for path, value in self._runner.carried.items()],
            "groups": [[list(path), list(shape)] for path, shape in self._runner.groups.items()],
            # What the first, eager step found out. Another would round unlike a compiled one.
            "known": sorted(map(list, self._runner._known)),
            "env": self.env.state_dict(),
            "policy": self.policy.state_dict() if isinstance(self.policy, nn.Module) else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. Episodes that the env cannot restore start afresh."""
        if state["traj_ids"].shape != self.env.batch_size:
            raise ValueError(
                f"The saved collector had envs of batch size {tuple(state['traj_ids'].shape)}, "
                f"but this one has {tuple(self.env.batch_size)}."
            )
        if isinstance(self.policy, nn.Module):
            self.policy.load_state_dict(state["policy"])
        self.env.load_state_dict(state["env"])
        self.frames, self._trajs = state["frames"], state["trajs"]
        self._traj_ids = state["traj_ids"].clone()
        runner, device = self._runner, self.env.device
        runner.carried = {tuple(p): value.to(device, copy=True) for p, value in state["carried"]}
        runner.groups.update({tuple(path): tuple(shape) for path, shape in state["groups"]})
        runner._known = set(map(tuple, state.get("known", ()) if runner.stages else ()))
        if state["running"] and self.env._started() and not is_spared(self):
            self.env._claim(runner.id)

    def lost_episodes(self) -> list[int] | None:
        """The ids of the episodes that will not go on, or None if they will. `load` asks."""
        cut = self.frames and not self._runner.in_control()
        return self._traj_ids.flatten().tolist() if cut else None

    def close(self) -> None:
        """Close the env."""
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
