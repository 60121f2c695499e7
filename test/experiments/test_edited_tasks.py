"""An env whose code has changed is another task, though its name is the same."""

import shlex
import sys
from pathlib import Path

import pytest

from rlkit.cli import main
from rlkit.experiments import compare
from rlkit.training import SavedRun
from rlkit.training.runs.sources import digest_of_envs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork")
ENV = """
import gymnasium, numpy as np

class Flat(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)
    replay_safe = True

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), REWARD, True, False, {}
"""


@pytest.fixture
def pay():
    """Writes the env with this reward, for what acts as a new process."""

    def write(reward, comment=""):
        Path("flat.py").write_text(f"{ENV.replace('REWARD', str(reward))}# {comment}\n")
        sys.modules.pop("flat", None)

    yield write
    sys.modules.pop("flat", None)


def test_a_sweep_trains_anew_on_an_edited_env_and_compare_keeps_the_two_apart(pay, tiny):
    for reward, comment, runs in (1.0, "", 1), (1.0, "No other code.", 1), (10.0, "", 2):
        pay(reward, comment)
        assert main(["sweep", "ppo", "flat:Flat", "--seeds", "0", "--out", "out", *tiny]) == 0
        assert len(list(Path("out").glob("*/summary.json"))) == runs
    comparison = compare("out")
    scores = [row.iqm.value for row in comparison.results if row.task.startswith("flat:Flat, env_")]
    assert sorted(scores) == [1, 10]
    assert "The env_code of flat:Flat has changed between runs" in str(comparison)
    assert [row.task for row in compare("out", ignore=["env_code"]).results] == ["flat:Flat"]


def test_a_run_goes_on_in_an_edited_env_only_if_told_and_forgets_its_best_score(pay, tiny, capsys):
    command = ["train", "ppo", "flat:Flat", "--out", "run", "--keep-best", "--resume", *tiny]
    pay(10.0)
    assert main([*command, "--curve-points", "2"]) == 0
    for reward in 10.0, 1.0:
        pay(reward)
        assert main(["eval", "run"]) == 0
        assert ("The env's code has changed" in capsys.readouterr().out) == (reward == 1)
    for again in command, ["train", "ppo", "--out", "run", "--resume"]:
        assert main([*again, "--frames", "128"]) == 1
        assert "The code of flat:Flat has changed" in capsys.readouterr().err
    assert main([*command, "--frames", "128", "--accept-edits"]) == 0
    assert SavedRun("run").summary()["best_frames"] == 128
    assert SavedRun("run").task_digests["env_code"].count("+") == 1


def test_the_module_behind_an_entry_point_counts(pay):
    Path("ids.py").write_text(
        "import gymnasium\ngymnasium.register('F-v0', entry_point='flat:Flat')"
    )
    digests = set()
    for reward in 1.0, 2.0:
        pay(reward)
        digests.add(digest_of_envs(["ids:F-v0"]))
    assert len(digests) == 2
    assert digest_of_envs(["CartPole-v1", "gymnasium.wrappers:ClipAction", ""]) == ""


def test_the_command_that_a_diverged_run_prints_gets_past_it(tiny, capsys):
    assert main(["train", "ppo", "Pendulum-v1", "--out", "run", "--lr", "1e12", *tiny]) == 1
    (line,) = [each for each in capsys.readouterr().err.splitlines() if each.startswith("  ")]
    words = shlex.split(line)
    assert main(words[words.index("train") :]) == 0
