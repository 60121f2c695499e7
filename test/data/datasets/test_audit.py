"""Each fault is planted and must be named by key and rows. Clean data must give no finding."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.collectors import Collector
from rlkit.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SliceSampler,
    audit,
    from_episodes,
    load_table,
    save_dataset,
)
from rlkit.data.datasets import rows as dataset_rows
from rlkit.envs import (
    CatFrames,
    GymEnv,
    NavigationEnv,
    PettingZooEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    make_env,
)
from rlkit.specs import Bounded, Categorical, Composite, Unbounded
from rlkit.testing import CountingEnv


def gym(name, count=3, **options):
    return make_env(name, count, "gymnasium", **options)


def team(**options):
    def group(**leaves):
        return Composite(team=Composite(leaves, shape=(3,)))

    return CountingEnv(
        (4, 9),
        observation_spec=group(position=Unbounded((3, 2))),
        action_spec=group(action=Bounded(-1.0, 1.0, (3, 2))),
        reward_spec=group(reward=Unbounded((3, 1))),
        done_groups=["team"],
        batch_size=(2,),
        **options,
    )


def spread():
    module = pytest.importorskip("mpe2.simple_spread_v4")
    return SerialEnv(2, lambda: PettingZooEnv(module.parallel_env(max_cycles=10)))


def normalised(env):
    return TransformedEnv(env, RewardSum(), StepCounter(), VecNorm(["observation", "reward"]))


ENVS = {
    "CartPole": (lambda: gym("CartPole-v1"), 120),
    "CartPole, short limit": (lambda: gym("CartPole-v1", max_episode_steps=15), 200),
    "CartPole, normalised": (lambda: normalised(gym("CartPole-v1")), 120),
    "CartPole, stacked": (lambda: TransformedEnv(gym("CartPole-v1"), CatFrames(3)), 120),
    "Pendulum": (lambda: gym("Pendulum-v1", max_episode_steps=30), 100),
    "Pendulum, normalised": (lambda: normalised(gym("Pendulum-v1", max_episode_steps=30)), 100),
    "FrozenLake": (lambda: gym("FrozenLake-v1"), 300),
    "FrozenLake, short limit": (lambda: gym("FrozenLake-v1", max_episode_steps=4), 300),
    "FrozenLake, normalised": (lambda: normalised(gym("FrozenLake-v1", max_episode_steps=4)), 200),
    "Taxi": (lambda: gym("Taxi-v4", max_episode_steps=10), 200),
    "Blackjack": (lambda: gym("Blackjack-v1"), 300),
    "Acrobot": (lambda: gym("Acrobot-v1", max_episode_steps=20), 50),
    "MountainCar": (lambda: gym("MountainCar-v0", max_episode_steps=20), 50),
    "CliffWalking": (lambda: gym("CliffWalking-v1", max_episode_steps=12), 100),
    "Navigation": (lambda: NavigationEnv(batch_size=2), 120),
    "PettingZoo": (spread, 35),
    "fixed length": (lambda: CountingEnv(5, batch_size=(3,)), 60),
    "fixed length, normalised": (lambda: normalised(CountingEnv(5, batch_size=(3,))), 60),
    "one step": (lambda: CountingEnv(1, batch_size=(3,)), 40),
    "members end early": (team, 60),
    "members are cut": (lambda: TransformedEnv(team(root_flags=False), StepCounter(5)), 60),
}


def play(name, seed):
    make, steps = ENVS[name]
    with make() as env:
        env.set_seed(seed)
        return next(iter(Collector(env, frames_per_batch=steps * len(env.fake_tensordict())))), env


@functools.cache
def _played(name):
    return play(name, 100)


def rollout(name):
    return _played(name)[0].clone()


def found(data, **options):
    return {(each.kind, each.key): each.rows for each in audit(data, **options)}


def ends(data, env=1):
    """The steps at which an env's episodes end, but for its very last step."""
    return data["next", "done"][env, :-1, 0].nonzero()[:, 0].tolist()


@pytest.fixture(params=["one chunk", "many chunks"])
def _chunks(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(dataset_rows, "CHUNK_BYTES", 1900)


chunked = pytest.mark.usefixtures("_chunks")


@pytest.mark.parametrize("_chunks", ["many chunks"], indirect=True)
@chunked
@pytest.mark.parametrize("name", ENVS)
def test_clean_rollouts_give_no_finding_and_stay_unchanged(name):
    data, env = _played(name)
    before = data.clone()
    assert audit(data, action_spec=env.action_spec) == []
    assert audit(data[:, 7:].exclude("collector")) == []
    assert (data == before).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ENVS)
def test_clean_rollouts_give_no_finding_on_many_seeds_and_lengths(name, tmp_path):
    for seed in range(100, 115):
        torch.manual_seed(seed)
        data, _ = play(name, seed)
        for steps in (3, 12, 40, None):
            assert audit(data[:, :steps]) == [], (seed, steps)
            assert audit(data[0, :steps].exclude("is_init", "collector")) == [], (seed, steps)
        save_dataset(data, tmp_path / str(seed))
        assert audit(tmp_path / str(seed)) == [], seed


def test_a_policy_that_paces_back_to_the_start_is_no_leak():
    def pace(td):
        return td.set("action", torch.where(td["observation"] == 0, 2, 0))

    env = GymEnv("FrozenLake-v1", is_slippery=False, max_episode_steps=4)
    data = env.rollout(200, pace, break_when_any_done=False)
    assert not data["next", "observation"][data["next", "done"][:, 0]].any()
    assert audit(data) == []


def test_reaching_a_goal_by_the_shortest_way_each_time_is_no_time_limit():
    def expert(td):
        return td.set("action", torch.where(torch.isin(td["observation"], down), 1, 2))

    down = torch.tensor([0, 4, 9])
    data = GymEnv("FrozenLake-v1", is_slippery=False).rollout(60, expert, False)
    assert data["next", "terminated"].sum() == 10
    assert audit(data) == []


@chunked
def test_a_jump_within_an_episode_is_named():
    data = rollout("Pendulum")
    data["observation"][2, 41] += 0.01
    assert found(data) == {("continuity", ("next", "observation")): [(2, 40)]}
    assert found(data.transpose(0, 1)) == {("continuity", ("next", "observation")): [(40, 2)]}
    assert found(data[2]) == {("continuity", ("next", "observation")): [40]}


def test_a_jump_in_a_group_is_named():
    data = rollout("Navigation")
    data["next", "agents", "observation"][1, 5, 2] = 0
    assert found(data) == {("continuity", ("next", "agents", "observation")): [(1, 5)]}


@chunked
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("CartPole", ("observation",)),
        ("CartPole, normalised", ("observation",)),
        ("CartPole, stacked", ("observation",)),
        ("Pendulum", ("observation",)),
        ("Navigation", ("agents", "observation")),
        ("fixed length", ("observation",)),
        ("members end early", ("team", "position")),
    ],
)
def test_one_leaked_reset_observation_is_named(name, key):
    data = rollout(name)
    step = ends(data)[1]
    data["next", *key][1, step] = data[key][1, step + 1]
    assert found(data, ignore="time-limit") == {("reset-leak", ("next", *key)): [(1, step)]}


@chunked
@pytest.mark.parametrize("name", ["CartPole", "FrozenLake", "fixed length"])
def test_leaks_at_every_end_are_named_even_where_starts_recur(name):
    data = rollout(name)
    data["next", "observation"][:, :-1] = data["observation"][:, 1:]
    rows = [(env, step) for env in range(3) for step in ends(data, env)]
    assert found(data, ignore="time-limit") == {("reset-leak", ("next", "observation")): rows}


@chunked
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_the_filler_steps_of_a_gymnasium_vector_env_are_named(name):
    envs = gymnasium.make_vec(name, 2, vectorization_mode="sync")
    envs.action_space.seed(100)
    observation, _ = envs.reset(seed=100)
    steps = []
    for _ in range(150):
        action = envs.action_space.sample()
        after, reward, terminated, truncated, _ = envs.step(action)
        outcome = {"reward": reward, "terminated": terminated, "done": terminated | truncated}
        outcome = {"observation": after, **{k: v[:, None] for k, v in outcome.items()}}
        step = {"observation": observation, "action": action, "next": outcome}
        steps.append(TensorDict(step, [2]).clone())
        observation = after
    data = torch.stack(steps, 1)
    rows = [(env, step + 1) for env in range(2) for step in ends(data, env)]
    assert found(data) == {("filler", "observation"): rows}


def test_one_filler_step_is_named():
    data = rollout("CartPole")[1].exclude("is_init", "collector")
    step = ends(data[None], 0)[0] + 1
    filler = data[step : step + 1].clone()
    filler["next", "observation"], filler["next", "reward"][:] = filler["observation"], 0
    filler["observation"] = data["next", "observation"][step - 1 : step]
    assert found(torch.cat([data[:step], filler, data[step:]])) == {
        ("filler", "observation"): [step]
    }


@chunked
def test_inconsistent_flags_are_named():
    data = rollout("Pendulum")
    data["next", "done"][0, 29] = False
    data["is_init"][1, 30] = False
    data["is_init"][2, 10] = True
    data["collector", "traj_ids"][2, 70:90] = 99
    data["collector", "traj_ids"][0, 60:90] = data["collector", "traj_ids"][0, 59]
    assert sorted((str(f.key), f.rows) for f in audit(data) if f.kind == "flags") == [
        ("('collector', 'traj_ids')", [(0, 60)]),
        ("('collector', 'traj_ids')", [(2, 70)]),
        ("('next', 'done')", [(0, 29)]),
        ("is_init", [(1, 30)]),
        ("is_init", [(2, 10)]),
    ]
    assert len(audit(data)) == 5


def test_a_flag_that_is_not_zero_or_one_is_named():
    data = rollout("Pendulum")
    data["next", "truncated"] = data["next", "truncated"].float()
    data["next", "truncated"][1, 29] = 0.5
    assert found(data) == {("flags", ("next", "truncated")): [(1, 29)]}


def test_inconsistent_flags_of_members_are_named():
    data = rollout("members end early")
    step = ends(data)[0]
    for name in ("done", "terminated"):
        data["next", "team", name][1, step, 2] = False
    rows = [(f.key[-1], f.rows, f.message.split()[1]) for f in audit(data)]
    assert sorted(rows) == [
        ("active", [(1, step)], "is"),
        ("done", [(1, step)], "member"),
        ("done", [(1, step)], "root"),
    ]


@chunked
@pytest.mark.parametrize("name", ["Pendulum", "Pendulum, normalised", "Navigation"])
def test_time_limits_marked_terminal_are_named(name):
    data = rollout(name)
    one, step = data.clone(), ends(data)[0]
    one["next", "terminated"][1, step], one["next", "truncated"][1, step] = True, False
    assert found(one) == {("time-limit", ("next", "terminated")): [(1, step)]}
    data["next", "terminated"], data["next", "truncated"] = data["next", "done"], ~data["is_init"]
    data["next", "truncated"][:] = False
    rows = [tuple(row) for row in data["next", "done"][..., 0].nonzero().tolist()]
    assert found(data) == {("time-limit", ("next", "terminated")): rows}
    assert audit(data, ignore=["time-limit"]) == []


def test_time_limits_are_told_from_the_true_terminations_among_them():
    data = rollout("CartPole, short limit")
    cut = data["next", "truncated"][..., 0].clone()
    data["next", "terminated"] = data["next", "done"]
    data["next", "truncated"][:] = False
    rows = [tuple(row) for row in cut.nonzero().tolist()]
    assert data["next", "terminated"].sum() > len(rows)
    assert found(data) == {("time-limit", ("next", "terminated")): rows}


@pytest.mark.parametrize(("seen", "kinds"), [(["x", "hour"], []), (["x"], ["time-limit"])])
def test_the_fixed_horizon_of_a_table_is_sound_if_the_time_is_observed(seen, kinds):
    x, a, r = torch.rand(3, 40).numpy()
    log = {"x": x, "a": a, "r": r, "hour": [*range(8)] * 5, "day": sorted([*range(5)] * 8)}
    roles = {"action": "a", "reward": "r", "episode": "day", "episode_end": "terminated"}
    assert [each.kind for each in audit(load_table(log, observation=seen, **roles))] == kinds


def test_a_known_limit_overrules_a_clock_in_the_observation():
    data = rollout("fixed length")[0, :10]
    assert audit(data, max_episode_steps=6) == []
    assert found(data, max_episode_steps=5) == {("time-limit", ("next", "terminated")): [4, 9]}


@chunked
@pytest.mark.parametrize("name", ["CartPole", "FrozenLake", "fixed length"])
def test_an_env_that_repeats_another_is_named(name):
    data = rollout(name)
    data[2] = data[0]
    (finding,) = audit(data)
    assert (finding.kind, finding.key) == ("identical", "observation")
    assert finding.rows == [(2, step) for step in range(data.shape[1])]
    assert "row (0, 0)" in finding.message


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_envs_that_share_a_seed_are_named_although_their_actions_differ(name):
    parts = []
    for seed in (100, 101):
        env = GymEnv(name, max_episode_steps=30)
        env.set_seed(102)
        random = torch.Generator().manual_seed(seed)

        def policy(td, spec=env.action_spec, random=random):
            return td.set("action", spec.rand(generator=random))

        parts.append(env.rollout(70, policy, False))
    data = torch.stack(parts)
    assert found(data) == {("identical", "observation"): [(1, 0), (1, ends(data)[0] + 1)]}


@chunked
def test_episodes_that_a_dataset_holds_twice_are_named(tmp_path):
    data = rollout("Pendulum")[:, :60].exclude("collector")
    data[2] = data[0]
    save_dataset(data, tmp_path / "twice")
    assert found(tmp_path / "twice") == {("identical", "observation"): [120, 150]}


@chunked
def test_values_that_are_not_finite_are_named_once():
    data = rollout("Navigation")
    data["next", "agents", "reward"][0, 3, 1] = torch.inf
    data["agents", "action"][1, 8, 0, 0] = torch.nan
    data["state"][1, 9, 0] = torch.nan
    data["logits"] = torch.full((*data.shape, 2), -torch.inf)
    assert found(data, action_spec=_played("Navigation")[1].action_spec) == {
        ("non-finite", ("next", "agents", "reward")): [(0, 3)],
        ("non-finite", ("agents", "action")): [(1, 8)],
        ("non-finite", "state"): [(1, 9)],
    }


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Pendulum", "action", 2.5),
        ("CartPole", "action", 2),
        ("Navigation", ("agents", "action"), -3),
    ],
)
def test_actions_outside_the_spec_are_named(name, key, value):
    data, spec = rollout(name), _played(name)[1].action_spec
    data[key][1, 17] = value
    assert found(data, action_spec=spec) == {("action", key): [(1, 17)]}


def test_a_fraction_is_not_a_discrete_action():
    data = rollout("CartPole")
    data["action"] = data["action"].float()
    data["action"][0, 2] = 0.5
    assert found(data, action_spec=Categorical(2)) == {("action", "action"): [(0, 2)]}


def test_a_finding_counts_all_rows_but_lists_few():
    data = from_episodes([{"obs": np.arange(1501.0), "acts": [0] * 1500, "rews": [0] * 1500}])
    data["next", "reward"][:] = torch.nan
    (finding,) = audit(data)
    assert (finding.count, finding.rows) == (1500, list(range(1000)))
    assert '("next", "reward") at rows 0, 1, 2, 3, 4 and 1,495 more' in str(finding)


BUFFERS = {
    "plain": lambda: ReplayBuffer(LazyTensorStorage(1000)),
    "wrapped": lambda: ReplayBuffer(LazyMemmapStorage(200)),
    "list": lambda: ReplayBuffer(ListStorage(200)),
    "slices": lambda: ReplayBuffer(LazyTensorStorage(200), SliceSampler(slice_len=4)),
    "n-step": lambda: ReplayBuffer(LazyTensorStorage(200), n_step=3, gamma=0.9),
    "stored once": lambda: ReplayBuffer(LazyTensorStorage(200), store_once="observation"),
}


@pytest.mark.parametrize("_chunks", ["many chunks"], indirect=True)
@chunked
@pytest.mark.parametrize("kind", BUFFERS)
def test_faults_in_a_buffer_are_named_by_slot(kind):
    def filled(data):
        buffer = BUFFERS[kind]()
        return buffer, torch.cat([buffer.extend(part) for part in data.split(25, 1)], 1)

    data = rollout("CartPole, stacked")
    assert audit(filled(data)[0]) == []
    step = ends(data)[-1]
    data["next", "observation"][1, step] = data["observation"][1, step + 1]
    data["next", "reward"][0, 110] = torch.nan
    data["is_init"][2, ends(data, 2)[-1] + 1] = False
    jump = 100 if 100 not in ends(data, 0) else 101
    data["observation"][0, jump + 1] += 1
    buffer, slots = filled(data)
    assert found(buffer) == {
        ("reset-leak", ("next", "observation")): [slots[1, step]],
        ("non-finite", ("next", "reward")): [slots[0, 110]],
        ("flags", "is_init"): [slots[2, ends(data, 2)[-1] + 1]],
        ("continuity", ("next", "observation")): [slots[0, jump]],
    }


def test_a_buffer_may_hold_flattened_batches_and_changing_numbers_of_envs():
    data = rollout("CartPole")
    flat = BUFFERS["wrapped"]()
    for part in data.split(7, 1):
        flat.extend(part.reshape(-1))
    assert audit(flat) == []
    changing = BUFFERS["slices"]()
    changing.extend(data[:, :40].exclude("collector"))
    changing.extend(data[:2, 60:90].exclude("collector"))
    assert audit(changing) == []


def test_a_file_that_does_not_load_for_a_nan_can_be_audited(tmp_path):
    observations = np.random.default_rng(0).normal(size=(7, 2))
    observations[2, 1] = np.nan
    steps = {"acts": np.zeros(6), "rews": np.ones(6), "timeouts": np.arange(6) == 5}
    np.savez(tmp_path / "nan.npz", obs=observations, **steps)
    assert found(tmp_path / "nan.npz") == {
        ("non-finite", "observation"): [2],
        ("non-finite", ("next", "observation")): [1],
    }


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda data: data.to_dict(), {}, "come in a TensorDict"),
        (lambda data: data[0, 0], {}, "no batch dimension"),
        (lambda data: data[:, :0], {}, "no rows"),
        (lambda data: BUFFERS["plain"](), {}, "no rows"),
        (lambda data: data.exclude("next"), {}, "to find the episodes"),
        (lambda data: TensorDict(data.to_dict(), [3]), {}, "covers envs and time"),
        (lambda data: data, {"ignore": ["time_limit"]}, "Did you mean time-limit"),
        (lambda data: data, {"action_spec": Unbounded(3)}, r"has shape \(1,\)"),
        (lambda data: data, {"action_spec": Composite(push=Unbounded(1))}, '"push"'),
        (lambda data: data, {"action_spec": (-2, 2)}, "must be a spec"),
    ],
)
def test_what_cannot_be_audited_is_refused(change, options, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        audit(change(rollout("Pendulum")), **options)
