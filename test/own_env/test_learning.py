"""What the defaults learn on envs that no preset knows, on each of three seeds."""

import importlib

import pytest

from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import find_recipe

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", range(3))]


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("ppo", "Boiler", {"frames": 200_000}),
        ("sac", "Boiler", {"frames": 30_000}),
        ("ppo", "Workshop", {"frames": 200_000}),
        ("dqn", "Workshop", {}),
        ("ppo", "Catcher", {"frames": 40_000}),
        ("dqn", "Catcher", {"frames": 30_000}),
    ],
    ids=str,
)
def test_it_closes_the_gap_from_random_play_to_a_script(algorithm, env, changes, seed):
    own, recipe = importlib.import_module("own_envs"), find_recipe(algorithm)
    kind = getattr(own, env)
    recipe.train(recipe.defaults(kind, seed=seed, out="run", progress=False, **changes))
    *_, share = own.gap_closed(kind(), load_policy("run")[0])
    print(f"{algorithm} on {env}, seed {seed}: {share:.1%} of the gap")
    assert share >= 0.9


def test_ppo_lands_on_the_moon(seed):
    pytest.importorskip("Box2D")
    recipe = find_recipe("ppo")
    summary = recipe.train(recipe.defaults("LunarLander-v3", seed=seed, out="run", progress=False))
    assert summary["backend"] == "gymnasium"
    assert summary["eval_return"] >= 200
