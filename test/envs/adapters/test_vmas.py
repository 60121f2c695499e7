"""`VmasEnv` beside VMAS itself."""

import random
from importlib import import_module

import numpy as np
import pytest
import torch

from rlkit.envs import VmasEnv, make_env
from rlkit.recipes import load_policy, qmix
from rlkit.specs import Bounded, Categorical
from rlkit.testing import assert_same, check_rollout

vmas = pytest.importorskip("vmas")
Navigation = import_module("vmas.scenarios.navigation").Scenario


class Brief(Navigation):
    def done(self):
        return self.world.agents[0].state.vel[:, 0] > 0.05


class Uneven(Navigation):
    """Two agents whose names differ only in a number, but who observe different things."""

    def observation(self, agent):
        more = {"reward": agent.state.vel} if agent.name == "agent_1" else {}
        return {"place": agent.state.pos, **more}


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        (Brief, {"n_agents": 2}),
        ("simple_speaker_listener", {"continuous_actions": False}),
        ("simple_tag", {"continuous_actions": False, "multidiscrete_actions": True}),
    ],
)
def test_it_gives_what_vmas_does_for_the_same_seed(scenario, options):
    made = (lambda: scenario) if isinstance(scenario, str) else scenario
    env = VmasEnv(made(), 8, max_episode_steps=4, **options)
    env.set_seed(5)
    data = env.rollout(10, break_when_any_done=False)
    check_rollout(env, data)

    def listed(td, key):
        return [each for group in env.group_map for each in td[group, key].clone().unbind(1)]

    bare = vmas.make_env(made(), 8, max_steps=4, terminated_truncated=True, **options)
    seen = bare.reset(seed=5)
    for step in data.unbind(1):
        torch.testing.assert_close(listed(step, "observation"), seen)
        seen, rewards, terminated, truncated, _ = bare.step(listed(step, "action"))
        torch.testing.assert_close(listed(step["next"], "observation"), seen)
        torch.testing.assert_close(listed(step["next"], "reward"), [r[:, None] for r in rewards])
        assert step["next", "terminated"][:, 0].equal(terminated)
        assert step["next", "truncated"][:, 0].equal(truncated)
        if (done := terminated | truncated).all():
            seen = bare.reset()
        for row in () if done.all() else done.nonzero().flatten().tolist():
            seen = bare.reset_at(row)
    assert data["next", "terminated"].any() == (scenario is Brief)


def test_each_env_has_a_random_stream_of_its_own():
    def steps(disturbed):
        env, other = (VmasEnv("simple", 2, max_episode_steps=2) for _ in range(2))
        env.set_seed(0)
        env.rollout(3, break_when_any_done=False)
        if disturbed:
            other.reset(seed=1)
            vmas.make_env("simple", 2, seed=2)
        return env.rollout(3, break_when_any_done=False)

    def globals_():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = globals_()
    assert_same(steps(True), steps(False))
    assert globals_() == before
    assert (VmasEnv("simple", 2).reset() != VmasEnv("simple", 2).reset()).any()


def test_unequal_agents_are_kept_apart():
    env = VmasEnv(Uneven(), 2, n_agents=2)
    assert env.group_map == {"agent_0": ["agent_0"], "agent_1": ["agent_1"]}
    keys = [("agent_0", "place"), ("agent_1", "place"), ("agent_1", "observed_reward")]
    assert list(env.observation_spec.leaves()) == keys
    check_rollout(env, env.rollout(2))
    with pytest.raises(ValueError, match="must have equal spaces"):
        VmasEnv(Uneven(), 2, n_agents=2, group_map={"all": ["agent_0", "agent_1"]})


def test_a_group_map_may_reorder_the_agents():
    usual = VmasEnv("navigation", 2, n_agents=2)
    turned = VmasEnv("navigation", 2, n_agents=2, group_map={"agent": ["agent_1", "agent_0"]})
    td = usual.step(usual.rand_action(usual.reset(seed=0)))
    other = turned.step(
        turned.reset(seed=0).set(("agent", "action"), td["agent", "action"].flip(1))
    )
    key = "next", "agent", "observation"
    assert other[key].flip(1).equal(td[key])


def test_ids_have_a_time_limit_and_take_options():
    env = make_env("vmas/simple_spread", 3)
    assert (env.time_limit, env.action_spec["agent", "action"]) == (100, Bounded(-1, 1, (3, 2)))
    env = make_env("vmas/simple", 3, max_episode_steps=2, env_kwargs={"continuous_actions": False})
    assert env.action_spec["agent", "action"] == Categorical(9, (1,))
    assert env.rollout(9).shape == (3, 2)
    with pytest.raises(ValueError, match=r"no scenario 'navigaton'.*navigation"):
        make_env("vmas/navigaton")
    with pytest.raises(ValueError, match="max_episode_steps"):
        make_env("vmas/simple", env_kwargs={"max_steps": 3})


def test_it_draws_an_agent_where_it_is():
    env = VmasEnv("navigation", 1, n_agents=1)
    x, y = env.reset(seed=0)["agent", "observation"][0, 0, :2].tolist()
    frame = env.render()
    assert (frame.shape, frame.dtype) == ((400, 400, 3), np.uint8)
    assert frame[round(200 - y / 1.2 * 200), round(200 + x / 1.2 * 200)].min() < 200
    assert (frame == 255).mean() > 0.95


def test_qmix_takes_discrete_actions_and_predicts_by_the_agents_names(tmp_path):
    size = {"frames": 32, "num_envs": 2, "init_random_frames": 16, "max_episode_steps": 4}
    quiet = {"eval_episodes": 1, "compile": False, "progress": False, "out": str(tmp_path)}
    assert qmix.train(qmix.defaults("vmas/simple_speaker_listener", **size, **quiet))["updates"]
    bare = vmas.make_env("simple_speaker_listener", 1, continuous_actions=False, dict_spaces=True)
    actions = load_policy(tmp_path)[0].predict({k: seen[0] for k, seen in bare.reset().items()})
    assert bare.action_space.contains(actions)
