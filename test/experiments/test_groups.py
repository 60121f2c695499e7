import itertools
import json
import shutil
from pathlib import Path

import pytest

from rlkit.experiments.groups import find_runs, group_runs
from rlkit.recipes import ppo
from rlkit.recipes.common.registry import find_recipe
from rlkit.training.runs.origin import Origin

ENVS = ("CartPole-v1", "Acrobot-v1")
RELEASED = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture(autouse=True)
def _defaults_differ_by_task(monkeypatch):
    monkeypatch.setitem(ppo._TUNED, ENVS[0], {"frames": 100_000, "lr": 0.002, "epochs": 20})


def groups(**options):
    """For each variant and task, the numbers of its runs, which count up as they are written."""
    found = {}
    for group in group_runs(find_runs([Path("runs")])[0], **options):
        numbers = sorted(int(run.folder.name) for run in group.runs)
        found.setdefault(group.variant, {})[group.task] = numbers
    return found


def on_both(cartpole, acrobot):
    return dict(zip(ENVS, (cartpole, acrobot), strict=True))


def test_a_recipes_defaults_are_one_variant_and_a_change_makes_another(write_run):
    assert len({ppo.defaults(env).lr for env in ENVS}) == 2
    for changes, env in itertools.product([{}, {"lr": 0.5}], ENVS):
        write_run("ppo", env, 0, **changes)
    write_run("ppo", ENVS[0], 1, lr=ppo.defaults(ENVS[0]).lr)
    assert groups() == {"ppo": on_both([0, 4], [1]), "ppo, lr=0.5": on_both([2], [3])}


def test_a_grid_through_the_defaults_of_each_task_keeps_its_points(write_run):
    lrs, epochs = ([getattr(ppo.defaults(env), n) for env in ENVS] for n in ("lr", "epochs"))
    expected = {}
    for number, (lr, count) in enumerate(itertools.product(lrs, epochs)):
        for env in ENVS:
            write_run("ppo", env, 0, lr=lr, epochs=count, frames=ppo.defaults(ENVS[0]).frames)
        expected[f"ppo, lr={lr}, epochs={count}"] = on_both([2 * number], [2 * number + 1])
    assert groups() == expected


def test_a_value_that_is_the_default_on_one_task_shares_the_runs_there(write_run):
    lr = ppo.defaults(ENVS[1]).lr
    for env in ENVS:
        write_run("ppo", env, 0)
    write_run("ppo", ENVS[0], 0, lr=lr)
    assert groups() == {"ppo": on_both([0], [1]), f"ppo, lr={lr}": on_both([2], [1])}


def test_what_does_not_affect_results_splits_nothing(write_run):
    write_run("ppo", ENVS[0], 0)
    write_run("ppo", ENVS[0], 1, out="x", progress=False, compile=False, threads=2, num_workers=2)
    write_run("ppo", ENVS[0], 2, eval_episodes=3, curve_points=4, edit={"device": "cuda"})
    write_run("ppo", ENVS[1], 0, loggers=["wandb"], edit={"backend": "envpool"})
    assert groups() == {"ppo": on_both([0, 1, 2], [3])}


@pytest.mark.parametrize(
    ("algorithm", "both", "one", "names"),
    [
        ("impala", {}, {"num_workers": 4}, ["num_workers=2", "num_workers=4"]),
        (
            "ppo",
            {"keep_best": True},
            {"curve_episodes": 9},
            ["curve_episodes=5", "curve_episodes=9"],
        ),
        ("ppo", {}, {"edit": {"backend": "native"}}, ["backend=gymnasium", "backend=native"]),
        ("ppo", {}, {"edit": {"world_size": 2}}, ["ranks=1", "ranks=2"]),
    ],
)
def test_a_setting_counts_where_it_does_affect_results(write_run, algorithm, both, one, names):
    write_run(algorithm, ENVS[0], 0, **both)
    write_run(algorithm, ENVS[0], 1, **both, **one)
    assert sorted(groups()) == [f"{algorithm}, {name}" for name in names]


def test_keywords_wrappers_and_datasets_make_another_task(write_run):
    write_run("ppo", "A-v0", 0)
    write_run("ppo", "A-v0", 0, env_kwargs={"a": 1, "b": [2]})
    write_run("ppo", "A-v0", 1, env_kwargs={"b": [2.0], "a": 1})
    write_run("ppo", "A-v0", 0, wrappers=["m:W"])
    write_run("bc", "B-v0", 0, dataset="one")
    write_run("bc", "B-v0", 0, dataset="./one/")
    write_run("bc", "B-v0", 0, dataset="two")
    assert groups() == {
        "ppo": {
            "A-v0": [0],
            'A-v0, env_kwargs={"a": 1, "b": [2]}': [1, 2],
            "A-v0, wrappers=[m:W]": [3],
        },
        "bc": {"B-v0, dataset=one": [4, 5], "B-v0, dataset=two": [6]},
    }


def test_an_ignored_setting_may_differ(write_run):
    for frames, env in enumerate(ENVS, 1):
        write_run("ppo", env, 0, frames=frames)
    assert len(groups()) == 2
    assert groups(ignore=["frames"]) == {"ppo": on_both([0], [1])}
    with pytest.raises(ValueError, match="Did you mean frames"):
        groups(ignore=["frame"])


def test_defaults_that_a_switch_moves_are_no_choices(write_run, monkeypatch):
    def presets(env, changes):
        return {"critic_coeff": len(env)} if changes.get("recurrent") else {}

    monkeypatch.setattr(ppo.Config, "presets_for", presets)
    for env in ENVS:
        write_run("ppo", env, 0, recurrent="gru")
    write_run("ppo", ENVS[0], 0, recurrent="gru", critic_coeff=0.5)
    assert groups() == {
        "ppo": on_both([0], [1]),
        "ppo, critic_coeff=0.5": {ENVS[0]: [2]},
    }


def test_defaults_that_follow_from_the_length_are_no_choices(write_run):
    for frames, env in itertools.product([8000, 900_000], ENVS):
        write_run("sac", env, 0, frames=frames)
    assert groups() == {
        "sac, frames=8000": on_both([0], [1]),
        "sac, frames=900000": on_both([2], [3]),
    }


@pytest.mark.parametrize("fate", ["kept", "edited", "removed"])
def test_an_own_recipe_spans_its_tasks_whatever_became_of_its_file(write_run, mine, fate):
    recipe = find_recipe(mine)
    edit = {"origin": Origin.of_recipe(recipe, recipe.Config)._asdict()}
    for changes, env in itertools.product([{}, {"fault": "x"}], ENVS):
        write_run(mine, env, 0, edit=edit, **changes)
    if fate == "edited":
        mine.write_text(mine.read_text().replace("0.002", "0.004"))
    elif fate == "removed":
        mine.unlink()
    assert groups() == {
        "mine.py, fault=none": on_both([0], [1]),
        "mine.py, fault=x": on_both([2], [3]),
    }


def test_other_code_is_another_variant(write_run):
    write_run("ppo", ENVS[0], 0)
    for code in "aa", "bb":
        write_run("ppo", ENVS[0], 0, edit={"origin": {"loop": "script.py", "code": code}})
    assert list(groups()) == ["ppo", "ppo (script.py), code aa", "ppo (script.py), code bb"]


def test_runs_of_the_release_group_among_themselves(write_run):
    for number, env in enumerate(["Pendulum-v1", "Pendulum-v1", "CartPole-v1"]):
        folder = shutil.copytree(RELEASED / "on-policy", Path(f"runs/{number}"))
        settings = json.loads((folder / "config.json").read_text()) | {"env": env, "seed": number}
        (folder / "config.json").write_text(json.dumps(settings))
    write_run("ppo", "Pendulum-v1", 0)
    assert groups() == {
        "ppo": {"Pendulum-v1": [3]},
        "ppo, defaults of 0.1": {"Pendulum-v1": [0, 1], "CartPole-v1": [2]},
    }


def test_a_run_is_found_once_at_any_depth(write_run):
    deep = Path("runs/a/b")
    folder = write_run("ppo", ENVS[0], 0)
    deep.mkdir(parents=True)
    folder.rename(deep / "run")
    (deep / "up").symlink_to(Path("runs").resolve())
    Path("runs/a/config.json").write_text("{}")
    runs, unread = find_runs([Path("runs"), deep / "run"])
    assert ([run.folder for run in runs], list(unread)) == ([deep / "run"], [Path("runs/a")])
