"""The scales of what a replay buffer holds, which rid an off-policy run of the env's units."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit.data import HindsightSampler, MixedReplayBuffer, ReplayBuffer
from rlkit.envs import RunningMoments
from rlkit.modules import QValueActor
from rlkit.objectives import DistributionalDQNLoss
from rlkit.recipes.common.observations import Standardize
from rlkit.training import all_gather

# The scales are refreshed when the data has grown by this share, or by this many frames.
_GROWTH, _LONGEST_WAIT = 0.05, 1000
_MARGIN = 0.1  # The share of the returns' range that C51's support reaches beyond them.
_INHERITED_ROWS = 1e6
_REWARD = ("next", "reward")


class ReplayScales(nn.Module):
    """Keeps the standardisers and C51 supports in `parts` up to date with all data so far.

    Rewards are to be multiplied by `reward_factor`, which gives them a root mean square of 1. That
    is the size for which the customary learning rates and temperatures were chosen. Prior data
    counts for half, as it does in a batch.

    Args:
        parts: The policy and the loss.
        scale_rewards: If false, the factor stays 1.
        support: The ends of C51's support in the env's units, or None to follow the returns. By
            default, those that it has.
        until: This rank's frames after which the standardisers stay as they are.
    """

    frames: Tensor
    running: Tensor
    extremes: Tensor

    def __init__(
        self,
        parts: list[nn.Module],
        num_envs: int,
        gamma: float,
        scale_rewards: bool,
        support: tuple[float | None, float | None] | None = None,
        until: int | None = None,
    ) -> None:
        super().__init__()
        modules = list(nn.ModuleList(parts).modules())
        self._scalers = [module for module in modules if isinstance(module, Standardize)]
        distributional = (m for m in modules if isinstance(m, QValueActor | DistributionalDQNLoss))
        self._supported: list[Any] = [m for m in distributional if m.support is not None]
        self._ends = support or (self._supported and self._supported[0].support[[0, -1]].tolist())
        self.gamma, self.scale_rewards, self.until = gamma, scale_rewards, until
        self.reward_factor, self._due = 1.0, math.inf
        if not (self._scalers or scale_rewards or (self._supported and None in self._ends)):
            return  # There is nothing to scale, and so no state to save.
        shapes = {scaler.key: scaler.mean.shape for scaler in self._scalers} | {_REWARD: (1,)}
        self.moments = nn.ModuleList(map(RunningMoments, shapes.values()))
        self._moments: dict[Any, Any] = dict(zip(shapes, self.moments, strict=True))
        self.register_buffer("frames", torch.tensor(0))
        self.register_buffer("running", torch.zeros(2, num_envs, dtype=torch.float64))
        self.register_buffer("extremes", torch.zeros(2, dtype=torch.float64))
        self._derive()

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if "running" in state_dict and state_dict["running"].shape != self.running.shape:
            # Another number of envs starts new episodes.
            state_dict = {**state_dict, "running": torch.zeros_like(self.running)}
        result = super().load_state_dict(state_dict, *args, **kwargs)
        if self._due < math.inf:
            self._derive()
        return result

    def _derive(self) -> None:
        """Work out the reward factor, and when the next refresh is due."""
        rewards = self._moments[_REWARD]
        size = float((rewards.var + rewards.mean.square()).sqrt()) if rewards.count else 0.0
        # Until a reward has come, none is learned from: its size would depend on the unit.
        self.reward_factor = (1 / size if size else 0.0) if self.scale_rewards else 1.0
        done = int(self.frames)
        self._due = done + min(_LONGEST_WAIT, _GROWTH * done)

    def follow(self, buffer: ReplayBuffer, frames: int) -> None:
        """Call it after each write to `buffer`, with this rank's frames so far."""
        if frames >= self._due:
            self._refresh(buffer, frames)

    @torch.no_grad()
    def _refresh(self, buffer: ReplayBuffer, frames: int) -> None:
        envs = self.running.shape[1]
        count = min(frames - int(self.frames), len(buffer)) // envs * envs
        rows = buffer.newest(count).cpu()
        is_settled = self.until is not None and int(self.frames) >= self.until
        self.frames.fill_(frames)
        self._inherit()
        if isinstance(buffer.sampler, HindsightSampler):
            # The networks see other goals and rewards than those of the episodes.
            self._absorb_unordered(buffer.sample(count or 1).cpu(), steady=True)
        else:
            self._absorb(rows)
            if isinstance(buffer, MixedReplayBuffer):
                self._absorb_unordered(buffer.sample_prior(count).cpu())
        self._derive()
        for scaler in () if is_settled else self._scalers:
            moments = self._moments[scaler.key]
            scaler.fit(moments.mean, moments.var.sqrt())
        if self._supported:
            self._follow_returns(rows.reshape(-1, envs))

    def _inherit(self) -> None:
        """Count any statistics that a warm start has brought, since its weights depend on them."""
        for scaler in self._scalers:
            moments = self._moments[scaler.key]
            if not moments.count and scaler.limit is not None and scaler.limit.isfinite():
                var = scaler.std.double().square().nan_to_num(posinf=0.0)
                moments.merge(torch.tensor(_INHERITED_ROWS), scaler.mean.double().cpu(), var.cpu())

    def _absorb(self, rows: TensorDictBase) -> None:
        """Add the new rows of every rank, in one order, so that all ranks get equal scales."""
        for key, moments in self._moments.items():
            fresh = RunningMoments(moments.mean.shape)
            if key in rows.keys(include_nested=True):
                fresh.update(rows[key])
            own = torch.stack([fresh.count.expand_as(fresh.mean), fresh.mean, fresh.var])
            for count, mean, var in all_gather(own):
                moments.merge(count.flatten()[0], mean, var)

    def _absorb_unordered(self, rows: TensorDictBase, *, steady: bool = False) -> None:
        """A support is stretched over each reward alone or, if `steady`, over a run of it."""
        self._absorb(rows)
        lowest, highest = rows[_REWARD].aminmax()
        horizon = 1 / (1 - self.gamma) if steady and self.gamma < 1 else 1
        self.extremes.clamp_(min=horizon * torch.stack([-lowest, highest]))

    def _follow_returns(self, steps: TensorDictBase) -> None:
        """Stretch the supports over the lowest and highest discounted sums of any run of rewards.

        A sum goes on past a time limit, as values do. The rewards of a run are discounted from its
        end, which needs no look ahead and is exact for steady rewards and for lone ones.
        """
        running, extremes = self.running.numpy(), self.extremes.numpy()
        sign = np.array([[-1.0], [1.0]])
        rewards, ends = steps[_REWARD][..., 0].numpy(), steps["next", "terminated"][..., 0].numpy()
        for reward, ended in zip(rewards, ends, strict=True):
            running[:] = np.maximum(0, sign * reward + self.gamma * running)
            extremes[:] = np.maximum(extremes, running.max(1))
            running[:, ended] = 0
        reach = torch.stack(all_gather(self.extremes)).amax(0)
        below, above = (reach + _MARGIN * reach.sum()).tolist()
        low, high = self._ends
        low, high = -below if low is None else low, above if high is None else high
        if high > low and self.reward_factor:
            for module in self._supported:
                grid = torch.linspace(low, high, len(module.support), dtype=torch.float64)
                module.support.copy_(grid * self.reward_factor)
