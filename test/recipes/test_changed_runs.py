"""A run of the user's own code is rebuilt with that code or refused, and never as another."""

import importlib
import linecache
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from rlkit.cli import main
from rlkit.modules import StochasticActor
from rlkit.objectives import SACLoss
from rlkit.recipes import learn_from_replay, load_policy, observed, sac
from rlkit.training import Run, SavedRun
from rlkit.training.runs.origin import Origin, resume_advice

TINY = {
    "env": "Pendulum-v1", "frames": 64, "num_envs": 2, "steps": 8, "init_random_frames": 16,
    "batch_size": 8, "updates_per_frame": 0.125, "hidden_sizes": (8,), "eval_episodes": 1,
    "max_episode_steps": 20, "compile": False, "progress": False, "out": "run",
}  # fmt: skip
SEEN = np.float32([0.6, 0.8, -2])
SUBCLASS = """
from dataclasses import dataclass
from torch import nn
from rlkit.recipes import sac

@dataclass(kw_only=True)
class Config(sac.Config):
    {field}
    def make_network(self, inputs, width, **options):
        return super().make_network(inputs, width, **options, activation=nn.{activation})
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rlkit.training.runs.run.plot_curve", lambda *arguments: None)


@pytest.fixture
def module(request):
    """Imports source under a name that no other test has."""
    name = f"own_{abs(hash(request.node.name))}"

    def make(source):
        Path(f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    sys.modules.pop(name, None)


def forget(own):
    """As in a new process: the class is no longer among those that are defined."""
    own.Config.__qualname__ = "Forgotten"
    del sys.modules[own.__name__]


def score(capsys):
    assert main(["eval", "run", "--episodes", "1"]) == 0
    return capsys.readouterr().out.split()[-1]


def test_a_class_of_this_process_builds_the_policy():
    @dataclass(kw_only=True)
    class Smooth(sac.Config):
        bonus: float = 0.0

        def make_network(self, inputs, width, **options):
            return super().make_network(inputs, width, **options, activation=torch.nn.ELU)

    sac.train(Smooth(**TINY, bonus=-1.0))
    policy, config = load_policy("run")
    assert (type(config), config.bonus) == (Smooth, -1)
    assert any(isinstance(layer, torch.nn.ELU) for layer in policy.modules())


def test_the_commands_import_a_class_from_the_working_folder(module, capsys):
    own = module(SUBCLASS.format(field="bonus: float = 0.0", activation="Softsign"))
    summary = sac.train(own.Config(**TINY))
    forget(own)
    assert score(capsys) == f"{summary['eval_return']:.2f}"
    assert main(["train", "sac", "Pendulum-v1", "--out", "run", "--resume", "--frames", "80"]) == 0
    assert any(isinstance(layer, torch.nn.Softsign) for layer in load_policy("run")[0].modules())


def test_a_copied_recipe_builds_its_own_policy(module, capsys):
    source = Path(sac.__file__).read_text("utf-8").replace('"sac"', '"mine"')
    own = module(source.replace("StochasticActor(net,", "StochasticActor(_halved(net),") + HALVED)
    summary = own.train(own.Config(**TINY))
    forget(own)
    assert score(capsys) == f"{summary['eval_return']:.2f}"


HALVED = """
def _halved(net):
    net.register_forward_hook(lambda _, __, output: output / 2)
    return net
"""


@pytest.mark.parametrize(
    ("field", "activation", "refusal"),
    [
        ("", "ReLU", None),
        ("", "Softsign", "gives another .* than the trained one"),
        ("bonus: float = 0.0", "ReLU", "which this process cannot find"),
        ("def make_env(*a, **k): return sac.Config.make_env(*a, **k)", "ReLU", "cannot find"),
    ],
)
def test_without_its_class_a_run_loads_only_if_that_makes_no_difference(
    module, field, activation, refusal
):
    own = module(SUBCLASS.format(field=field, activation=activation))
    sac.train(own.Config(**TINY))
    expected = load_policy("run")[0].predict(SEEN)
    forget(own)
    Path(own.__file__).unlink()
    importlib.invalidate_caches()
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            load_policy("run")
    else:
        assert load_policy("run")[0].predict(SEEN) == expected
        with pytest.raises(ValueError, match="built-in recipe would go on differently"):
            sac.train(sac.Config(**TINY | {"frames": 80}, resume=True))


def test_a_class_in_a_module_is_held_to_its_code(module, capsys):
    own = module(source := SUBCLASS.format(field="", activation="ELU"))
    sac.train(own.Config(**TINY))
    forget(own)
    Path(own.__file__).write_text(f"{source}\nWEIGHT = 1")
    assert main(["train", "sac", "Pendulum-v1", "--out", "run", "--resume", "--frames", "80"]) == 1
    assert "--accept-edits" in capsys.readouterr().err


CELL = """
config = sac.Config(**TINY | dict(seed={seed}, out="{out}"))
with Run(config) as run:
    collector = sac.make_collector(config)
    critics = [config.make_critic(collector.env) for _ in range({critics})]
    learn_from_replay(run, collector, SACLoss(collector.policy, critics))
"""


def test_a_notebooks_loops_differ_by_their_code_and_not_by_their_seed(monkeypatch):
    for out, seed, critics in ("a", 0, 1), ("b", 1, 1), ("c", 0, 2):
        text, name = CELL.format(seed=seed, out=out, critics=critics), f"<cell-{out}>"
        monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), globals() | {"__name__": "__main__"})
    assert "" != SavedRun("a").code == SavedRun("b").code != SavedRun("c").code


def test_no_command_is_printed_for_an_env_that_it_could_not_name():
    config = sac.Config(**TINY | {"env": lambda: None})
    assert resume_advice(config, Origin(), Path("run")).startswith("run your code again")


def own_loop(config, shifted=False, loss=SACLoss):
    with Run(config) as run:
        env = config.make_training_env()
        net = config.make_action_network(env, log_std=True)
        if shifted:
            net.register_forward_hook(lambda _, __, output: output + 1)
        actor = StochasticActor(net, env.action_spec, in_keys=list(observed(env)))
        collector = config.make_collector(env, actor)
        learn_from_replay(run, collector, loss(actor, [config.make_critic(env)]))
        return collector.inference_policy()


def test_a_scripts_policy_loads_only_if_it_is_the_recipes():
    trained = own_loop(config := sac.Config(**TINY))
    assert load_policy("run")[0].predict(SEEN) == trained.predict(SEEN)
    own_loop(replace(config, out="other"), shifted=True)
    with pytest.raises(ValueError, match=r"a loop in .*test_changed_runs.* gives another"):
        load_policy("other")


def test_the_built_in_loop_does_not_finish_a_scripts_run(capsys):
    class Stopping(SACLoss):
        def forward(self, batch):
            if self.updates == 1:
                signal.raise_signal(signal.SIGTERM)
            return super().forward(batch)

    config = sac.Config(**TINY)
    with pytest.raises(SystemExit):
        own_loop(config, loss=Stopping)
    assert "run your code again, with resume=True and out='run'" in capsys.readouterr().err
    assert main(["train", "sac", "Pendulum-v1", "--out", "run", "--resume"]) != 0
    assert "built-in recipe would go on differently" in capsys.readouterr().err
    own_loop(replace(config, resume=True))
    assert Path("run/summary.json").exists()
