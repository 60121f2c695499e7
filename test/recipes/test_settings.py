"""What the settings of all recipes share."""

from dataclasses import asdict, dataclass, fields

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from rlkit.recipes import sac
from rlkit.recipes.common.registry import ALGORITHMS, find_recipe
from rlkit.training import SavedRun

ONLINE = [name for name in ALGORITHMS if hasattr(find_recipe(name).Config, "defaults_at")]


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
        ("ppo", "CartPole-v1", 100_000),
        ("ppo", "gymnasium:CartPole-v1", 100_000),
        ("sac", "Pendulum-v1", 20_000),
        ("mappo", "mpe2/simple_spread_v4", 80_000),
    ],
)
def test_a_known_task_has_its_preset(algorithm, env, frames):
    assert find_recipe(algorithm).defaults(env).frames == frames
    assert find_recipe(algorithm).defaults(env, frames=77_000).frames == 77_000


@pytest.mark.parametrize(
    ("env", "entry_point"),
    [
        ("CartPole-v7", "gymnasium.envs.classic_control.cartpole:CartPoleEnv"),
        ("CartPole-v1", "my:Pole"),
        ("my:Pendulum-v1", "my:Pendulum"),
        ("PointCircle-v0", "my:Circle"),
        ("my:Pendulum", None),
        ("my:Hopper-v9", None),
        ("CartPoleSwingUp-v1", None),
    ],
)
def test_a_users_env_gets_no_preset_by_its_name(env, entry_point, monkeypatch):
    if entry_point:
        name = env.rpartition(":")[2]
        monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, entry_point))
    for recipe in map(find_recipe, ONLINE):
        assert asdict(recipe.defaults(env)) == asdict(recipe.defaults("my:Plant")) | {"env": env}


@pytest.mark.parametrize("algorithm", ONLINE)
def test_a_run_of_any_length_learns_and_has_no_biased_targets(algorithm):
    for env in "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "my:Plant":
        for frames in 2000, 50_000, 5_000_000:
            config = find_recipe(algorithm).defaults(env, frames=frames)
            assert getattr(config, "n_step", 1) == 1
            assert getattr(config, "init_random_frames", 0) <= frames / 2


def test_a_default_that_a_subclass_declares_holds_at_any_length(monkeypatch):
    @dataclass(kw_only=True)
    class Mine(sac.Config):
        lr: float = 0.05

    monkeypatch.setitem(gymnasium.registry, "Plant-v0", EnvSpec("Plant-v0", "my:Plant"))
    config = Mine.tuned("Plant-v0", {"Plant": {"frames": 8000}})
    assert config.lr == 0.05
    assert config.tau == sac.defaults("Plant-v0", frames=8000).tau != sac.Config.tau


def test_an_extended_run_keeps_the_defaults_of_its_first_length(tmp_path):
    small = {"out": str(tmp_path), "resume": True, "compile": False, "eval_episodes": 1}
    small |= {"backend": "native", "num_envs": 256, "updates_per_frame": 1e-3, "progress": False}
    short, long = (sac.defaults("Pendulum-v1", frames=n, **small) for n in (2048, 32_768))
    assert short.hidden_sizes != long.hidden_sizes
    sac.train(short)
    assert sac.train(long)["frames"] == 32_768
    saved = SavedRun(tmp_path).settings
    assert (saved["hidden_sizes"], saved["lr"]) == (short.hidden_sizes, short.lr)
