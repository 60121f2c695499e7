"""No illegal action reaches an env, wherever its mask is and whatever its action."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlkit.collectors import Collector
from rlkit.data import save_dataset
from rlkit.envs import GymEnv, PettingZooEnv, TransformedEnv, VecNorm, make_env
from rlkit.modules import MLP, StochasticActor
from rlkit.recipes import load_policy
from rlkit.specs import Binary, Categorical, Composite, Unbounded
from rlkit.testing import CountingEnv

VECTOR = Box(-1, 1, (2,))
# A space, the choices of each of its discrete elements, and those elements of an action.
ACTIONS = {
    "Discrete": (Discrete(3, start=-1), [3], lambda a: [a + 1]),
    "MultiDiscrete": (MultiDiscrete([[2], [4]]), [2, 4], lambda a: a.flatten()),
    "MultiBinary": (MultiBinary(3), [2, 2, 2], list),
    "Tuple": (spaces.Tuple([Discrete(2), VECTOR, Discrete(3)]), [2, 3], lambda a: a[::2]),
    "Dict": (spaces.Dict(move=Discrete(3)), [3], lambda a: [a["move"]]),
}


class Masked(gymnasium.Env):
    """One choice of each element is legal at a time, and any other raises."""

    def __init__(self, action="Discrete", where="info", form=np.concatenate, mask_space=None):
        self.action_space, self.sizes, self.elements = ACTIONS[action]
        self.where, self.form, self.observation_space = where, form, VECTOR
        if where == "observation":
            mask_space = mask_space or MultiBinary(sum(self.sizes))
            self.observation_space = spaces.Dict(x=VECTOR, action_mask=mask_space)
        if where == "method":
            self.action_masks = lambda: self.mask

    def look(self):
        self.legal = [self.np_random.integers(n) for n in self.sizes]
        rows = [np.eye(n, dtype=np.int8)[i] for n, i in zip(self.sizes, self.legal, strict=True)]
        self.mask, x = self.form(rows), self.np_random.uniform(-1, 1, 2).astype("f")
        key = {"observation": "x", "undeclared": "observation"}.get(self.where)
        info = {"action_mask": self.mask} if self.where == "info" and self.time < 4 else {}
        return ({key: x, "action_mask": self.mask} if key else x), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert list(self.elements(action)) == self.legal, "illegal"
        self.time += 1
        observation, info = self.look()
        return observation, 1.0, self.time == 4, False, info


def plays_legally(make, summary):
    env, policy = make(), load_policy(summary["out"])[0]
    observation, info = env.reset()
    for _ in range(3):
        info = {"action_mask": env.action_masks()} if env.where == "method" else info
        observation, *_, info = env.step(policy.predict(observation, info))
    return summary["eval_return"] == 4


@pytest.mark.parametrize("where", ["observation", "info", "method", "undeclared"])
@pytest.mark.parametrize("action", ACTIONS)
def test_ppo_random_actions_and_predict_honour_it(action, where, train):
    make = partial(Masked, action, where)
    assert GymEnv(make()).rollout(12, break_when_any_done=False).shape == (12,)
    assert plays_legally(make, train("ppo", make, frames=32))


@pytest.mark.parametrize("where", ["observation", "info", "method"])
@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_exploration_honours_it(algorithm, where, train):
    make = partial(Masked, "Discrete", where)
    assert plays_legally(make, train(algorithm, make, frame_stack=2))


@pytest.mark.parametrize(
    ("action", "where", "form", "space"),
    [
        ("MultiBinary", "observation", np.stack, MultiBinary([3, 2])),
        ("MultiBinary", "observation", lambda r: np.concatenate(r, dtype="f"), Box(0, 1, (6,))),
        ("MultiDiscrete", "observation", tuple, spaces.Tuple([MultiBinary(2), MultiBinary(4)])),
        ("Tuple", "info", lambda rows: (rows[0], None, rows[1]), None),
        ("Dict", "info", lambda rows: {"move": rows[0]}, None),
        ("Discrete", "method", lambda rows: rows[0].astype(bool).tolist(), None),
    ],
)
def test_it_may_have_any_form(action, where, form, space, train):
    make = partial(Masked, action, where, form, space)
    assert GymEnv(make()).rollout(12, break_when_any_done=False).shape == (12,)
    assert plays_legally(make, train("ppo", make, frames=32))


@pytest.mark.parametrize("where", ["info", "method"])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_vector_env_has_it_too(kind, mode, where):
    members = [
        lambda n=n: gymnasium.wrappers.TimeLimit(Masked("MultiDiscrete", where), n) for n in (3, 9)
    ]
    with GymEnv(kind(members, autoreset_mode=mode)) as env:
        assert env.rollout(12, break_when_any_done=False)["next", "done"].sum() == 4 + 3


def test_the_log_probability_of_a_random_action_counts_only_legal_ones():
    env = GymEnv(Masked("MultiDiscrete", form=lambda rows: [*rows[0], 1, 0, 1, 1]))
    env.gym_env.elements = lambda action: env.gym_env.legal
    actor = StochasticActor(MLP(2, 6), env.action_spec)
    batch = next(iter(Collector(env, actor, frames_per_batch=40, init_random_frames=40)))
    assert torch.allclose(batch["action_log_prob"].exp(), torch.tensor(1 / 3))
    assert batch["action"][:, 1].unique().tolist() == [0, 2, 3]


@pytest.mark.parametrize("algorithm", ["bc", "cql", "iql"])
@pytest.mark.parametrize("kept", [True, False])
def test_an_offline_policy_honours_it_even_if_the_data_lack_it(algorithm, kept, train):
    data = GymEnv(Masked()).rollout(20, break_when_any_done=False)
    save_dataset(data if kept else data.exclude("action_mask", ("next", "action_mask")), "data")
    assert plays_legally(Masked, train(algorithm, Masked, dataset="data"))


class Stuck(Masked):
    def look(self):
        self.form = (lambda rows: 0 * rows[0]) if self.time == 2 else np.concatenate
        return super().look()


class Late(Masked):
    def reset(self, **options):
        self.elements = lambda action: self.legal
        return super().reset(**options)[0], {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Stuck, '"action_mask" from Stuck allows no action in env 0 at step 2 of an episode'),
        (partial(Stuck, where="observation"), "allows no action"),
        (partial(Masked, form=lambda rows: rows[0][:2]), r"has 2 entries.*has 3 choices"),
        (partial(Masked, "MultiBinary", "observation", None, MultiBinary(3)), "two for a bit"),
        (partial(Masked, form=lambda rows: rows[0] - 1.0), "holds 1 for each legal choice"),
        (Late, "Return it from reset too"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make_env(make, 2).rollout(4)


def test_so_is_an_empty_one_in_an_rlkit_env():
    observed = Composite(x=Unbounded(1), action_mask=Binary(2))
    env = CountingEnv(observation_spec=observed, action_spec=Categorical(2), batch_size=(2,))
    with pytest.raises(ValueError, match="allows no action in env 0"):
        env.reset()


def test_looking_for_it_can_be_turned_off_and_leaves_the_random_stream_alone():
    assert "action_mask" not in GymEnv(Masked(), masks=False).observation_spec
    envs = Masked(), Masked()
    for env in envs:
        env.reset(seed=0)
    assert GymEnv(envs[0]).reset()["observation"].tolist() == envs[1].reset()[0].tolist()


def squad(action, where):
    """Unit i leaves after 2 + 3 i steps, and earns 1 a step."""

    class Squad(pytest.importorskip("pettingzoo").ParallelEnv):
        metadata, possible_agents = {"name": "squad"}, ["unit_0", "unit_1", "unit_2"]

        def __init__(self):
            self.units = {agent: Masked(action, where) for agent in self.possible_agents}
            self.state = {}  # As in PettingZoo's rock, paper, scissors.

        def observation_space(self, agent):
            return self.units[agent].observation_space

        def action_space(self, agent):
            return self.units[agent].action_space

        def look(self):
            seen = {agent: self.units[agent].reset() for agent in self.agents}
            return tuple({agent: pair[side] for agent, pair in seen.items()} for side in (0, 1))

        def reset(self, seed=None, options=None):
            self.agents, self.time = list(self.possible_agents), 0
            return self.look()

        def step(self, actions):
            self.time += 1
            rewards = {agent: self.units[agent].step(actions[agent])[1] for agent in self.agents}
            ended = {agent: self.time == 2 + 3 * int(agent[-1]) for agent in self.agents}
            seen, infos = self.look()
            self.agents = [agent for agent in self.agents if not ended[agent]]
            return seen, rewards, ended, {}, infos

    return Squad


@pytest.mark.parametrize("where", ["observation", "info", "undeclared"])
@pytest.mark.parametrize("action", ["Discrete", "MultiDiscrete", "Tuple"])
def test_each_agent_has_its_own_and_may_leave(action, where, train):
    kind = squad(action, where)
    assert PettingZooEnv(kind()).rollout(20).shape == (8,)
    summary = train("mappo", kind, central_critic=False, frames=32, frame_stack=2)
    assert summary["eval_return"] == (2 + 5 + 8) / 3
    env, policy = kind(), load_policy(summary["out"])[0]
    observations, infos = env.reset()
    while env.agents:
        observations, *_, infos = env.step(policy.predict(observations, infos))


def test_an_agent_that_has_left_adds_nothing_to_the_statistics():
    norm = VecNorm([("unit", "observation")], clip=None)
    env = PettingZooEnv(squad("Discrete", "info")())
    seen, look = [], env.pettingzoo_env.look
    env.pettingzoo_env.look = lambda: seen.append(look()) or seen[-1]
    TransformedEnv(env, norm).rollout(8)
    moments = norm.statistics(("unit", "observation"))
    for row, agent in enumerate(env.group_map["unit"]):
        own = np.array([observations[agent] for observations, _ in seen if agent in observations])
        np.testing.assert_allclose(moments.mean[row], own.mean(0), atol=1e-6)
        np.testing.assert_allclose(moments.var[row], own.var(0), atol=1e-6)
