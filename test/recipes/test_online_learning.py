"""The rows of the learning table: the median, over three seeds, of 100 evaluation episodes."""

from statistics import median

import pytest

from rlkit.recipes.common.registry import find_recipe

pytestmark = pytest.mark.slow

NO_VELOCITIES = {"observe": (0, 2)}


@pytest.fixture
def score(tmp_path):
    def run(algorithm, env, budget, changes, summary=median):
        recipe, returns = find_recipe(algorithm), []
        for seed in range(3):
            out = str(tmp_path / str(seed))
            config = recipe.defaults(env, seed=seed, out=out, progress=False, **changes)
            assert (config.frames, config.eval_episodes) == (budget, 100)
            returns.append(recipe.train(config)["eval_return"])
        return summary(returns)

    return run


@pytest.mark.parametrize(
    ("algorithm", "env", "budget", "changes", "reach"),
    [
        ("dqn", "CartPole-v1", 100_000, {}, 475),
        ("dqn", "CartPole-v1", 100_000, {"distribution": "c51"}, 475),
        ("dqn", "CartPole-v1", 100_000, {"distribution": "qr"}, 475),
        ("sac", "CartPole-v1", 20_000, {}, 475),
        ("a2c", "CartPole-v1", 500_000, {}, 475),
        ("reinforce", "CartPole-v1", 500_000, {}, 475),
        ("sac", "Pendulum-v1", 20_000, {}, -180),
        ("td3", "Pendulum-v1", 20_000, {}, -180),
        ("ddpg", "Pendulum-v1", 20_000, {}, -180),
        ("redq", "Pendulum-v1", 5000, {}, -200),
        ("ppo", "Acrobot-v1", 100_000, {}, -90),
        ("dqn", "Acrobot-v1", 100_000, {}, -90),
    ],
    ids=str,
)
def test_it_learns(score, algorithm, env, budget, changes, reach):
    assert score(algorithm, env, budget, changes) >= reach


def test_the_entropy_bonus_does_not_keep_sac_from_a_goal_that_ends_the_episode(score):
    """The best policy reaches FrozenLake's goal in 74% of the episodes."""
    assert score("sac", "FrozenLake-v1", 20_000, {"frames": 20_000}) >= 0.5


def test_with_a_memory_ppo_needs_no_velocities(score):
    assert score("ppo", "CartPole-v1", 100_000, {**NO_VELOCITIES, "recurrent": "lstm"}, min) >= 475


def test_without_a_memory_hidden_velocities_defeat_ppo(score):
    assert score("ppo", "CartPole-v1", 100_000, NO_VELOCITIES) < 100
