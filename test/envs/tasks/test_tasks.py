import warnings

import gymnasium
import numpy as np
import pytest
import torch

from rlkit.collectors import Collector
from rlkit.envs import (
    CartPoleEnv,
    GymEnv,
    NavigationEnv,
    PendulumEnv,
    RewardSum,
    TransformedEnv,
    check_env_specs,
    make_env,
)
from rlkit.modules import MLP, StochasticActor

IDS = ["CartPole-v1", "Pendulum-v1", "Navigation-v0", "TwoStep-v0"]
CLASSIC = [("CartPole-v1", CartPoleEnv), ("Pendulum-v1", PendulumEnv)]


def balance(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


@pytest.mark.parametrize(
    ("env_id", "task", "control", "length"),
    [(*CLASSIC[0], None, None), (*CLASSIC[0], balance, 500), (*CLASSIC[1], None, 200)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_episode_matches_gymnasium(env_id, task, control, length, dtype):
    """Rounding grows in float32 and under a controller, so there each step starts equal."""
    gym, env = gymnasium.make(env_id), task(float_dtype=dtype)
    observation, _ = gym.reset(seed=5)
    td, steps, done = env.reset(seed=5), 0, False
    while not done:
        if dtype == torch.float32 or control or steps == 0:
            env.state = torch.tensor(np.array(gym.unwrapped.state), dtype=dtype)
        td = env.rand_action(td)
        if control:
            td["action"] = torch.tensor(control(observation))
        observation, reward, terminated, truncated, _ = gym.step(td["action"].numpy()[()])
        ours = env.step(td).pop("next")
        np.testing.assert_allclose(ours["observation"], observation, atol=1e-5)
        assert ours["reward"].item() == pytest.approx(reward, abs=1e-4)
        assert (ours["terminated"].item(), ours["truncated"].item()) == (terminated, truncated)
        steps, done = steps + 1, terminated or truncated
    assert steps == length if length else terminated


def test_the_cart_terminates_at_either_end_of_the_track():
    env = CartPoleEnv(batch_size=3)
    td = env.reset()
    env.state = torch.tensor([[2.39, 1, 0, 0], [2.37, 1, 0, 0], [-2.39, -1, 0, 0]])
    assert env.step(env.rand_action(td))["next", "terminated"].flatten().tolist() == [1, 0, 1]


@pytest.mark.parametrize(("env_id", "task"), CLASSIC)
def test_specs_and_starts_match_gymnasium(env_id, task):
    gym, env = GymEnv(env_id), task(batch_size=2000)
    assert env.specs == gym.specs
    ours = env.reset(seed=3)["observation"]
    theirs = torch.stack([gym.reset(seed=seed)["observation"] for seed in range(3, 503)])
    for statistic in (torch.mean, torch.std, torch.amin, torch.amax):
        assert ((statistic(ours, 0) - statistic(theirs, 0)).abs() < 0.15 * theirs.amax(0)).all()


@pytest.mark.parametrize("env_id", IDS)
def test_all_state_is_registered_and_saved(env_id):
    env, other = (make_env(env_id, 3, "native", max_episode_steps=7) for _ in range(2))
    with warnings.catch_warnings(action="error"):
        check_env_specs(env, steps=10)
    collector, restored = (Collector(one, frames_per_batch=30) for one in (env, other))
    next(iter(collector))
    restored.load_state_dict(collector.state_dict())
    assert (next(iter(collector)) == next(iter(restored))).all()


@pytest.mark.parametrize("task", [CartPoleEnv, PendulumEnv, NavigationEnv])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_no_step_reads_a_value(task, batch):
    data = task(batch_size=batch, device="meta").rollout(2, break_when_any_done=False)
    assert data.batch_size == (*batch, 2)
    assert all(value.is_meta for value in data.values(True, True))


@pytest.mark.parametrize("env_id", IDS)
def test_task_transforms_and_policy_are_one_graph(env_id):
    def collect(compile):
        torch.manual_seed(3)
        task = make_env(env_id, 4, "native", seed=3, max_episode_steps=5)
        policy = NavigationEnv.scripted_policy
        if env_id != "Navigation-v0":
            key, seen = next(iter(task.observation_spec.leaves().items()))
            policy = StochasticActor(MLP(seen.shape[-1], 2, [8]), task.action_spec, in_keys=[key])
        env = TransformedEnv(task, RewardSum())
        collector = Collector(env, policy, frames_per_batch=48, compile=compile)
        return next(iter(collector)), collector

    (eager, _), (traced, collector) = collect(False), collect("strict")
    assert [name for name, graph in collector._graphs.items() if graph.compiled] == ["whole_step"]
    torch.testing.assert_close(traced.to_dict(), eager.to_dict(), atol=1e-4, rtol=1e-4)


def test_a_navigation_step_worked_by_hand():
    env = NavigationEnv()
    td = env.reset()
    env.position = torch.tensor([[0.0, 0.0], [0.2, 0.0], [1.0, 1.0]])
    env.goal = torch.tensor([[0.35, 0.4], [0.2, 0.0], [1.0, 0.0]])
    td["agents", "action"] = torch.tensor([[1.0, 0.0], [0.0, 0.0], [1.0, 1.0]])
    after = env.step(td)["next"]
    assert after["agents", "reward"].flatten().tolist() == pytest.approx([-1.0, -0.5, -1.0])
    first = [0.05, 0, 0.5, 0, 0.3, 0.4, 0.15, 0, 0.95, 1]
    assert after["agents", "observation"][0].tolist() == pytest.approx(first)
    assert after["state"][:8].tolist() == pytest.approx([*first[:6], 0.2, 0])


def test_the_script_reaches_the_goals_and_avoids_collisions():
    def straight(td):
        to_goal = td["agents", "observation"][..., 4:6]
        return td.set(("agents", "action"), (5 * to_goal).clamp(-1, 1))

    env, returns = NavigationEnv(batch_size=256), []
    for policy in (None, straight, env.scripted_policy):
        env.set_seed(3)
        data = env.rollout(50, policy)
        returns.append(data["next", "agents", "reward"].sum(1).mean())
    assert returns[0] < 4 * returns[1] < 4 * returns[2]
    assert (env.goal - env.position).norm(dim=-1).median() < 0.01


@pytest.mark.parametrize("option", [{"num_agents": 1}, {"max_episode_steps": 0}])
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        NavigationEnv(**option)
