"""What the settings of all recipes share."""

from dataclasses import fields

import pytest

from rlkit.recipes.common.registry import ALGORITHMS, find_recipe


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_misspelt_choice_is_refused_by_name(algorithm):
    config = find_recipe(algorithm).Config
    choices = [field for field in fields(config) if "Literal" in str(field.type)]
    assert choices
    for field in choices:
        typo = ("typo",) if isinstance(field.default, tuple) else "typo"
        with pytest.raises(ValueError, match=f"^{field.name} .* but got .*typo"):
            config(env="Pendulum-v1", **{field.name: typo})


@pytest.mark.parametrize(
    ("algorithm", "env", "frames"),
    [
        ("ppo", "CartPole-v0", 100_000),
        ("ppo", "CartPoleSwingUp-v1", 1_000_000),
        ("sac", "Pendulum-v1", 20_000),
        ("mappo", "mpe2/simple_spread_v4", 80_000),
    ],
)
def test_tuned_settings_go_by_the_envs_name_without_its_version(algorithm, env, frames):
    assert find_recipe(algorithm).defaults(env).frames == frames
    assert find_recipe(algorithm).defaults(env, frames=77_000).frames == 77_000
