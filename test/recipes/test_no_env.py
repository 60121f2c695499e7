"""Training, judging and deploying with a dataset and nothing else."""

import json
import re
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlkit.cli import main
from rlkit.data import DatasetInfo, from_episodes, load_dataset, load_table, save_dataset
from rlkit.recipes import bc, load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.specs import Bounded
from rlkit.training import SavedRun, export_policy

ALGORITHMS = ["bc", "td3bc", "cql", "iql", "bear", "plas", "diffuser"]
TINY = {"updates": 4, "batch_size": 8, "hidden_sizes": (8,), "estimate_updates": 2}
TINY |= {"compile": False, "progress": False, "eval_episodes": 1, "curve_points": 0}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains on a dataset or a path, and gives the settings and the summary."""
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)
    numbers = count()

    def run(algorithm, data, env="", **changes):
        folder, recipe = tmp_path / str(next(numbers)), find_recipe(algorithm)
        if not isinstance(data, str):
            save_dataset(data, data := f"{folder}-data")
        own = {"widths": (4,), "stride": 1, "sample_steps": 1} if algorithm == "diffuser" else {}
        config = recipe.defaults(
            env, **TINY | own | {"dataset": data, "out": str(folder)} | changes
        )
        return config, recipe.train(config)

    return run


def log(seen=(1, 0), acted=(1, 0), paid=(1, 0), width=3):
    """Twelve episodes of five steps, in units given as (factor, offset)."""
    rng = np.random.default_rng(0)
    return from_episodes(
        {
            "obs": np.polyval(seen, rng.normal(size=(6, width))),
            "actions": np.polyval(acted, rng.uniform(-1, 1, (5, 1))),
            "rewards": np.polyval(paid, rng.normal(size=5)),
        }
        for _ in range(12)
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_recipe_trains_and_is_judged_alike_in_any_units(train, algorithm):
    config, plain = train(algorithm, log(), gamma=0.5)
    other, scaled = train(algorithm, log((1e-4, 1e-3), (500, 1500), (1e3, 7e3)), gamma=0.5)
    assert SavedRun(config.out).summary() == plain
    assert "eval_return" not in plain
    returns = log()["next", "reward"].view(12, 5) @ 0.5 ** torch.arange(5)
    assert plain["logged_return"] == pytest.approx(returns.mean().item(), abs=1e-6)
    for name in "estimated_return", "estimated_return_low", "logged_return":
        assert (scaled[name] - 7e3 * 31 / 16) / 1e3 == pytest.approx(plain[name], abs=0.02)
    actions = []
    for run, seen in (config, np.ones(3)), (other, np.full(3, 1.1e-3)):
        shutil.rmtree(run.dataset)
        policy = load_policy(run.out)[0]
        torch.manual_seed(0)
        actions.append(policy.predict(seen))
    assert (actions[1] - 1500) / 500 == pytest.approx(actions[0], abs=2e-3)


def test_bounds_come_from_flags_or_the_recording_or_the_data(train, tmp_path):
    def bounds(data, **flags):
        spec = SavedRun(train("bc", data, **flags)[0].out).specs().action["action"]
        return spec.low.item(), spec.high.item()

    least, most = map(float, log()["action"].aminmax())
    assert bounds(log()) == (least, most)
    assert bounds(log(), action_low=(-3,)) == (-3, most)
    save_dataset(log(), tmp_path / "known", info=DatasetInfo(action_spec=Bounded(-2, 5, (1,))))
    assert bounds(str(tmp_path / "known")) == (-2, 5)
    assert bounds(str(tmp_path / "known"), action_high=(1,)) == (-2, 1)


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("", {"action_high": (0.5,)}, "in row .* --clip-actions"),
        ("", {"action_low": (2.0,)}, "must not exceed action_high"),
        ("", {"action_low": (-2.0, -2.0)}, "one for each of the action's 1 elements"),
        ("", {"action_scale": "unit"}, "needs an env, or action_low"),
        ("Pendulum-v1", {"action_low": (-2.0,)}, "has its own bounds"),
        ("Pendulum-v1", {}, "--action-scale unit if .* --action-scale env if"),
    ],
)
def test_unclear_bounds_and_scales_are_refused(train, tmp_path, env, changes, message):
    with pytest.raises(ValueError, match=message):
        train("bc", log(), env, **changes)
    assert not (tmp_path / "0").exists()


@pytest.mark.parametrize("algorithm", ["iql", "diffuser"])
def test_actions_on_the_unit_scale_teach_what_the_envs_own_do(train, algorithm, monkeypatch):
    monkeypatch.setattr("rlkit.recipes.diffuser.plot_plans", lambda *arguments: None)
    short = {"env": "Pendulum-v1", "max_episode_steps": 3, "lr": 0.1}
    own = train(algorithm, log(acted=(2, 0)), **short)[1]["eval_return"]
    unit, as_is = (train(algorithm, log(), action_scale=s, **short)[1] for s in ("unit", "env"))
    assert unit["eval_return"] == pytest.approx(own, rel=1e-5)
    assert as_is["eval_return"] != pytest.approx(own, rel=1e-5)


def test_a_resume_takes_the_same_data_and_refuses_any_other(train):
    config, _ = train("bc", data := log())
    shutil.rmtree(config.dataset)
    save_dataset(data, config.dataset)
    assert bc.train(replace(config, resume=True, updates=6))["updates"] == 6
    data["action"][7] = 0.0
    shutil.rmtree(config.dataset)
    save_dataset(data, config.dataset)
    with pytest.raises(ValueError, match="dataset has been replaced"):
        bc.train(replace(config, resume=True, updates=8))
    assert SavedRun(config.out).summary()["updates"] == 6


def test_the_policy_is_scored_in_the_env_that_was_recorded(train, tmp_path):
    def recorded(name, **env):
        info = DatasetInfo(env={"env": "Pendulum-v1", "max_episode_steps": 3, **env})
        save_dataset(log(), tmp_path / name, info=info)
        return str(tmp_path / name)

    moon = recorded("moon", env_kwargs={"g": 1.6})
    config, summary = train("bc", moon, "Pendulum-v1")
    assert (config.env_kwargs, summary["eval_length"]) == ({"g": 1.6}, 3)
    earth = train("bc", moon, "Pendulum-v1", env_kwargs={"g": 10.0})[1]
    assert earth["eval_return"] != summary["eval_return"]
    with pytest.raises(ValueError, match=r'keywords {"g": 1\.6}'):
        bc.train(replace(config, env_kwargs={}, out=str(tmp_path / "stock")))
    with pytest.raises(ValueError, match="behind the wrappers its:Own"):
        train("bc", recorded("wrapped", wrappers=["its:Own"]), "Pendulum-v1")


def test_defaults_follow_from_the_data_and_not_from_a_name(tmp_path):
    def sizes(env, width):
        if not (path := tmp_path / str(width)).exists():
            save_dataset(log(width=width), path)
        config = bc.defaults(env, dataset=str(path))
        return config.hidden_sizes, config.updates

    assert sizes("Pendulum-v1", 3) == sizes("Hopper-v5", 3) == sizes("", 3)
    assert sizes("Pendulum-v1", 3) < sizes("Pendulum-v1", 20) < sizes("Pendulum-v1", 200)


class Gears(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1), gym.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


@pytest.mark.parametrize("env", ["", Gears])
@pytest.mark.parametrize("source", ["file", "table"])
def test_discrete_values_come_back_as_they_were_logged(train, tmp_path, source, env):
    gears, rows = np.array([2] * 9 + [3]), np.arange(10)
    if source == "file":
        columns = {"observations": np.zeros((10, 1)), "rewards": rows, "terminals": rows >= 0}
        np.savez(data := str(tmp_path / "log.npz"), actions=gears, timeouts=rows < 0, **columns)
    else:
        data = table({"x": 0.0 * rows, "gear": gears, "pay": rows, "day": rows}, ["x"], ["gear"])
    config, _ = train("bc", data, env, updates=30, lr=0.05)
    assert load_policy(config.out)[0].predict(np.zeros(1)) == 2


def table(columns, observation, action):
    categories = [name for name in ("gear", "line") if name in columns]
    roles = {"observation": observation, "action": action, "reward": "pay", "episode": "day"}
    return load_table(columns, **roles, categories=categories, episode_end="terminated")


def shop(rows=120):
    """A log in which the line and the level decide the gear, and the shift decides the mode."""
    rng = np.random.default_rng(0)
    columns = {"level": rng.normal(50, 5, rows), "demand": rng.normal(size=rows)}
    columns |= {"shift": rng.choice(["day", "night"], rows), "line": rng.choice([7, 40], rows)}
    columns["gear"] = np.where(columns["line"] == 7, 10, 30)
    columns["mode"] = np.where(columns["shift"] == "day", "fast", "eco")
    return columns | {"pay": rng.normal(size=rows), "day": np.arange(rows) // 5}


SEEN = ["shift", "level", "line", "demand"]
LEARN = {"updates": 40, "lr": 0.05, "batch_size": 32}


def test_predict_takes_a_row_and_answers_in_labels(train):
    policy = load_policy(train("bc", table(shop(), SEEN, ["mode", "gear"]), **LEARN)[0].out)[0]
    row = {"demand": 0, "line": 40, "note": "ignored", "Level": 50.0, "shift": " Day"}
    assert policy.predict(row) == ("fast", 30)
    assert policy.predict(["night", 50, 7.0, 0]) == ("eco", 10)
    assert policy.predict(np.array(["night", 50, 40, 0], object)) == ("eco", 30)
    for wrong, message in [
        ({"shift": "day", "levl": 1}, "lacks 'level'.*levl"),
        (row | {"level": "101.300"}, "and no text"),
        ({name: [value] * 2 for name, value in row.items()}, "one row at a time, but got 2"),
        (row | {"shift": "dawn"}, r"'shift' is 'dawn'.*\['day', 'night'\]"),
        (row | {"level": "high"}, "'level' needs a finite number"),
        (row | {"level": np.nan}, "'level' needs a finite number"),
        ([1, 2], r"in that order, but got values of shape \(2,\)"),
    ]:
        with pytest.raises((KeyError, ValueError), match=message):
            policy.predict(wrong)


@pytest.mark.parametrize("format", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_exported_file_has_the_names_and_labels(train, tmp_path, format):
    policy = load_policy(train("bc", table(shop(), SEEN, ["gear"]), **LEARN)[0].out)[0]
    export_policy(policy, file := tmp_path / f"policy.{format}")
    given = {"observation": np.float32([[50, 0]] * 4 + [[np.nan, 0]])}
    given |= {"shift": np.array([0, 1, 2, 0, 0]), "line": np.array([40, 7, 7, 8, 7])}
    if format == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        extra, (gears,) = session.get_modelmeta().custom_metadata_map, session.run(None, given)
    else:
        module = torch.export.load(file, extra_files=(extra := {"rlkit.json": ""})).module()
        gears = module(**{name: torch.from_numpy(value) for name, value in given.items()})["action"]
    assert gears.tolist() == [30, 10] + [-(2**63)] * 3
    described = json.loads(extra["rlkit.json"])
    ports = described["inputs"] + described["outputs"]
    assert {port["name"]: (port["columns"], port.get("labels")) for port in ports} == {
        "observation": (["level", "demand"], None),
        "shift": (["shift"], ["day", "night"]),
        "line": (["line"], [7, 40]),
        "action": (["gear"], [10, 30]),
    }


def test_a_warm_start_needs_the_same_columns(train):
    first, _ = train("bc", table(shop(), SEEN, ["gear"]))
    assert train("bc", table(shop(60), SEEN, ["gear"]), init_from=first.out)[1]["updates"] == 4
    with pytest.raises(ValueError, match=r"does not fit this run: .*the column 'demand'"):
        train(
            "bc", table(shop(), ["shift", "demand", "line", "level"], ["gear"]), init_from=first.out
        )


@pytest.mark.slow
def test_the_manuals_function_runs_an_onnx_file_on_text(train, tmp_path):
    page = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
    exec(re.search(r"import numpy as np\n\n\ndef decide[^`]*", page)[0], names := {"json": json})
    policy = load_policy(train("bc", table(shop(), SEEN, ["mode"]), **LEARN)[0].out)[0]
    export_policy(policy, tmp_path / "policy.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    row = {"shift": "night", "level": 50, "line": 7, "demand": 0}
    assert names["decide"](session, row) == "eco"
    assert names["decide"](session, row | {"shift": "day"}) == "fast"
    with pytest.raises(IndexError):
        names["decide"](session, row | {"level": np.nan})


def test_rewards_that_tell_nothing_are_refused_to_critics(train):
    with pytest.raises(ValueError, match="has the reward 3, so no action is better"):
        train("iql", log(paid=(0, 3)))
    summary = train("bc", log(paid=(0, 3)), gamma=1.0)[1]
    assert summary["estimated_return"] == pytest.approx(15)


def test_a_dataset_in_the_place_of_the_env_is_named_as_such(tmp_path):
    with pytest.raises(ValueError, match="Pass it as --dataset"):
        bc.defaults(str(tmp_path))


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_eval_repeats_the_estimate_and_finds_another_tables_columns_by_name(
    train, tmp_path, capsys
):
    config, summary = train("bc", table(shop(), SEEN, ["mode", "gear"]), **LEARN)
    printed = evaluated(capsys, config.out)
    assert printed.split()[-1] == f"{summary['estimated_return']:.6g}"
    few = "--estimate-updates", 2
    save_dataset(table(shop(), SEEN[::-1], ["gear", "mode"]), tmp_path / "turned")
    assert evaluated(capsys, config.out, "--dataset", tmp_path / "turned", *few) == printed
    # Here the only shift has the index that "day" had in training.
    nights = {name: column[shop()["shift"] == "night"] for name, column in shop().items()}
    save_dataset(table(nights, SEEN, ["mode", "gear"]), tmp_path / "nights")
    printed = evaluated(capsys, config.out, "--dataset", tmp_path / "nights", *few)
    assert "in 0% of the steps" in printed


def test_eval_takes_keywords_and_gives_another_env_none(train, capsys):
    options = {"env_kwargs": {"g": 1.6}, "max_episode_steps": 3, "action_scale": "env"}
    config, summary = train("bc", log(), "Pendulum-v1", **options)
    earth = evaluated(capsys, config.out, "--env-kwargs", '{"g": 10}').split()[-1]
    assert earth != f"{summary['eval_return']:.2f}"
    moon = evaluated(capsys, config.out, "--env-kwargs", '{"render_mode": null}').split()[-1]
    assert moon == f"{summary['eval_return']:.2f}"
    other = "gymnasium.envs.classic_control:PendulumEnv"
    assert evaluated(capsys, config.out, "--env", other).split()[-1] == earth


def test_an_online_run_is_judged_on_a_dataset(tmp_path, capsys):
    run, data = tmp_path / "run", tmp_path / "data"
    flags = "--frames 16 --num-envs 1 --steps 16 --minibatch-size 16 --epochs 1 --hidden-sizes 4"
    flags += " --eval-episodes 1 --no-compile --no-progress --backend gymnasium"
    main(["train", "ppo", "CartPole-v1", *flags.split(), "--out", str(run)])
    main(["collect", str(run), "--frames", "200", "--deterministic", "--out", str(data)])
    printed = evaluated(capsys, run, "--dataset", data, "--gamma", 1, "--estimate-updates", 2)
    episodes = load_dataset(data)["next", "done"].sum().item()
    assert "in 0% of the steps" in printed
    assert f"discounted by 1: {200 / episodes:.6g}" in printed
