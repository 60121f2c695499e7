"""An action from a new plan on the ring task: the full chain beside few steps and warm starts."""

import pytest

from rlkit.envs import make_env, step_mdp
from rlkit.recipes import diffuser

SAMPLERS = {
    "full-chain": {"sample_steps": None},
    "few-steps": {"sample_steps": 6},
    "warm-start": {"sample_steps": 6, "warm_steps": 2},
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("num_envs", [1, 100])
def test_acting(benchmark, num_envs, sampler, device):
    benchmark.group = f"Planning with two constraints, {num_envs} envs"
    config = diffuser.defaults("Ring-v0", replan_every=1, **SAMPLERS[sampler])
    planner = diffuser.make_policy(config).to(device)
    env = make_env("Ring-v0", num_envs, "native", seed=0, device=device)
    td = step_mdp(env.step(planner(env.reset())))
    acted = benchmark.pedantic(planner, (td,), rounds=10, warmup_rounds=1)
    assert env.action_spec.is_in(acted["action"])
