"""What is learned and estimated with no env, held against plants that only these tests can run."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.data import load_table, save_dataset
from rlkit.envs import make_env
from rlkit.recipes import iql, load_policy
from rlkit.training import estimate_return

pytestmark = pytest.mark.slow

HOURS = 30
DISCOUNTS = 0.99 ** np.arange(HOURS)


def run_oven(controller, days, seed):
    """An oven that should be at 180 °C while cold loads come and go. Columns are [day, hour]."""
    rng = np.random.default_rng(seed)
    heat, load, hours = rng.uniform(150, 210, days), rng.normal(300, 80, days), []
    for _ in range(HOURS):
        power = np.clip(controller(heat, load, rng), 0, 9000)
        after = heat + 0.005 * power - 0.1 * (heat - 20) - 0.02 * load + rng.normal(0, 1, days)
        hours.append([heat, load, power, -0.01 * (after - 180) ** 2])
        heat, load = after, 300 + 0.8 * (load - 300) + rng.normal(0, 48, days)
    return dict(zip(["heat", "load", "power", "pay"], np.stack(hours, -1), strict=True))


def thermostat(gain, bias=0.0, noise=0.0):
    """With a gain of 180 and no bias it is the best controller: it aims the next hour at 180 °C."""

    def control(heat, load, rng=None):
        jitter = rng.normal(0, noise, len(heat)) if noise else 0
        return 3200 + 4 * load + gain * (180 - heat) + bias + jitter

    return control


def oven_log(seed):
    columns = run_oven(thermostat(60, bias=-700, noise=900), 200, seed)
    columns = {name: values.ravel() for name, values in columns.items()}
    return load_table(
        columns | {"day": np.arange(200).repeat(HOURS)},
        observation=["heat", "load"],
        action="power",
        reward="pay",
        episode="day",
        episode_end="terminated",
    )


def oven_value(controller):
    return (run_oven(controller, 4000, 1000)["pay"] @ DISCOUNTS).mean()


@pytest.mark.parametrize("seed", range(3))
def test_iql_halves_the_regret_of_a_noisy_and_biased_controller(tmp_path, seed):
    save_dataset(oven_log(seed), data := tmp_path / "data")
    summary = iql.train(iql.defaults(dataset=data, seed=seed, out=tmp_path / "run", progress=False))
    policy = load_policy(tmp_path / "run")[0]

    @torch.no_grad()
    def learned(heat, load, rng):
        rows = torch.tensor(np.stack([heat, load], 1)).float()
        return policy(TensorDict(observation=rows, batch_size=[len(rows)]))["action"][:, 0].numpy()

    best, logged, ours = map(oven_value, (thermostat(180), thermostat(60, -700, 900), learned))
    print(f"best {best:.2f}, controller {logged:.2f}, IQL {ours:.2f}", summary)
    assert best - ours < (best - logged) / 2
    assert abs(summary["estimated_return"] - ours) < (ours - logged) / 4


def oven_case(place):
    """A log, one of ten policies, and its true value."""
    control = thermostat((60, 100, 40, 140, 20)[place % 5], bias=-1300 + 150 * place)

    def policy(td):
        return td.set("action", control(*td["observation"].T).clamp(0, 9000)[:, None])

    return oven_log(10 + place), policy, oven_value(control)


def swing_up(strength, noise=0.0):
    def policy(td):
        cos, sin, spin = td["observation"].unbind(-1)
        energy = spin**2 / 2 + 15 * (cos - 1)
        torque = torch.where(cos > 0.85, -10 * sin.atan2(cos) - 2 * spin, -energy * spin)
        torque = strength * torque.clamp(-2, 2) + noise * torch.randn_like(torque)
        return td.set("action", torque.clamp(-2, 2)[..., None])

    return policy


def pendulum_case(place):
    def play(policy, episodes, seed):
        env = make_env("Pendulum-v1", episodes, "native")
        env.set_seed(seed)
        torch.manual_seed(seed)
        return env.rollout(200, policy)

    log = play(swing_up(torch.linspace(-0.2, 1, 200), noise=0.8), 200, 10 + place).reshape(-1)
    policy = swing_up(-0.2 + 0.11 * place)
    rewards = play(policy, 2000, 1000)["next", "reward"][..., 0]
    return log, policy, (rewards @ 0.99 ** torch.arange(200)).mean().item()


def test_the_seed_moves_an_estimate_far_less_than_its_interval_and_keeps_the_verdict():
    log, policy, _ = oven_case(8)
    found = [estimate_return(policy, log[:3000], seed=seed) for seed in range(3)]
    values = [each["estimated_return"] for each in found]
    print(found)
    assert np.ptp(values) < (values[0] - found[0]["estimated_return_low"]) / 2
    assert len({each["estimate_trusted"] for each in found}) == 1


@pytest.mark.parametrize("case", [oven_case, pendulum_case])
def test_estimates_rank_policies_and_their_intervals_hold_the_truth(case):
    """Each policy is judged on a log of its own, so that the intervals are independent."""
    logs, policies, true = zip(*map(case, range(10)), strict=True)
    found = list(map(estimate_return, policies, logs))
    ends = "_low", "", "_high"
    low, estimated, high = np.array([[f[f"estimated_return{e}"] for f in found] for e in ends])
    correlation = np.corrcoef(np.argsort([estimated, true]).argsort())[0, 1]
    covered = ((low <= true) & (true <= high)).sum()
    print(np.round([true, estimated, low, high], 1), [f["estimate_trusted"] for f in found])
    print(f"rank correlation {correlation:.2f}, {covered} of 10 covered")
    assert correlation >= 0.8
    assert covered >= 8


def balance(gains, noise=0.0):
    def policy(td):
        action = (td["observation"] @ torch.tensor(gains) > 0).long()
        at_random = torch.rand(action.shape) < noise
        return td.set("action", torch.randint_like(action, 2).where(at_random, action))

    return policy


@pytest.mark.parametrize("gains", [(0, 0, 1.0, 0), (0, -0.3, 1, 0.1)])
def test_the_interval_holds_the_value_of_a_policy_that_fails_slowly(tmp_path, gains):
    """With no damping the pole swings wider and wider, which a critic does not see."""

    def play(policy, envs, steps):
        env = make_env("CartPole-v1", envs, "native")
        env.set_seed(envs)
        torch.manual_seed(envs)
        return env.rollout(steps, policy, break_when_any_done=False)

    save_dataset(play(balance((0, 0, 1, 0.5), noise=0.7), 5, 4000), tmp_path / "log")
    done = play(balance(gains), 500, 500)["next", "done"][..., 0].long()
    true = ((done.cumsum(1) - done == 0) * 0.99 ** torch.arange(500)).sum(1).mean().item()
    found = estimate_return(balance(gains), tmp_path / "log")
    print(true, found)
    assert found["estimated_return_low"] <= true <= found["estimated_return_high"]
    assert abs(found["estimated_return"] - true) < 25 or not found["estimate_trusted"]
