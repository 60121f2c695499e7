"""The package as a user installs it: afresh, without extras, and away from this checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(sys.platform == "win32", reason="it hides the compiler in a POSIX way"),
]

ROOT = Path(__file__).parent.parent
OURS = ("PYTHONPATH", "RLKIT_BACKEND", "CC", "CXX")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in OURS}

RIGHT = """
import torch

from rlkit.collectors import Collector, InferencePolicy, evaluate
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import RewardSum, TransformedEnv, make_env
from rlkit.modules import MLP, QValueActor
from rlkit.objectives import DQNLoss, SoftUpdate
from rlkit.training import Learner, save


def train(frames: int) -> float:
    env = TransformedEnv(make_env("CartPole-v1", 2), RewardSum())
    actor = QValueActor(MLP(4, 2, [8]), env.action_spec)
    loss = DQNLoss(actor, double_dqn=True)
    learner = Learner(loss, torch.optim.Adam(loss.parameters()), target_updater=SoftUpdate(loss))
    buffer = ReplayBuffer(LazyTensorStorage(100), batch_size=8)
    with Collector(env, actor, frames_per_batch=16, total_frames=frames) as collector:
        for batch in collector:
            buffer.extend(batch)
            learner.step(buffer.sample())
        save("checkpoint", learner=learner)
        policy: InferencePolicy = collector.inference_policy()
    return float(evaluate(make_env("CartPole-v1"), policy, episodes=1)["return"].mean())


assert train(32) > 0
"""
WRONG = """
from rlkit.collectors import Collector
from rlkit.envs import make_env

env = make_env("CartPole-v1", backend="gym")
Collector(env, frames_per_batch="16")
env.roll_out(5)
"""


def call(*command, cwd, status=0, **variables):
    """Run a command, and return what it printed to each stream."""
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout, done.stderr


def install(source, folder):
    """The programs of a new environment. While it is filled, git is the only other program."""
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / "bin"
    (programs / "git").symlink_to(shutil.which("git"))
    pip = programs / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"
    call(*pip, source, cwd=folder, PATH=programs)
    return programs


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (file,) = folder.glob("*.whl")
    return file


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    yield install(wheel, folder := tmp_path_factory.mktemp("wheel"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """This holds the last commit, without the changes since."""
    yield install(f"git+{ROOT.as_uri()}", folder := tmp_path_factory.mktemp("git"))
    shutil.rmtree(folder)


def test_the_wheel_is_pure_and_holds_the_package_its_types_and_its_licence(wheel):
    assert re.fullmatch(r"rlkit_torch-.*-py3-none-any\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    tracked = call("git", "ls-files", "rlkit", cwd=ROOT)[0].split()
    assert {name for name in names if ".dist-info/" not in name} == {*tracked, "rlkit/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_every_module_imports_without_extras(from_wheel, tmp_path):
    code = (
        "import importlib.util, pkgutil, rlkit\n"
        "for module in pkgutil.walk_packages(rlkit.__path__, 'rlkit.'): __import__(module.name)\n"
        "print(rlkit.__file__, *filter(importlib.util.find_spec, ['envpool', 'h5py', 'torchrl']))"
    )
    (location,) = call(from_wheel / "python", "-c", code, cwd=tmp_path)[0].split()
    assert Path(location).is_relative_to(from_wheel.parent)


@pytest.mark.parametrize("installed", ["from_wheel", "from_git"])
def test_ppo_learns_cartpole_with_no_compiler_on_the_path(installed, request, tmp_path):
    programs = request.getfixturevalue(installed)
    options = {"cwd": tmp_path, "PATH": str(programs)}
    call(programs / "rlkit", "train", "ppo", "CartPole-v1", **options)
    (run,) = tmp_path.glob("runs/*")
    summary = json.loads((run / "summary.json").read_text())
    print(installed, summary)
    assert summary["compiled"]
    assert summary["eval_return"] >= 475
    output, _ = call(programs / "rlkit", "eval", run, **options)
    assert float(output.split()[-1]) == pytest.approx(summary["eval_return"], abs=0.005)


def test_mypy_accepts_a_right_script_and_refuses_a_wrong_one(from_wheel, tmp_path):
    (tmp_path / "right.py").write_text(RIGHT)
    (tmp_path / "wrong.py").write_text(WRONG)
    call(from_wheel / "python", "right.py", cwd=tmp_path)
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", from_wheel / "python"
    call(*mypy, "right.py", cwd=tmp_path)
    output, _ = call(*mypy, "wrong.py", cwd=tmp_path, status=1)
    found = re.findall(r"wrong\.py:(\d+): error: .*\[([\w-]+)\]", output)
    assert found == [("5", "arg-type"), ("6", "arg-type"), ("7", "operator")]
