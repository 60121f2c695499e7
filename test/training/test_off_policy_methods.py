"""The newer methods: on the engine, resumed and exported."""

import signal
from dataclasses import replace

import pytest
import torch

from rlkit.data import save_dataset
from rlkit.envs import PendulumEnv
from rlkit.graphs.cpu.executable import Executable
from rlkit.recipes import load_policy
from rlkit.recipes.common.registry import find_recipe
from rlkit.training import export_policy

from ..recipes.goal_envs import Slider

MEMORY = {"memory_size": 4, "seq_len": 2, "burn_in": 1}
METHODS = {
    "tqc": ("tqc", {}),
    "crossq": ("crossq", {"actor_delay": 2}),
    "droq": ("redq", {"network": "droq", "num_critics": 2, "actor_delay": 1, "droq_dropout": 0.2}),
    "simba": ("sac", {"network": "simba", "weight_decay": 0.01}),
    "rlpd": ("sac", {"prior_data": "data"}),
    "her": ("sac", {"env": Slider, "her": True}),
    "recurrent sac": ("sac", {"recurrent": "gru", **MEMORY}),
    "recurrent dqn": ("dqn", {"env": "CartPole-v1", "recurrent": "lstm", "n_step": 2, **MEMORY}),
    "rnd": ("ppo", {"rnd": True}),
}
FLAT = (
    "tqc",
    "crossq",
    "droq",
    "simba",
    "rlpd",
    "rnd",
)  # Their policies take Pendulum's vector alone.
slow = pytest.mark.slow


def methods(*quick, among=METHODS):
    """Every method, of which all but these are marked slow."""
    cases = [name if name in quick else pytest.param(name, marks=slow) for name in among]
    return pytest.mark.parametrize("method", cases)


@pytest.fixture
def config(tiny, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_dataset(PendulumEnv().rollout(50, break_when_any_done=False), "data")
    algorithm, changes = METHODS[method]
    return tiny(algorithm, **{"env": "Pendulum-v1", "max_episode_steps": 10} | changes)


def train(config, **changes):
    return find_recipe(config.algorithm).train(replace(config, **changes))


@methods("tqc")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_engine_runs_every_operator_and_learns_what_eager_code_does(
    config, monkeypatch, native_turns
):
    built, build = [], Executable.__init__
    monkeypatch.setattr(Executable, "__init__", lambda *given: built.append(given) or build(*given))

    def weights(out, **changes):
        if config.algorithm != "ppo":
            changes |= {"batch_size": 128, "updates_per_frame": 0.25}
        summary = train(config, out=out, **changes)
        assert summary["compiled"] == ("compile" in changes)
        return torch.cat([each.flatten() for each in load_policy(out)[0].parameters()])

    eager, slower = weights("eager"), weights("slower", lr=config.lr / 2)
    assert torch.dist(weights("compiled", compile=True), eager) < 0.02 * torch.dist(slower, eager)
    assert {str(name) for code, *_ in built for name in code.torch_operators} == set()
    assert len(native_turns) > 8  # There are eight batches, and the rest are updates.


@methods(*METHODS)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=slow)])
def test_a_resumed_run_equals_one_that_was_never_stopped(
    config, at_frame, assert_same_run, compile
):
    config = replace(config, compile=compile, resume=True)
    train(config, out="whole")
    at_frame(64, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(config)
    train(config)
    assert_same_run("whole", config.out)


@methods("crossq", among=FLAT)
@pytest.mark.parametrize("file", ["policy.pt2", pytest.param("policy.onnx", marks=slow)])
def test_the_exported_policy_acts_on_one_row_as_on_many(config, file):
    train(config)
    policy, seen = load_policy(config.out)[0], torch.randn(5, 3)
    if file.endswith("onnx"):
        runtime = pytest.importorskip("onnxruntime")
        export_policy(policy, file)
        (actions,) = runtime.InferenceSession(file).run(None, {"observation": seen.numpy()})
    else:
        export_policy(policy, file)
        actions = torch.export.load(file).module()(observation=seen)["action"].numpy()
    for row, action in zip(seen.numpy(), actions, strict=True):
        assert policy.predict(row) == pytest.approx(action, abs=1e-5)
