"""A MultiCollector's workers act with the policy as it is now, or it is refused."""

import copy
import dataclasses
import importlib
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.nn.utils import parametrizations

from rlkit.collectors import MultiCollector
from rlkit.modules import EGreedyModule
from rlkit.specs import Categorical
from rlkit.testing import CountingEnv

from .dials import Constant, act, actions, dial, take

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*new episodes start")
multi = partial(MultiCollector, start_method="fork", timeout=60)
VERSION = "collector", "policy_version"
compiled_or_not = pytest.mark.parametrize("compile", [False, "strict"])
slow = partial(pytest.param, marks=pytest.mark.slow)
LEVEL = 0.0


@pytest.fixture(autouse=True)
def _graphs_are_only_traced(monkeypatch):
    monkeypatch.setenv("RLKIT_BACKEND", "trace")


@compiled_or_not
def test_every_change_of_the_policy_reaches_the_next_batch(compile):
    policy = Constant()
    changes = [
        (lambda: None, 1, 0),
        (lambda: None, 1, 0),
        (lambda: policy.weight.data.zero_(), 0, 1),
        (lambda: policy.shift.fill_(2), 2, 2),
        (policy.eval, -2, 3),
        (lambda: setattr(policy, "scale", 3), -6, 4),
        (lambda: setattr(policy, "weight", nn.Parameter(torch.ones(1))), -9, 5),
        (lambda: setattr(policy, "weight", nn.Parameter(torch.full([7], 2.0))), -12, 6),
        (lambda: policy.register_forward_hook(lambda _, __, td: act(td, 5)), 5, 7),
        (lambda: setattr(collector, "policy", Constant()), 1, 8),
        (lambda: None, 1, 8),
    ]
    with multi(1, dial, policy, frames_per_batch=3, compile=compile) as collector:
        for change, action, version in changes:
            change()
            batch = take(collector)
            assert batch["action"].unique().tolist() == [action]
            assert batch[VERSION].unique().tolist() == [version] == [collector.policy_version]
        assert collector.compiled == bool(compile) == bool(collector.compile_seconds)


def test_what_a_plain_function_reads_is_followed_too(monkeypatch):
    net, array, settings = nn.Linear(1, 1), np.zeros(1), {"bonus": 0}
    pair = torch.zeros(()), torch.zeros(1).expand(3)
    net.share_memory().bias.data.zero_()

    def policy(td):
        return act(td, net.bias[0] + array[0] + settings["bonus"] + pair[0] + pair[1][0] + LEVEL)

    with multi(2, dial, policy, frames_per_batch=2) as collector:
        changes = [
            lambda: None,
            lambda: net.bias.data.add_(1),
            lambda: array.fill(1),
            lambda: settings.update(bonus=1),
            lambda: pair[0].fill_(1),
            lambda: pair[1][0].fill_(1),
            lambda: monkeypatch.setitem(globals(), "LEVEL", 1.0),
            lambda: settings.update(bonus=torch.tensor(2.0)),
        ]
        for expected, change in enumerate(changes):
            change()
            assert actions(collector) == [expected]


def test_epsilon_and_the_interaction_type_reach_the_workers():
    explore = EGreedyModule(Categorical(2), eps_init=1.0)

    def policy(td):
        return explore(td.set("action", torch.tensor(1)))

    with multi(2, CountingEnv, policy, frames_per_batch=60) as collector:
        assert actions(collector) == [0, 1]
        with set_interaction_type(InteractionType.DETERMINISTIC):
            assert actions(collector) == [1]
        assert actions(collector) == [0, 1]
        explore.eps = 0.0
        assert actions(collector) == [1]


def test_a_change_that_cannot_reach_the_workers_is_refused_and_can_be_undone():
    class Forgetful(Constant):
        def __getstate__(self):
            return {**vars(self), "_parameters": {}}

    policy, locked = Constant(), Constant()
    locked.lock = threading.Lock()
    cases = [
        ("policy", locked, TypeError, "cannot be sent"),
        ("policy", Forgetful(), ValueError, "Forgetful.weight cannot be found"),
        ("policy", None, ValueError, "lose its policy"),
        ("frames_per_batch", 4, ValueError, "is fixed"),
    ]
    with multi(1, partial(dial, 99), policy, frames_per_batch=1) as collector:
        for step, (name, value, kind, text) in enumerate(cases):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(collector, name, value)
                with pytest.raises(kind, match=text):
                    take(collector)
            batch = take(collector)
            assert (batch["observation"].item(), batch["action"].item()) == (step, 1)


@compiled_or_not
def test_tensors_in_a_librarys_objects_are_followed_without_compiling_again(compile):
    normal, explore = torch.distributions.Normal(0.0, 1.0), EGreedyModule(Categorical(2))
    policy = Constant()
    policy.register_forward_hook(lambda _, __, td: act(td, td["action"] + normal.loc + explore.eps))
    with multi(1, dial, policy, frames_per_batch=3, compile=compile) as collector:
        take(collector, 2)
        compiling = collector.compile_seconds
        for step in range(1, 5):
            normal.loc.add_(10), policy.weight.data.add_(100)
            explore.eps = 0.25 * step
            assert actions(collector) == [1 + 110.25 * step]
        assert (collector.compiled, collector.compile_seconds) == (bool(compile), compiling)


OWN_MODULE = """
import threading
import numpy as np
import torch

UNSET, LOCK, TABLE, LEVEL, OTHER = object(), threading.Lock(), np.zeros(1), 0, 0

def bonus(extra=0):
    return extra

def zero(value=UNSET):
    return 0 if value is UNSET else 1000

class Policy(torch.nn.Module):
    scale = 0

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, td):
        with LOCK:
            return td.set("action", self.weight + self.scale + TABLE[0] + LEVEL + bonus() + zero())
"""


@pytest.mark.parametrize("start_method", ["fork", None, slow("spawn")])
def test_the_variables_of_an_imported_module_are_followed(start_method, tmp_path, monkeypatch):
    name = f"own_policy_{start_method}"
    (tmp_path / f"{name}.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    own = importlib.import_module(name)
    monkeypatch.setitem(sys.modules, name, sys.modules.pop(name))
    settings = dataclasses.make_dataclass("Settings", ["gain"], slots=True)(0)
    inner = type("Subclass", (own.Policy,), {"__module__": name})()

    def policy(td):
        return act(td, inner(td)["action"] + own.OTHER + LEVEL + settings.gain)

    changes = [
        (lambda: None, 0),
        (lambda: inner.weight.data.add_(1), 1),
        (lambda: own.TABLE.fill(1), 2),
        (lambda: setattr(own, "LEVEL", 1), 3),
        (lambda: setattr(own, "OTHER", 1), 4),
        (lambda: setattr(own.bonus, "__defaults__", (1,)), 5),
        (lambda: setattr(own.Policy, "scale", 1), 6),
        (lambda: setattr(type(inner), "scale", 2), 7),
        (lambda: delattr(type(inner), "scale"), 6),
        (lambda: setattr(own, "bonus", lambda: 3), 8),
        (lambda: monkeypatch.setitem(globals(), "LEVEL", 1.0), 9),
        (lambda: setattr(settings, "gain", 1), 10),
    ]
    with multi(2, dial, policy, frames_per_batch=2, start_method=start_method) as collector:
        for change, expected in changes:
            change()
            assert actions(collector) == [expected]
        own.LOCK = threading.Lock()
        with pytest.raises(TypeError, match="a new lock, which cannot be sent"):
            take(collector)


class Copied:
    """Its pickle holds its tensor, but loading makes a copy."""

    def __init__(self):
        self.value = torch.zeros(())

    def __setstate__(self, state):
        self.value = state["value"].clone()


class Converted(Copied):
    """Its pickle holds a number in place of its tensor."""

    def __getstate__(self):
        return {"number": self.value.item()}

    def __setstate__(self, state):
        self.value = torch.tensor(state["number"])


class Unpicklable(Copied):
    def __reduce__(self):
        raise TypeError("never")


def locked():
    return SimpleNamespace(value=torch.zeros(()), lock=threading.Lock())


@pytest.mark.parametrize("make", [Copied, Converted, Unpicklable, locked])
def test_objects_that_pickle_in_their_own_way_are_followed(make):
    holder = make()
    with multi(1, dial, lambda td: act(td, holder.value), frames_per_batch=1) as collector:
        for step in range(3):
            assert (actions(collector), collector.policy_version) == ([step], step)
            holder.value.add_(1)


class First(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, td):
        return act(td, self.net(td["observation"])[0])


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("wrap", "compile"),
    [
        (parametrizations.weight_norm, False),
        (parametrizations.spectral_norm, False),
        (nn.utils.weight_norm, False),
        (nn.utils.spectral_norm, False),
        (parametrizations.spectral_norm, "strict"),
        slow(parametrizations.weight_norm, "strict"),
        slow(nn.utils.weight_norm, "strict"),
        slow(nn.utils.spectral_norm, "strict"),
        slow(partial(torch.compile, backend="eager"), False),
        slow(partial(torch.compile, backend="eager"), "strict"),
        slow(lambda net: torch.compile(lambda x: net(x), backend="eager"), False),
    ],
)
def test_wrapped_layers_act_as_they_do_here(wrap, compile):
    torch.manual_seed(0)
    layer = nn.Linear(1, 2)  # Of rank one, so that spectral norm is exact after one iteration.
    net = wrap(layer)

    with multi(1, dial, First(net), frames_per_batch=3, compile=compile) as collector:
        for _ in range(5):
            net(torch.ones(1))  # As an update would, it lets spectral norm iterate.
            batch = take(collector)
            torch.testing.assert_close(batch["action"], net(batch["observation"])[..., 0].detach())
            for weight in layer.parameters():
                weight.data.add_(torch.rand_like(weight))


def in_place(self):
    self.shift.add_(1)


def by_assignment(self):
    self.shift = self.shift + 1


def a_number(self):
    self.scale += 1


def a_weight(self):
    self.weight.data.mul_(2)


@pytest.mark.parametrize(
    ("change", "name", "compile"),
    [
        (in_place, "shift", False),
        (by_assignment, "shift", False),
        (a_weight, "weight", False),
        (a_number, "scale", False),
        slow(in_place, "shift", "strict"),
        slow(by_assignment, "shift", "strict"),
    ],
)
def test_a_policy_that_carries_a_value_from_step_to_step_is_refused(change, name, compile):
    class Restless(Constant):
        def forward(self, td):
            change(self)
            return super().forward(td)

    with multi(1, dial, Restless(), frames_per_batch=3, compile=compile) as collector:
        for _ in range(3):
            with pytest.raises(ValueError, match=rf"changes Restless\.{name} as it acts"):
                take(collector)


def test_a_tensor_that_changes_only_in_a_later_batch_is_refused_in_that_batch():
    best = torch.ones(())

    def policy(td):
        return act(td, best.add_(td["observation"][0] == 4))

    with multi(1, partial(dial, 99), policy, frames_per_batch=2) as collector:
        take(collector, 2)
        with pytest.raises(ValueError, match="changes best as it acts"):
            take(collector)


@pytest.mark.parametrize("first_cached", [0, 4])
def test_a_policy_may_keep_scratch_values_and_caches_but_never_old_ones(first_cached):
    class Caching(Constant):
        doubled = None

        def forward(self, td):
            if td["observation"] < first_cached:
                return act(td, 2 * self.weight[0])
            if self.doubled is None:
                self.doubled = 2 * self.weight[0]
            self.last = torch.distributions.Normal(td["observation"], 1.0)
            if not first_cached:
                self.shift.copy_(td["observation"][0])
            return act(td, self.doubled)

    policy = Caching()
    with multi(1, partial(dial, 99), policy, frames_per_batch=2) as collector:
        for step in range(1, 7):
            assert actions(collector) == [2 * step]
            policy.weight.data.add_(1)


def test_scratch_values_do_not_make_a_worker_trace_again():
    class Noting(Constant):
        def forward(self, td):
            self.last = td["observation"] + 1
            return super().forward(td)

    policy, seconds = Noting(), []
    with multi(1, dial, policy, frames_per_batch=3, compile="strict") as collector:
        for step in range(1, 7):
            assert actions(collector) == [step]
            seconds.append(collector.compile_seconds)
            policy.weight.data.add_(1)
    assert seconds[0] == seconds[-1] > 0


def test_a_generator_that_is_made_on_first_use_does_not_repeat_its_draws():
    class Noisy(Constant):
        rng = None

        def forward(self, td):
            self.rng = self.rng or np.random.default_rng(0)
            return act(td, self.rng.random())

    policy, drawn = Noisy(), []
    with multi(1, dial, policy, frames_per_batch=2) as collector:
        for _ in range(4):
            drawn += actions(collector)
            policy.weight.data.add_(1)
    assert len(set(drawn)) == 8


def test_a_policy_that_keeps_a_history_is_refused_and_can_be_replaced():
    seen = []

    def policy(td):
        seen.append(td["observation"])
        return act(td, len(seen))

    with multi(1, dial, policy, frames_per_batch=2) as collector:
        with pytest.raises(ValueError, match="changes seen as it acts"):
            take(collector)
        collector.policy = Constant()
        assert actions(collector) == [1]


def test_a_scratch_value_that_the_learner_writes_too_is_no_memory():
    class Noting(Constant):
        def forward(self, td):
            self.last, self.rows = td["observation"] * self.weight, td.numel()
            return super().forward(td)

    policy = Noting()
    with multi(1, dial, policy, frames_per_batch=2) as collector:
        for step in range(1, 6):
            batch = take(collector)
            assert batch["action"].unique().tolist() == [step]
            policy(batch[0, : 1 + step % 2])
            policy.weight.data.add_(1)


def test_a_changed_number_does_not_wait_for_the_queued_batches(tmp_path):
    def policy(td):
        while settings["level"] == 0 and td["observation"] == 1 and not gate.exists():
            time.sleep(0.01)
        return act(td, settings["level"])

    gate, settings = tmp_path / "gate", {"level": 0}
    factories = [dial, partial(dial, start=10)]
    with multi(2, factories, policy, frames_per_batch=2, sync=False, in_order=False) as collector:
        for settings["level"] in range(5):
            batch = take(collector)
            assert (batch["collector", "worker"] == 1).all()
            assert (batch["action"] == batch[VERSION]).all()
        gate.touch()


@pytest.mark.cuda
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_policy_on_a_gpu_acts_on_the_cpu_and_gets_its_batches_there(start_method):
    policy = Constant().cuda()
    with MultiCollector(2, dial, policy, frames_per_batch=4, start_method=start_method) as ours:
        policy.weight.data.fill_(2)
        batch = take(ours)
    assert policy.weight.is_cuda
    assert batch["action"].is_cuda
    assert (batch["action"] == 2).all()


def test_batch_norm_acts_in_evaluation_mode():
    layer = nn.BatchNorm1d(1)
    layer.running_mean.fill_(3)
    net = nn.Sequential(nn.Unflatten(0, (1, 1)), layer, nn.Flatten(0))
    expected = copy.deepcopy(net).eval()

    with multi(1, dial, First(net), frames_per_batch=3) as collector:
        batch = take(collector)
    actions = torch.cat([expected(each) for each in batch["observation"][0]])
    torch.testing.assert_close(batch["action"][0], actions.detach())
