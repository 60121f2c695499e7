"""Nothing goes stale: whatever changes takes effect, by being read again or by a new trace."""

import sys
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, interaction_type, set_interaction_type
from torch import nn

from rlkit.graphs import Graph

X, Y = ("x",), ("y",)
SCALE = 2.0
NET = nn.Linear(3, 3)
config = ModuleType("my_config")
config.gain = 1.0


@dataclass(slots=True)
class Slotted:
    shift: float = 0.0


class Policy(nn.Module):
    _graph_ignore = ("calls",)
    power = 1

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=0.0), nn.Tanh())
        self.register_buffer("bias", torch.zeros(3))
        self.gain, self.calls, self.extra = 1.0, 0, None
        self.options = {"shifts": [0.0], "pair": (torch.zeros(()), 1), "flags": set()}
        self.settings, self.slotted = SimpleNamespace(shift=0.0), Slotted()
        self.array = np.zeros(3, np.float32)
        self.data = TensorDict(shift=torch.zeros(3))
        self.squash = partial(torch.clamp, max=100.0)

    @property
    def factor(self):
        return SCALE * config.gain

    def forward(self, x):
        y = self.net(x.to(self.bias.dtype)) * self.gain * self.factor + self.bias
        y = y + sum(self.options["shifts"]) + self.options["pair"][0] + len(self.options["flags"])
        y = y + self.settings.shift + self.slotted.shift + float(self.array[0]) + self.data["shift"]
        return self.squash(y if self.extra is None else y + self.extra) ** self.power


def graph_of(policy):
    return Graph(lambda leaves: {Y: policy(leaves[X])}, watch=[policy], compile="strict")


HERE = globals()
RETRACED = {
    "eval": lambda p, patch: p.eval(),
    "number": lambda p, patch: setattr(p, "gain", 3.0),
    "number to tensor": lambda p, patch: setattr(p, "gain", torch.tensor([1.0, 2.0, 3.0])),
    "none to tensor": lambda p, patch: setattr(p, "extra", torch.ones(3)),
    "list item": lambda p, patch: p.options["shifts"].append(1.0),
    "set item": lambda p, patch: p.options["flags"].add("on"),
    "tuple": lambda p, patch: p.options.update(pair=(torch.ones(()), 1)),
    "namespace": lambda p, patch: setattr(p.settings, "shift", 1.0),
    "slots": lambda p, patch: setattr(p.slotted, "shift", 1.0),
    "array": lambda p, patch: p.array.fill(1.0),
    "partial": lambda p, patch: p.squash.keywords.update(max=0.0),
    "activation": lambda p, patch: p.net.__setitem__(2, nn.ReLU()),
    "added layer": lambda p, patch: p.net.append(nn.ReLU()),
    "dtype": lambda p, patch: p.double(),
    "hook": lambda p, patch: p.net[0].register_forward_hook(lambda m, x, y: -y),
    "pre-hook": lambda p, patch: p.register_forward_pre_hook(lambda m, x: -x[0]),
    "global": lambda p, patch: patch.setitem(HERE, "SCALE", 5.0),
    "config module": lambda p, patch: patch.setattr(config, "gain", 4.0),
    "class attribute": lambda p, patch: patch.setattr(Policy, "power", 2),
    "instance over class": lambda p, patch: setattr(p, "power", 2),
    "method": lambda p, patch: patch.setattr(Policy, "forward", lambda self, x: x + 1),
    "code": lambda p, patch: patch.setattr(Policy.factor.fget, "__code__", (lambda s: 7).__code__),
}
READ_AGAIN = {
    "load_state_dict": lambda p, patch: p.load_state_dict(Policy().state_dict()),
    "assigned weights": lambda p, patch: p.load_state_dict(Policy().state_dict(), assign=True),
    "data": lambda p, patch: setattr(p.net[0].weight, "data", torch.randn(3, 3).t()),
    "buffer": lambda p, patch: setattr(p, "bias", torch.ones(3)),
    "similar layer": lambda p, patch: p.net.__setitem__(0, nn.Linear(3, 3)),
    "tensordict": lambda p, patch: p.data.set("shift", torch.ones(3)),
    "tensor in a tuple": lambda p, patch: p.options["pair"][0].fill_(1.0),
}


@pytest.mark.parametrize("change", [*RETRACED, *READ_AGAIN])
def test_a_change_takes_effect(change, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_config", config)
    policy, x = Policy(), torch.randn(5, 3)
    graph = graph_of(policy)
    before = graph({X: x})[Y]
    graph({X: x})
    (RETRACED | READ_AGAIN)[change](policy, monkeypatch)
    after = graph({X: x})[Y]
    torch.testing.assert_close(after, policy(x))
    assert after.dtype != before.dtype or not torch.allclose(after, before)
    assert graph.compiled
    if change in READ_AGAIN:
        assert graph.compilations == 1


def test_flips_and_ignored_attributes_need_no_new_trace():
    policy, x = Policy(), torch.randn(5, 3)
    graph = graph_of(policy)
    for call in range(50):
        policy.train(call % 2 == 0)
        policy.calls += 1
        torch.testing.assert_close(graph({X: x})[Y], policy(x))
        if call == 1:
            spent = graph.compile_seconds
    assert (graph.compilations, graph.compile_seconds) == (2, spent)


def test_a_lambda_follows_its_global_network_and_its_closure(monkeypatch):
    shift = 0.0
    graph, x = graph_of(lambda x: NET(x) + shift), torch.randn(3)
    graph({X: x})
    monkeypatch.setitem(HERE, "NET", nn.Linear(3, 3))
    torch.testing.assert_close(graph({X: x})[Y], NET(x))
    shift = 1.0
    torch.testing.assert_close(graph({X: x})[Y], NET(x) + 1)


def test_a_global_hook_takes_effect():
    net, x = nn.Identity(), torch.ones(2)
    graph = graph_of(net)
    graph({X: x})
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 3):
        assert graph({X: x})[Y].tolist() == [3, 3]


def test_hooking_or_freezing_a_weight_takes_effect():
    net = nn.Linear(2, 1)

    def fn(leaves):
        trained = [p for p in net.parameters() if p.requires_grad]
        return {Y: sum(g.sum() for g in torch.autograd.grad(net(leaves[X]).sum(), trained))}

    graph = Graph(fn, watch=[net], compile="strict")
    assert graph({X: torch.ones(2)})[Y] == 3
    with net.bias.register_hook(lambda gradient: gradient * 5):
        assert graph({X: torch.ones(2)})[Y] == 7
    assert graph({X: torch.ones(2)})[Y] == 3
    net.weight.requires_grad_(False)
    assert graph({X: torch.ones(2)})[Y] == 1


@pytest.mark.parametrize(
    "mode",
    [
        partial(set_interaction_type, InteractionType.RANDOM),
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu", torch.bfloat16),
    ],
)
def test_an_ambient_mode_takes_effect(mode):
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()), torch.randn(4, 3)

    def policy(x):
        return net(x) + (interaction_type() is not None) + 2 * torch.is_grad_enabled()

    graph = graph_of(policy)
    graph({X: x})
    with mode():
        torch.manual_seed(1)
        got = graph({X: x})[Y]
        torch.manual_seed(1)
        torch.testing.assert_close(got, policy(x))


@pytest.mark.parametrize("pin", [False, True])
def test_shapes_dtypes_keys_and_static_arguments_select_a_graph(pin):
    def fn(leaves, power):
        rows = sum(len(value) for key, value in leaves.items() if key != X)  # Shapes alone.
        return {Y: leaves[X] ** power + rows}

    calls = [
        ({X: torch.rand(2)}, 2),
        ({X: torch.rand(2)}, 3),
        ({X: torch.rand(3)}, 2),
        ({X: torch.rand(2).double()}, 2),
        ({X: torch.rand(2), Y: torch.rand(4)}, 2),
        ({X: torch.rand(2), Y: torch.rand(5)}, 2),
    ]
    graph = Graph(fn, compile="strict")
    with graph.pinned() if pin else torch.enable_grad():
        for call in calls * 2:
            torch.testing.assert_close(graph(*call), fn(*call))
    assert graph.compilations == len(calls)


def test_pinning_skips_python_values_until_it_ends_but_never_tensors():
    state = {"gain": 1.0, "bias": torch.zeros(1)}
    graph = graph_of(lambda x: x * state["gain"] + state["bias"])
    leaves = {X: torch.ones(1)}
    with graph.pinned():
        graph(leaves)
        state.update(gain=2.0, bias=torch.ones(1))
        assert graph(leaves)[Y].tolist() == [2]
    with graph.pinned():
        assert graph(leaves)[Y].tolist() == [3]
        state["bias"] = torch.ones(2)
        assert graph(leaves)[Y].tolist() == [3, 3]
