import subprocess
import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import WrapperSpec

from rlkit.envs import EnvPoolEnv, GymEnv, VelocityCost, make_env
from rlkit.envs.adapters.envpool_twins import TWINS, pool_stands_in

envpool = pytest.importorskip("envpool")
pytest.importorskip("mujoco")
pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|is out of date)")

# Options under which EnvPool observes the whole state of a task that hides a part of it.
POSITIONS = {"exclude_current_positions_from_observation": False}
UNCLIPPED = {**POSITIONS, "velocity_min": -1e9, "velocity_max": 1e9}
REVEALING = {
    **dict.fromkeys(["HalfCheetah", "Humanoid", "Swimmer"], POSITIONS),
    **dict.fromkeys(["Hopper", "Walker2d"], UNCLIPPED),
    "InvertedDoublePendulum": {"observation_min": -1e9, "observation_max": 1e9},
}
# Random actions reach neither the goals nor the top speeds of these. Pushing along with the
# velocity at this index of the observation does.
PUMPED = {"Acrobot": 5, "MountainCar": 1, "MountainCarContinuous": 1, "Pendulum": 2}
ENDLESS = {"HalfCheetah", "Reacher", "Swimmer"}


def family(env_id):
    return env_id.partition("-")[0]


def play(env, steps, act):
    """One env's transitions under `act(step, observation)`."""
    counter = iter(range(steps))

    def policy(td):
        action = act(next(counter), td["observation"][0])
        return td.set("action", action.to(env.action_spec.dtype)[None])

    return env.rollout(steps, policy, break_when_any_done=False)[0]


def explorer(env_id, spec):
    """Random actions, mixed with those that lead to the ends of a task."""
    rng, name = np.random.default_rng(0), family(env_id)

    def act(step, observation):
        if name == "CliffWalking" and rng.random() < 0.7:
            row, column = divmod(int(observation), 12)
            return torch.tensor(2 if column == 11 else 0 if row == 3 else 1)
        push = observation[PUMPED[name]] > 0 if name in PUMPED and rng.random() < 0.9 else None
        if hasattr(spec, "n"):
            return torch.tensor(rng.integers(spec.n) if push is None else (spec.n - 1) * int(push))
        share = rng.random(spec.shape) if push is None else np.full(spec.shape, float(push))
        return (spec.low + (spec.high - spec.low) * torch.tensor(share)).clamp(spec.low, spec.high)

    return act


def put_state(env_id, task, seen, start):
    """Put Gymnasium's task in the state that EnvPool's revealed, and observe it if it starts."""
    name = family(env_id)
    if name == "CliffWalking":
        task.s = int(seen)
        return task.s
    if name == "Acrobot":
        task.state = np.r_[np.arctan2(seen[[1, 3]], seen[[0, 2]]), seen[4:]]
        return task._get_ob()
    if name == "Pendulum":
        task.state = np.r_[np.arctan2(seen[1], seen[0]), seen[2]]
        return task._get_obs()
    if not hasattr(task, "model"):
        task.state = seen
        return seen
    if name == "InvertedDoublePendulum":
        seen = np.r_[seen[0], np.arctan2(seen[1:3], seen[3:5]), seen[5:8]]
    if name == "Reacher":
        angles = np.arctan2(seen[2:4], seen[:2])
        angles = angles if start else np.unwrap([task.data.qpos[:2], angles], axis=0)[1]
        seen = np.r_[angles, seen[4:8], 0, 0]
    positions, velocities, _ = np.split(seen, np.cumsum([task.model.nq, task.model.nv]))
    if start:
        task.set_state(positions, velocities)
        return task._get_obs()
    # `set_state` would also refresh the bodies' positions, which a step leaves a little behind.
    task.data.qpos[:], task.data.qvel[:] = positions, velocities
    return None


def assert_close(got, expected, what):
    np.testing.assert_allclose(np.float64(got), np.float64(expected), 2e-5, 2e-5, err_msg=what)


def compare_trajectories(env_id, steps, **options):
    """Replay EnvPool's episodes in Gymnasium, and return them.

    The tasks are chaotic, so the states are made equal again before every step. Otherwise
    rounding errors would grow to hide any real difference.
    """
    pool, gym = EnvPoolEnv(env_id, seed=0, **options), GymEnv(env_id, **options)
    assert pool.specs == gym.specs
    assert list(pool.specs.observation.leaves()) == list(gym.specs.observation.leaves())
    data = play(pool, steps, explorer(env_id, pool.action_spec))
    actions, starts = data["action"], data["is_init"].numpy()
    revealing = {**options, **REVEALING.get(family(env_id), {}), "float_dtype": torch.float64}
    states = play(EnvPoolEnv(env_id, seed=0, **revealing), steps, lambda step, _: actions[step])

    gym.set_seed(0)
    task, firsts, outcomes = gym.gym_env.unwrapped, [], []
    for action, start, seen in zip(actions, starts, states["observation"].numpy(), strict=True):
        if start:
            td = gym.reset()
            observation = torch.tensor(put_state(env_id, task, seen, start=True))
            firsts.append(td.clone().set("observation", observation))
        else:
            put_state(env_id, task, seen, start=False)
        outcomes.append(gym.step(td.set("action", action))["next"])

    assert set(data["next"].keys()) == set(outcomes[0].keys())
    for key, value in data["next"].items():
        assert_close(value, torch.stack([td[key] for td in outcomes]), f"next {key}")
    for key in pool.specs.observation.leaves():
        assert_close(
            data[key][starts[:, 0]], torch.stack([td[key] for td in firsts]), f"first {key}"
        )
    return data


def compare_starts(env_id, count, **pool_options):
    """A Kolmogorov-Smirnov test of each coordinate, which equal ones fail once in 100,000."""
    pool, gym = envpool.make_gymnasium(env_id, seed=0, **pool_options), gymnasium.make(env_id)
    gym.reset(seed=0)
    samples = [[np.ravel(env.reset()[0]) for _ in range(count)] for env in (pool, gym)]
    ours, theirs = np.sort(np.float64(samples).round(6), axis=1).transpose(0, 2, 1)
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        points = np.r_[a, b]
        gap = np.abs(a.searchsorted(points, "right") - b.searchsorted(points, "right")).max()
        assert gap < 2.5 * np.sqrt(2 * count), f"the starts differ in coordinate {index}"


def all_options(env_id):
    """Every entry of info that is listed, and the cost that is made of them."""
    infos = TWINS[env_id].infos
    cost = VelocityCost(0.3) if "x_velocity" in infos else None
    return {"info_keys": infos, "cost": cost, "float_dtype": torch.float32}


@pytest.mark.parametrize(
    "env_id",
    [pytest.param(name, marks=[pytest.mark.slow] if "-v4" in name else []) for name in TWINS],
)
def test_a_listed_task_is_gymnasiums(env_id):
    options = {**all_options(env_id), "max_episode_steps": 40}
    assert pool_stands_in(env_id, options)
    assert EnvPoolEnv(env_id).time_limit == gymnasium.spec(env_id).max_episode_steps
    compare_trajectories(env_id, 60, **options)
    compare_starts(env_id, 200)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, -1])
@pytest.mark.parametrize("env_id", TWINS)
def test_a_listed_task_is_gymnasiums_over_whole_episodes(env_id, limit):
    data = compare_trajectories(env_id, 2100, **all_options(env_id), max_episode_steps=limit)
    assert data["next", "terminated"].any() == (family(env_id) not in ENDLESS)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", TWINS)
def test_a_listed_task_starts_as_gymnasiums_in_a_large_sample(env_id):
    compare_starts(env_id, 5000)


def test_both_backends_terminate_on_the_last_step():
    data = compare_trajectories("CartPole-v1", 200, max_episode_steps=14)["next"]
    assert (data["terminated"] & data["truncated"]).any()


def test_a_renamed_entry_of_info_and_a_cost_by_name_are_gymnasiums():
    options = {"info_keys": {"x_velocity": "speed"}, "cost": "reward_ctrl"}
    assert pool_stands_in("HalfCheetah-v5", options)
    compare_trajectories("HalfCheetah-v5", 10, **options)


@pytest.mark.parametrize(
    ("env_id", "steps", "options", "difference"),
    [
        ("Humanoid-v4", 30, {}, "next observation"),
        ("Pendulum-v1", 100, {}, "next observation"),
        ("Hopper-v5", 5, {"info_keys": ["x_position"]}, "first .*x_position"),
    ],
)
def test_the_comparison_tells_other_tasks_apart(env_id, steps, options, difference):
    assert not pool_stands_in(env_id, options)
    with pytest.raises(AssertionError, match=difference):
        compare_trajectories(env_id, steps, **options)


def test_the_comparison_tells_other_starts_apart():
    with pytest.raises(AssertionError, match="starts differ"):
        compare_starts("Hopper-v5", 200, reset_noise_scale=0.015)


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Hopper-v5", {"ctrl_cost_weight": 0.1}),
        ("Hopper-v5", {"xml_file": "hopper.xml"}),
        ("Hopper-v5", {"float_dtype": torch.float64}),
        ("Hopper-v5", {"info_keys": ["x_velocity", "reward_forward"]}),
        ("Hopper-v5", {"info_keys": {"reward_forward": "x_velocity"}}),
        ("Hopper-v5", {"cost": "reward_ctrl"}),
        ("Hopper-v5", {"cost": True}),
        ("Hopper-v5", {"cost": lambda info: info["reward_ctrl"]}),
        ("CartPole-v1", {"cost": VelocityCost(1.0)}),
        ("CartPole-v1", {"from_pixels": True}),
        ("CartPole-v1", {"max_episode_steps": 0}),
    ],
)
def test_options_that_are_not_shown_equal_go_to_gymnasium(env_id, options):
    assert pool_stands_in(env_id, {})
    assert not pool_stands_in(env_id, options)


def test_an_iterator_of_info_keys_is_not_used_up_by_the_choice():
    assert "x_velocity" in make_env("Hopper-v5", info_keys=iter(["x_velocity"])).reset()


@pytest.mark.parametrize(
    "change",
    [
        {"entry_point": "gymnasium.envs.classic_control.acrobot:AcrobotEnv"},
        {"kwargs": {"sutton_barto_reward": True}},
        {"max_episode_steps": 7},
        {
            "additional_wrappers": (
                WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"max_reward": 0.5}),
            )
        },
    ],
)
def test_what_the_user_registered_under_a_listed_id_wins(monkeypatch, change):
    assert make_env("CartPole-v1").backend == "envpool"
    spec = replace(gymnasium.spec("CartPole-v1"), **change)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", spec)
    assert make_env("CartPole-v1").backend == "gymnasium"


def test_an_id_that_only_envpool_has_runs_there_until_the_user_registers_it(monkeypatch):
    assert make_env("Catch-v0").backend == "envpool"
    spec = replace(gymnasium.spec("Pendulum-v1"), id="Catch-v0")
    monkeypatch.setitem(gymnasium.registry, "Catch-v0", spec)
    assert make_env("Catch-v0").specs == GymEnv("Pendulum-v1").specs


@pytest.mark.slow
def test_choosing_gymnasium_does_not_import_envpool():
    code = (
        "import sys; from rlkit.envs import make_env; make_env('Pendulum-v1');"
        "make_env('CartPole-v1', sutton_barto_reward=True); sys.exit('envpool' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
