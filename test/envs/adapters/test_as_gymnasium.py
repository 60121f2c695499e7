import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from rlkit.envs import (
    CartPoleEnv,
    EnvBase,
    GymEnv,
    NavigationEnv,
    PendulumEnv,
    Rename,
    RescaleAction,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    as_gymnasium,
    spawn_seeds,
)
from rlkit.specs import Bounded, Categorical, Composite, OneHot

KEYS = ["observation", "action", "reward"]


class Echo(EnvBase):
    """Observes its last action."""

    SPEC = Composite(hot=OneHot(3), arm={"gear": Categorical(3, start=-1), "x": Bounded(0, 1, 2)})

    def __init__(self, batch_size=()):
        super().__init__(Composite(last=self.SPEC), self.SPEC, batch_size=batch_size)

    def _reset(self, mask):
        return {"last": self.SPEC.rand(self.batch_size, generator=self.rng)}

    def _step(self, td):
        return {"last": td.select("hot", "arm"), "reward": 1.0}


def nested():
    move = Rename(KEYS, [("team", key) for key in KEYS])
    return TransformedEnv(PendulumEnv(), RescaleAction(), StepCounter(5), move)


@pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")  # Advice on the choice of bounds.
@pytest.mark.parametrize(
    "make", [CartPoleEnv, PendulumEnv, Echo, nested, lambda: GymEnv("Blackjack-v1")]
)
def test_gymnasium_accepts_it(make):
    check_env(as_gymnasium(make()))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_there_and_back_is_the_same_env(env_id):
    original, ours = gymnasium.make(env_id), as_gymnasium(GymEnv(env_id))
    assert ours.observation_space == original.observation_space
    assert ours.action_space == original.action_space
    np.testing.assert_equal(ours.reset(seed=4)[0], original.reset(seed=4)[0])
    original.action_space.seed(4)
    done = False
    while not done:
        action = original.action_space.sample()
        got, expected = ours.step(action), original.step(action)
        np.testing.assert_equal((got[0], *got[2:4]), (expected[0], *expected[2:4]))
        assert got[1] == pytest.approx(expected[1])
        done = got[2] or got[3]


@pytest.mark.parametrize("batch", [(), (4,)])
def test_one_hot_nested_and_shifted_values_survive(batch):
    env = as_gymnasium(Echo(batch))
    single = env.single_action_space if batch else env.action_space
    assert (single["hot"], single["arm"]["gear"]) == (
        spaces.Discrete(3),
        spaces.Discrete(3, start=-1),
    )
    env.reset()
    env.action_space.seed(4)
    for _ in range(5):
        action = env.action_space.sample()
        observation = env.step(action)[0]
        assert observation in env.observation_space
        np.testing.assert_equal(observation["last"], action)


def test_a_batch_is_a_vector_env_that_keeps_final_observations():
    def push(td):
        return td.set("action", torch.tensor([0, 1, 1]))

    def make():
        return TransformedEnv(CartPoleEnv(batch_size=3), StepCounter(9))

    direct, vector = make(), as_gymnasium(make())
    assert isinstance(vector, gymnasium.vector.VectorEnv)
    rollouts = []
    for env in (direct, GymEnv(vector)):
        env.set_seed(4)
        rollouts.append(env.rollout(30, push, break_when_any_done=False))
    assert rollouts[0]["next", "terminated"].any() & rollouts[0]["next", "truncated"].any()
    assert (rollouts[0] == rollouts[1]).all()
    counts = vector.step(np.zeros(3, int))[0]["step_count"]
    after, _ = vector.reset(options={"reset_mask": np.array([True, False, False])})
    assert after["step_count"].tolist() == [[0], *counts[1:].tolist()]


def test_stable_baselines_trains_on_it():
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.PPO("MlpPolicy", as_gymnasium(CartPoleEnv()), n_steps=128, n_epochs=1, seed=4)
    episodes = model.learn(128).ep_info_buffer
    assert episodes
    assert all(episode["r"] == episode["l"] for episode in episodes)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_closing_reaches_the_env(batch):
    env = CartPoleEnv(batch_size=batch)
    as_gymnasium(env).close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_what_gymnasium_cannot_express_is_refused():
    with pytest.raises(ValueError, match="one reward a step, but this env has 3"):
        as_gymnasium(NavigationEnv())
    with pytest.raises(ValueError, match="one batch dimension"):
        as_gymnasium(CartPoleEnv(batch_size=(2, 2)))
    with pytest.raises(TypeError, match="rlkit env"):
        as_gymnasium(gymnasium.make("CartPole-v1"))


@pytest.mark.slow
def test_stable_baselines_learns_on_it():
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.PPO("MlpPolicy", as_gymnasium(CartPoleEnv()), n_steps=512, seed=4).learn(8192)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-10:]) > 80  # Random: 22.


@pytest.mark.parametrize("batched", [False, True])
def test_frames_come_from_the_simulator_under_transforms_and_batches(batched):
    def make():
        return GymEnv("CartPole-v1", render_mode="rgb_array")

    view = as_gymnasium(TransformedEnv(SerialEnv(2, make) if batched else make(), StepCounter()))
    view.reset(seed=0)
    assert (view.render_mode, view.metadata["render_fps"]) == ("rgb_array", 50)
    plain = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    plain.reset(seed=spawn_seeds(0, 2)[1] if batched else 0)
    assert np.array_equal(view.render()[1] if batched else view.render(), plain.render())


@pytest.mark.parametrize("make", [CartPoleEnv, lambda: SerialEnv(2, CartPoleEnv)])
def test_an_env_without_a_render_mode_says_how_to_get_one(make):
    with pytest.raises(ValueError, match='render_mode="rgb_array"'):
        as_gymnasium(make()).render()
