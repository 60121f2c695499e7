"""Recipes are made to be copied and subclassed, and refuse bad numbers before they start."""

import ast
import importlib
import math
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import torch

from rlkit.data import save_dataset
from rlkit.envs import PendulumEnv
from rlkit.objectives import SACLoss, TD3BCLoss
from rlkit.recipes import (
    ALGORITHMS,
    OfflineConfig,
    OffPolicyConfig,
    learn_from_dataset,
    learn_from_replay,
    load_policy,
    sac,
    td3bc,
)
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import Run

TINY = {
    "frames": 32, "num_envs": 2, "steps": 8, "epochs": 1, "minibatch_size": 8, "updates": 4,
    "init_random_frames": 16, "batch_size": 8, "updates_per_frame": 0.25, "hidden_sizes": (8,),
    "widths": (4,), "sample_steps": 1, "eval_episodes": 1, "curve_points": 0, "compile": False,
    "progress": False, "backend": "native", "anneal_lr": True, "max_episode_steps": 5,
    "start_method": "fork",
}  # fmt: skip
ENVS = {"dqn": "CartPole-v1", "mappo": "Navigation-v0", "ppo-lag": "PointCircle-v0"}
ENVS |= {"pqn": "CartPole-v1", "qmix": "TwoStep-v0"}
every_recipe = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum") / "data"
    save_dataset(PendulumEnv().rollout(400, break_when_any_done=False), folder)
    return str(folder)


@pytest.fixture
def tiny(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)
    monkeypatch.setattr("rlkit.recipes.diffuser.plot_plans", lambda *arguments: None)

    def make(algorithm, **changes):
        recipe, settings = find_recipe(algorithm), TINY | {"dataset": dataset}
        known = {field.name for field in fields(recipe.Config)}
        settings = {name: value for name, value in settings.items() if name in known}
        settings |= {"out": str(tmp_path / "run"), **changes}
        return recipe.defaults(ENVS.get(algorithm, "Pendulum-v1"), **settings)

    return make


def source_of(algorithm):
    return Path(find_recipe(algorithm).__file__).read_text("utf-8")


@every_recipe
def test_a_recipe_imports_only_public_names_and_has_its_own_loop(algorithm):
    nodes = list(ast.walk(ast.parse(source_of(algorithm))))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlkit"):
            assert node.module.count(".") == 1
            public = importlib.import_module(node.module).__all__
            assert [each.name for each in node.names if each.name not in public] == []
    loops = [ast.unparse(node.iter) for node in nodes if isinstance(node, ast.For)]
    assert (
        sum(loop.startswith(("run.batches(", "run.updates(", "run.turns(")) for loop in loops) == 1
    )


def builders_of(config):
    if config.algorithm == "mappo":
        return {"make_env"}
    shared = {"make_env", "make_transforms", "make_learner", "schedule_lr"}
    if config.algorithm == "diffuser":
        return shared | {"make_optimizer"}
    if isinstance(config, OfflineConfig):
        critic = set() if config.algorithm == "bc" else {"make_critic"}
        return shared | critic | {"make_network", "make_optimizer", "make_batches"}
    shared |= {"make_training_env", "make_network"}
    if config.algorithm == "pqn":
        return shared | {"make_collector"}
    shared |= set() if config.algorithm in ("dqn", "qmix") else {"make_critic"}
    if isinstance(config, OffPolicyConfig):
        return shared | {"make_collector", "make_buffer", "make_scales", "schedule_beta"}
    return shared | {"make_actor"} | (set() if config.algorithm == "impala" else {"make_collector"})


@every_recipe
def test_a_subclass_overrides_the_builders(tiny, algorithm):
    config, called = tiny(algorithm), set()

    def override(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(type(config), name)(self, *args, **kwargs)

        return method

    own = type("Own", (type(config),), {name: override(name) for name in builders_of(config)})
    settings = {field.name: getattr(config, field.name) for field in fields(config)}
    find_recipe(algorithm).train(own(**settings))
    assert called == builders_of(config)


def with_replay(run, config):
    collector = sac.make_collector(config)
    critics = [config.make_critic(collector.env) for _ in range(2)]
    learn_from_replay(run, collector, SACLoss(collector.policy, critics, **config.loss_options))


def with_dataset(run, config):
    actor, critics = td3bc.make_policy(config), [config.make_critic() for _ in range(2)]
    options = {name: getattr(config, name) for name in ("alpha", "min_q_scale", "gamma")}
    learn_from_dataset(run, TD3BCLoss(actor, critics, **options), actor)


@pytest.mark.parametrize(
    ("algorithm", "learn", "changes"),
    [("sac", with_replay, {"prioritized": True, "frames": 64}), ("td3bc", with_dataset, {})],
)
def test_the_ready_made_loops_learn_what_the_recipes_do(tiny, tmp_path, algorithm, learn, changes):
    config = tiny(algorithm, **changes)
    find_recipe(algorithm).train(config)
    with Run(other := replace(config, out=str(tmp_path / "other"))) as run:
        learn(run, other)
    ours, theirs = (list(load_policy(each.out)[0].parameters()) for each in (config, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_users_own_setting_may_hold_any_number():
    @dataclass(kw_only=True)
    class Own(sac.Config):
        bonus: float = 0.0

    assert [Own(env="Pendulum-v1", bonus=x).bonus for x in (0.0, -1.0)] == [0, -1]


def test_a_default_that_a_dataclass_would_ignore_is_refused():
    class Plain(sac.Config):
        batch_size: int = 17

    @dataclass(kw_only=True)
    class Untyped(sac.Config):
        batch_size = 17

    for kind in Plain, Untyped:
        with pytest.raises(TypeError, match=f"{kind.__name__}.batch_size would be ignored"):
            kind(env="Pendulum-v1")


SIGNED = {
    "log_std_init", "target_entropy", "v_min", "v_max", "lagrange_thresh", "reward_shift",
    "termination_reward", "target_return", "target_cost", "stop_at_return",
}  # fmt: skip
# What makes a setting count.
ENABLED_BY = {
    "multiplier_lr": {"multiplier": "gradient"},
    "v_min": {"distribution": "c51", "v_max": 1.0},
    "v_max": {"distribution": "c51", "v_min": -2.0},
    "speed_limit": {"backend": "gymnasium"},
}


def numeric_settings():
    """Each recipe's own numbers, and those that it inherits for the first recipe that has them."""
    seen = set()
    for algorithm in ALGORITHMS:
        config = find_recipe(algorithm).Config
        for field in fields(config):
            owner = next(
                k for k in config.__mro__ if field.name in getattr(k, "__annotations__", ())
            )
            hint = str(field.type)
            is_number = re.search(r"\b(int|float)\b", hint)
            if is_number and field.name != "cost_limits" and (owner, field.name) not in seen:
                seen.add((owner, field.name))
                yield algorithm, field.name, hint


@every_recipe
def test_a_bad_number_is_refused_before_a_folder_is_made(tiny, tmp_path, monkeypatch, algorithm):
    class Started(Exception):
        pass

    def start(*args, **kwargs):
        raise Started

    for loop in "batches", "turns":
        monkeypatch.setattr(Run, loop, start)
    accepted = []
    for name, hint in (each[1:] for each in numeric_settings() if each[0] == algorithm):
        for number in [-1] * (name not in SIGNED) + [math.nan] * ("float" in hint):
            changes = {name: (number,) if "tuple" in hint else number, **ENABLED_BY.get(name, {})}
            try:
                find_recipe(algorithm).train(tiny(algorithm, **changes))
            except ValueError:
                continue
            except Started:
                accepted.append((name, number))
    assert accepted == []
    with pytest.raises(Started):
        find_recipe(algorithm).train(tiny(algorithm))


def test_the_page_that_helps_to_choose_names_every_recipe():
    page = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text("utf-8")
    assert [name for name in ALGORITHMS if f"`{name}`" not in page] == []
