"""A recipe in a file of the user's has the commands that a built-in one has, and stays itself."""

import gc
import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlkit.cli import main
from rlkit.data import load_dataset
from rlkit.recipes import ALGORITHMS, load_policy
from rlkit.recipes.common.configuring import configure
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import SavedRun

QUIET = "--eval-episodes 1 --max-episode-steps 10 --no-compile --no-progress --hidden-sizes 8"
TINY = f"Pendulum-v1 --frames 32 --num-envs 2 --steps 8 {QUIET}"
RECIPE = '''
import signal
from dataclasses import dataclass

from torch import nn

from rlkit.recipes import a2c
from rlkit.recipes.a2c import make_collector

@dataclass(kw_only=True)
class Config(a2c.Config):
    bonus: float = 0.0
    """Paid for nothing."""
    stop: bool = False

    def make_network(self, inputs, width, **options):
        return super().make_network(inputs, width, **options, activation=nn.Softsign)

    def schedule_lr(self, learner, remaining):
        if self.stop and remaining == 1:
            signal.raise_signal(signal.SIGTERM)

def defaults(env, **changes):
    return Config.tuned(env, {}, **changes)

def train(config, callback=None):
    return a2c.train(config, callback)
'''
TRAP = "open('sprung', 'w').close()\n"


@pytest.fixture
def new_process(tmp_path):
    """Forgets what the test has imported."""
    path = list(sys.path)

    def forget():
        sys.path[:] = path
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]

    yield forget
    forget()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, new_process):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)


@pytest.fixture
def rlkit(capsys, new_process):
    """Runs a command as a new process would, and returns all that it printed."""

    def run(line, status=0):
        new_process()
        found = main(shlex.split(line))
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err + output.out

    return run


def write(name, text=RECIPE):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def score(output):
    return output.split()[-1]


def layers(run):
    return {type(layer) for layer in load_policy(run)[0].modules()}


@pytest.mark.parametrize(
    ("file", "name", "recorded"),
    [
        ("mine.py", "mine.py", "mine.py"),
        ("mine.py", "mine", "mine.py"),
        ("my runs/try-1.py", "./my runs/try-1.py", "my runs/try-1.py"),
        ("lab/mine.py", "lab.mine", "lab.mine"),
        ("random.py", "random.py", "random.py"),
        ("a2c.py", "a2c.py", "a2c.py"),
    ],
)
def test_the_printed_command_finishes_the_run_with_its_recipe(rlkit, file, name, recorded):
    write(file)
    stopped = rlkit(f"train '{name}' {TINY} --stop --bonus -2 --out 'my run'", 143)
    command = shlex.split(stopped.splitlines()[-1])
    trained = rlkit(shlex.join(command[command.index("train") :]))
    assert score(rlkit("eval 'my run'")) == score(trained)
    saved = SavedRun("my run")
    assert (saved.recipe, saved.algorithm, saved.settings["bonus"]) == (recorded, "a2c", -2)
    assert torch.nn.Softsign in layers("my run")
    assert hasattr(sys.modules["random"], "shuffle")


def test_help_export_and_collect(rlkit):
    write("mine.py")
    assert "Paid for nothing" in rlkit("train mine.py --help")
    rlkit(f"train mine.py {TINY} --out run")
    rlkit("collect run --frames 20 --out data --deterministic")
    rlkit("export run")
    data = load_dataset("data")
    actions = torch.export.load("run/policy.pt2").module()(observation=data["observation"])
    torch.testing.assert_close(actions["action"], data["action"])


def test_a_copy_learns_offline(rlkit):
    rlkit(f"train a2c {TINY} --out teacher")
    rlkit("collect teacher --frames 40 --out data")
    rlkit("new clone --from bc")
    trained = rlkit(f"train clone.py Pendulum-v1 --dataset data --updates 2 {QUIET} --out run")
    assert score(rlkit("eval run")) == score(trained)
    assert "for 3 updates" in rlkit("train clone.py --out run --resume --updates 3")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_new_recipe_has_the_settings_of_its_original_and_its_own_name(rlkit, algorithm):
    assert "rlkit train mine.py" in rlkit(f"new mine --from {algorithm}")
    copy, original = (find_recipe(name).defaults("Pendulum-v1") for name in ("mine.py", algorithm))
    assert (copy.algorithm, copy.data_parallel) == ("mine", original.data_parallel)
    assert repr(copy) == repr(original)


def test_a_new_recipe_replaces_and_hides_nothing(rlkit):
    write("mine.py", "precious")
    assert "is left as it is" in rlkit("new mine.py --from sac", 1)
    for name in "sac", "random", "torch":
        assert f"my_{name}" in rlkit(f"new {name} --from sac", 1)
    assert "Did you mean sac" in rlkit("new other --from sacc", 1)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"mine.py": "precious"}


def test_neither_recipe_finishes_the_others_run(rlkit):
    write("mine.py", "from rlkit.recipes.a2c import *\n")
    for first, second in ("mine.py", "a2c"), ("a2c", "mine.py"):
        rlkit(f"train {first} {TINY} --out {first}-run")
        more = f"train {second} Pendulum-v1 --out {first}-run --resume --frames 48"
        assert "would go on differently" in rlkit(more, 1)


def test_an_edit_counts_if_it_changes_the_code_of_the_recipe_or_its_helper(rlkit):
    write("helper.py", "WEIGHT = 1\n")
    write("mine.py", f"from helper import WEIGHT\n{RECIPE}")
    trained, more = rlkit(f"train mine.py {TINY} --out run"), "train mine.py --out run --resume"
    first = SavedRun("run").code
    edit("mine.py", '"""Paid for nothing."""', '"""Paid."""  # Later.')
    rlkit(more)
    edit("helper.py", "1", "22")
    assert score(rlkit("eval run")) == score(trained)  # It is the same policy.
    assert "--accept-edits" in rlkit(f"{more} --frames 48", 1)
    rlkit(f"{more} --frames 48 --accept-edits")
    rlkit(f"train mine.py {TINY} --out other")
    assert SavedRun("run").code == f"{first}+{SavedRun('other').code}"


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        ("nn.Softsign", "nn.Tanh", "gives another"),
        ("**options, act", "**options, hidden_sizes=[9], act", "needs that code as it was"),
        ("    stop: bool", "    def make_env(*_, **__): 0\n    stop: bool", "has changed since"),
        ("bonus", "malus", "has no setting 'bonus'"),
    ],
)
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_an_edited_recipe_does_not_pass_for_the_trained_one(rlkit, env, old, new, refusal):
    write("mine.py")
    rlkit(f"train mine.py {TINY.replace('Pendulum-v1', env)} --out run")
    edit("mine.py", old, new)
    assert refusal in rlkit("eval run", 1)


@pytest.mark.parametrize("own_network", [False, True])
def test_a_built_in_recipe_stands_in_for_one_with_more_flags_if_it_acts_alike(
    rlkit, new_process, own_network
):
    write("mine.py", RECIPE if own_network else RECIPE.replace(", activation=nn.Softsign", ""))
    trained = rlkit(f"train mine.py {TINY} --bonus 2 --out run")
    Path("mine.py").unlink()
    new_process()
    gc.collect()  # Or the class would still be found among the subclasses of RunConfig.
    printed = rlkit("eval run --recipe a2c", int(own_network))
    assert "gives another" in printed if own_network else score(printed) == score(trained)


def test_an_edit_is_refused_if_the_policy_is_too_random_to_compare(rlkit):
    noisy = "nn.Sequential(super().make_network(inputs, width, **options), Noise())"
    noise = "class Noise(nn.Module):\n    forward = lambda _, x: x + x.new(x.shape).normal_()\n"
    write("mine.py", RECIPE + noise)
    edit("mine.py", "super().make_network(inputs, width, **options, activation=nn.Softsign)", noisy)
    rlkit(f"train mine.py {TINY} --out run")
    rlkit("eval run")
    edit("mine.py", "x + x", "-x + x")
    assert "has changed since" in rlkit("eval run", 1)


def test_a_moved_run_finds_its_recipe_or_says_what_is_missing(rlkit, monkeypatch):
    write("lab/mine.py")
    trained = rlkit(f"train lab/mine.py {TINY} --out run")
    shutil.move("run", "../run")
    assert load_policy("../run")[1].out == "../run"
    monkeypatch.chdir("lab")
    assert score(rlkit("eval ../../run")) == score(trained)
    monkeypatch.chdir("../..")
    write("mine.py", TRAP + RECIPE)  # Another file of that name.
    assert "the recipe lab/mine.py, which is not here" in rlkit("export run", 1)
    rlkit("export run --recipe work/lab/mine.py")
    rlkit("train work/lab/mine.py --out run --resume --frames 48")
    assert SavedRun("run").recipe == "work/lab/mine.py"
    assert not Path("sprung").exists()


def test_a_setting_of_the_policy_may_be_changed_when_it_is_loaded(rlkit):
    write("mine.py", RECIPE.replace("nn.Softsign", "lambda: nn.LeakyReLU(self.bonus)"))
    rlkit(f"train mine.py {TINY} --out run")
    modules = load_policy("run", bonus=9)[0].modules()
    assert {each.negative_slope for each in modules if isinstance(each, torch.nn.LeakyReLU)} == {9}


def test_two_files_of_one_name_stay_apart_in_one_process():
    write("a/mine.py")
    write("b/mine.py", RECIPE.replace("Softsign", "ELU"))
    recipes = {folder: find_recipe(f"{folder}/mine.py") for folder in "ab"}
    for folder, recipe in recipes.items():
        env, *flags = TINY.split()
        recipe.train(configure(recipe, env, flags, out=f"{folder}-run"))
    assert torch.nn.Softsign in layers("a-run") - layers("b-run")
    assert SavedRun("a-run").code != SavedRun("b-run").code


def test_a_helper_is_not_taken_from_another_recipes_folder():
    for folder in "ab":
        write(f"{folder}/helper.py", f"NAME = '{folder}'")
        write(f"{folder}/{folder}_recipe.py", f"import helper\n{RECIPE}")
    find_recipe("a/a_recipe.py")
    with pytest.raises(ImportError, match=r"needs b/helper\.py"):
        find_recipe("b/b_recipe.py")


def test_a_file_is_read_again_after_an_edit():
    write("mine.py")
    assert find_recipe("mine.py") is find_recipe("mine")
    edit("mine.py", "0.0", "1.0")
    assert find_recipe("mine.py").Config.bonus == 1


@pytest.mark.parametrize(
    ("file", "text", "origin"),
    [
        ("run/mine.py", RECIPE, {"recipe": "run/mine.py"}),
        ("run/mine.py", RECIPE, {"recipe": "run.mine"}),
        ("run/mine.py", RECIPE, {"config": "run.mine:Config"}),
        ("second/mine.py", RECIPE, {"recipe": "second/mine.py"}),
        ("../mine.py", RECIPE, {"recipe": "../mine.py"}),
        ("deploy.py", "", {"recipe": "deploy.py"}),
        ("deploy.py", "", {"recipe": "deploy"}),
        ("deploy.py", "class Job(dict): pass", {"config": "deploy:Job", "makes_env": True}),
    ],
)
def test_a_folder_cannot_have_whatever_it_names_imported(rlkit, file, text, origin):
    rlkit(f"train a2c {TINY} --out run")
    shutil.copytree("run", "second")
    write(file, TRAP + text)
    settings = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(settings | {"origin": origin}))
    rlkit("eval run", 1)
    rlkit("train a2c --out run --resume --frames 48", 1)
    rlkit("export run --recipe run/mine.py", 1)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def train(config): pass", "mine.py is no recipe: it has no Config and no defaults"),
        (RECIPE.replace("def train", "def fit"), "it has no train."),
        ("class Config:\nx", "Importing mine.py failed: SyntaxError"),
        ("\n1 / 0", "mine.py, line 2"),
        (RECIPE.replace("Config.tuned(env, {},", "a2c.defaults(env,"), "does not return the Con"),
    ],
)
def test_a_file_that_is_no_recipe_is_refused(rlkit, text, message):
    write("mine.py", text)
    assert message in rlkit(f"train mine.py {TINY}", 1)
    assert "Did you mean mine.py" in rlkit(f"train mien.py {TINY}", 1)
    assert not Path("runs").exists()


def in_a_process(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode in (0, 128 + signal.SIGTERM), done.stderr
    return done.stderr + done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("file", ["lab/mine.py", "lab/random.py"])
def test_workers_get_the_recipes_classes(rlkit, file):
    write(file, RECIPE.replace("a2c", "impala"))
    trained = rlkit(f"train {file} {TINY} --start-method spawn --out run")
    assert score(rlkit("eval run")) == score(trained)


@pytest.mark.slow
def test_a_recipe_that_is_run_as_a_script_is_recorded_as_its_file(rlkit):
    start = "train(defaults('Pendulum-v1', frames=160, eval_episodes=1, compile=False, out='run'))"
    write("mine.py", f"{RECIPE}\nif __name__ == '__main__':\n    {start}\n")
    in_a_process("mine.py")
    assert SavedRun("run").recipe == "mine.py"
    rlkit("train mine.py --out run --resume --frames 240")


@pytest.mark.slow
def test_the_printed_command_resumes_on_two_ranks():
    write("mine.py")
    launcher = ["-m", "torch.distributed.run"]
    words = ["--standalone", "--nproc-per-node", "2", "-m", "rlkit", "train", "mine.py"]
    flags = [*TINY.split(), "--frames", "96", "--stop", "--out", "run"]
    stopped = subprocess.run([sys.executable, *launcher, *words, *flags], capture_output=True)
    lines = stopped.stderr.decode().splitlines()
    (command,) = (shlex.split(line) for line in lines if line.startswith("  torchrun "))
    assert "Trained for 96 frames" in in_a_process(*launcher, *command[1:])
    assert (SavedRun("run").recipe, SavedRun("run").world_size) == ("mine.py", 2)
