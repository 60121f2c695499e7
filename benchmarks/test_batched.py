"""The adapters of batched simulators beside bare VMAS, and MAPPO on VMAS beside TorchRL's."""

import pytest
import torch

from benchmarks.harness.conditions import sized
from benchmarks.test_training import ours, ppo_work, time_training
from rlkit.envs import TensorVectorEnv, VmasEnv
from rlkit.recipes import mappo
from rlkit.specs import Bounded

vmas = pytest.importorskip("vmas")

ENVS, STEPS, AGENTS = sized(1024, 4), sized(25, 2), 4
MAPPO = {  # The recipe's defaults.
    "frames": sized(16_000, 16), "num_envs": sized(32, 4), "steps": sized(50, 4),
    "epochs": sized(8, 1), "minibatch_size": sized(200, 16), "lr": 2e-3, "gamma": 0.9, "lmbda": 0.9,
}  # fmt: skip


def bare(scenario, device):
    return vmas.make_env(scenario, ENVS, device, max_steps=100, terminated_truncated=True)


class Team:
    """VMAS for one agent that moves all, and that gets the first one's reward."""

    def __init__(self, env):
        self.env = env

    def reset(self, rows=None):
        for row in () if rows is None else rows.tolist():
            seen = self.env.reset_at(row)
        return dict(zip("abcd", self.env.reset() if rows is None else seen, strict=False))

    def step(self, action):
        seen, rewards, *flags, _ = self.env.step(list(action.unbind(1)))
        return dict(zip("abcd", seen, strict=False)), rewards[0], *flags, {}


@pytest.mark.parametrize("side", ["VmasEnv", "TensorVectorEnv", "bare"])
@pytest.mark.parametrize("scenario", ["navigation", "transport"])
def test_steps(benchmark, scenario, side, device):
    """A reset and some steps at random. The adapters check all values and keep the transitions."""
    benchmark.group = f"VMAS, {scenario}"
    if side == "bare":
        simulator = bare(scenario, device)

        def rollout():
            simulator.reset()
            for actions in torch.rand(STEPS, AGENTS, ENVS, 2, device=device) * 2 - 1:
                simulator.step(list(actions))

        benchmark.pedantic(rollout, rounds=9, warmup_rounds=1)
        assert simulator.steps.tolist() == [STEPS] * ENVS
        return
    if side == "VmasEnv":
        env = VmasEnv(scenario, ENVS, device=device)
    else:
        team, action = Team(bare(scenario, device)), Bounded(-1.0, 1.0, (AGENTS, 2))
        env = TensorVectorEnv(team, autoreset=False, reset_rows=team.reset, action_spec=action)
    data = benchmark.pedantic(env.rollout, (STEPS, None, False), rounds=9, warmup_rounds=1)
    assert data.shape == (ENVS, STEPS)


@pytest.mark.benchmark(group="MAPPO on VMAS's navigation")
@pytest.mark.parametrize("library", ["rlkit", "torchrl"])
def test_mappo(benchmark, library, tmp_path_factory):
    def train():
        if library == "rlkit":
            limit = {"max_episode_steps": sized(100, 4)}
            return ours(benchmark, tmp_path_factory, mappo, "vmas/navigation", **MAPPO, **limit)
        pytest.importorskip("torchrl")
        from benchmarks.baselines import torchrl_mappo

        return torchrl_mappo.train("navigation", **MAPPO)

    time_training(benchmark, train, ppo_work(MAPPO))
