import importlib
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit.collectors import Collector
from rlkit.envs import (
    CatFrames,
    ParallelEnv,
    PettingZooEnv,
    SerialEnv,
    TransformedEnv,
    check_env_specs,
    make_env,
    spawn_seeds,
)
from rlkit.modules import MLP, StochasticActor
from rlkit.specs import Binary, Categorical

pettingzoo = pytest.importorskip("pettingzoo")


def mpe(name, **options):
    pytest.importorskip("mpe2")
    return importlib.import_module(f"mpe2.{name}").parallel_env(max_cycles=5, **options)


class Leavers(pettingzoo.ParallelEnv):
    """Agent i leaves after i + 1 steps, and may only take the action `(time + i) % 3`."""

    replay_safe = True

    def __init__(self, mask_in="observation", flags=True, start=0):
        self.possible_agents = ["p_0", "p_1", "p_2"]
        self.mask_in, self.flags, self.start, self.closes = mask_in, flags, start, 0

    def observation_space(self, agent):
        box = spaces.Box(1, 9, (1,))
        masked = spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3))
        return masked if self.mask_in == "observation" else box

    def action_space(self, agent):
        return spaces.Discrete(3, start=self.start)

    def observe(self):
        seen = np.array([self.time + 1.0])
        masks = {a: np.eye(3, dtype=np.int8)[(self.time + int(a[-1])) % 3] for a in self.agents}
        if self.mask_in == "info":
            return dict.fromkeys(masks, seen), {a: {"action_mask": m} for a, m in masks.items()}
        return {a: {"observation": seen, "action_mask": m} for a, m in masks.items()}, {}

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe()

    def step(self, actions):
        assert actions == {a: (self.time + int(a[-1])) % 3 + self.start for a in self.agents}
        self.time += 1
        observations, infos = self.observe()
        leaver, *self.agents = self.agents
        ends = [{leaver: bool(self.agents)}, {leaver: not self.agents}] if self.flags else [{}, {}]
        return observations, dict.fromkeys(actions, 1.0), *ends, infos

    def close(self):
        self.closes += 1


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("simple_spread_v4", {"agent": 3}),
        ("simple_tag_v4", {"adversary": 3, "agent": 1}),
        ("simple_speaker_listener_v4", {"speaker": 1, "listener": 1}),
    ],
)
@pytest.mark.parametrize("continuous", [False, True])
def test_two_episodes_match_raw_pettingzoo(name, groups, continuous):
    env = PettingZooEnv(mpe(name, continuous_actions=continuous))
    raw = mpe(name, continuous_actions=continuous)
    assert {key: len(agents) for key, agents in env.group_map.items()} == groups
    with warnings.catch_warnings(action="error"):
        check_env_specs(env, steps=6)
    env.set_seed(4)
    data = env.rollout(10, break_when_any_done=False)

    def by_agent(td, key):
        places = env.group_map.items()
        return {a: td[g, key][i].numpy()[()] for g, agents in places for i, a in enumerate(agents)}

    observations, _ = raw.reset(seed=4)
    for td in data.unbind(0):
        np.testing.assert_equal(by_agent(td, "observation"), observations)
        observations, rewards, terminations, truncations, _ = raw.step(by_agent(td, "action"))
        after = td["next"]
        np.testing.assert_equal(by_agent(after, "observation"), observations)
        np.testing.assert_equal(after["state"].numpy(), raw.state())
        theirs = {"reward": rewards, "terminated": terminations, "truncated": truncations}
        for key, values in theirs.items():
            ours = {agent: value.item() for agent, value in by_agent(after, key).items()}
            assert ours == pytest.approx(dict(values), abs=1e-5)
        assert (after["truncated"].item(), after["terminated"].item()) == (not raw.agents, False)
        if not raw.agents:
            observations, _ = raw.reset()


@pytest.mark.parametrize("mask_in", ["observation", "info"])
@pytest.mark.parametrize("start", [0, -1])
def test_agents_leave_early_and_masks_are_honoured(mask_in, start):
    env = PettingZooEnv(Leavers(mask_in, start=start))
    assert env.action_spec["p", "action"] == Categorical(3, 3, start=start)
    assert env.observation_spec["p", "action_mask"] == Binary((3, 3))
    assert "state" not in env.observation_spec
    check_env_specs(env, steps=4)
    data = env.rollout(6, break_when_any_done=False)
    expected = {
        ("p", "active"): [[1, 1, 1], [0, 1, 1], [0, 0, 1]],
        ("next", "p", "reward"): [[1, 1, 1], [0, 1, 1], [0, 0, 1]],
        ("next", "p", "observation"): [[2, 2, 2], [2, 3, 3], [2, 3, 4]],
        ("next", "p", "terminated"): [[1, 0, 0], [1, 1, 0], [1, 1, 0]],
        ("next", "p", "truncated"): [[0, 0, 0], [0, 0, 0], [0, 0, 1]],
        ("next", "done"): [0, 0, 1],
    }
    for key, values in expected.items():
        assert data[key].squeeze(-1).tolist() == 2 * values, key
    assert data["p", "action_mask"][1, 0].all()


def test_an_agent_that_vanishes_without_a_flag_has_terminated():
    data = PettingZooEnv(Leavers(flags=False)).rollout(9)
    assert data["next", "p", "terminated"].sum((1, 2)).tolist() == [1, 2, 3]


def test_a_batch_equals_its_members():
    def make():
        return PettingZooEnv(mpe("simple_tag_v4"))

    def stay(td):
        for group in ("adversary", "agent"):
            td[group, "action"] = torch.ones(td[group].shape, dtype=torch.int64)
        return td

    batch = SerialEnv(2, make)
    batch.set_seed(4)
    data = batch.rollout(7, stay, break_when_any_done=False)
    assert data["adversary"].batch_size == (2, 7, 3)
    for row, seed in enumerate(spawn_seeds(4, 2)):
        env = make()
        env.set_seed(seed)
        assert (env.rollout(7, stay, break_when_any_done=False) == data[row]).all()
    assert batch.call("max_cycles") == [5, 5]


def test_group_map_sets_names_and_order():
    order = {"odd": ["agent_1"], "even": ["agent_2", "agent_0"]}
    env = PettingZooEnv(mpe("simple_spread_v4"), group_map=order, return_state=False)
    td, (observations, _) = env.reset(seed=4), mpe("simple_spread_v4").reset(seed=4)
    assert set(td.keys()) == {"odd", "even", "is_init"}
    np.testing.assert_equal(td["even", "observation"][0].numpy(), observations["agent_2"])


@pytest.mark.parametrize(
    ("group_map", "message"),
    [
        ({"all": ["speaker_0", "listener_0"]}, "equal spaces.*speaker_0.*listener_0"),
        ({"one": ["speaker_0"]}, "each of"),
        ({"a": ["speaker_0"], "b": ["speaker_0"]}, "once"),
        ({"a": ["speaker_0"], "b": ["listener_0"], "c": []}, "empty"),
    ],
)
def test_bad_groups_are_refused(group_map, message):
    with pytest.raises(ValueError, match=message):
        PettingZooEnv(mpe("simple_speaker_listener_v4"), group_map=group_map)


def test_make_env_names_the_options_that_only_gymnasium_has():
    assert make_env(Leavers, cost=None, from_pixels=False).batch_size == (1,)
    with pytest.raises(ValueError, match="PettingZoo env, for which there is no cost="):
        make_env(Leavers, cost="price")


def test_the_turn_based_api_is_refused():
    with pytest.raises(TypeError, match="parallel_env"):
        PettingZooEnv(mpe("simple_spread_v4").aec_env)


def test_agents_that_join_late_are_refused():
    class Late(Leavers):
        def reset(self, seed=None, options=None):
            result = super().reset()
            self.agents.pop()
            return result

    with pytest.raises(ValueError, match=r"p_2.*did not start"):
        PettingZooEnv(Late()).reset()


def test_a_restored_collector_goes_on_after_agents_have_left():
    saved, restored = (Collector(PettingZooEnv(Leavers()), frames_per_batch=2) for _ in range(2))
    next(iter(saved))
    restored.load_state_dict(saved.state_dict())
    batch = next(iter(restored))
    assert batch["is_init"].flatten().tolist() == [False, True]
    assert (batch == next(iter(saved))).all()


def test_the_simulator_is_closed_once():
    with PettingZooEnv(Leavers()) as env:
        env.close()
    assert env.pettingzoo_env.closes == 1


def test_a_masked_actor_traces_around_it():
    key = ("p", "observation")
    env = TransformedEnv(PettingZooEnv(Leavers()), CatFrames(2, in_keys=[key]))
    actor = StochasticActor(MLP(2, 3, [4]), env.action_spec, in_keys=[key])
    collector = Collector(env, actor, frames_per_batch=6, total_frames=18, compile="strict")
    for batch in collector:  # The env itself asserts that each action is the allowed one.
        assert batch["p", "action_log_prob"][batch["p", "active"].squeeze(-1)].eq(0).all()
    assert collector._graphs["act"].compilations == 1


class SavedLeavers(Leavers):
    def state_dict(self):
        return {"agents": self.agents, "time": self.time}

    def load_state_dict(self, state):
        self.agents, self.time = state["agents"], state["time"]


@pytest.mark.parametrize("in_a_worker", [False, True])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_agent_that_has_left_stays_out_after_a_load(in_a_worker):
    def make():
        return PettingZooEnv(SavedLeavers())

    member = (lambda: ParallelEnv(1, make, start_method="fork")) if in_a_worker else make
    with SerialEnv(1, member) as saved, SerialEnv(1, member) as loaded:
        _, root = saved.step_and_maybe_reset(saved.rand_action(saved.reset()))
        loaded.load_state_dict(saved.state_dict())
        after = loaded.step(loaded.rand_action(root))["next", "p"]
    assert after["terminated"].flatten().tolist() == [True, True, False]
    assert after["reward"].flatten().tolist() == [0, 1, 1]
    assert after["observation"].flatten().tolist() == [2, 3, 3]


def test_an_agent_that_stays_listed_after_its_end_stays_ended():
    class Lingering(Leavers):
        def step(self, actions):
            self.time += 1
            observations, infos = self.observe()
            return observations, dict.fromkeys(actions, 1.0), {"p_0": self.time == 1}, {}, infos

    after = PettingZooEnv(Lingering()).rollout(3)["next", "p"][:, 0]
    assert after["terminated"].flatten().tolist() == [True] * 3
    assert after["reward"].flatten().tolist() == [1, 0, 0]
