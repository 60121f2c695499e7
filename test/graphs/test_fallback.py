"""What cannot be compiled runs eagerly after one warning that names the cause."""

import itertools
import random
import warnings
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from rlkit._tracing import is_tracing
from rlkit.graphs import Graph, backends

X, Y = ("x",), ("y",)


class Odd(nn.Module):
    def __init__(self, trick):
        super().__init__()
        self.trick = trick
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("steps", torch.zeros(4))
        self.calls, self.seen, self.rng = 0, [], np.random.default_rng(0)
        self.head = self.steps[:3]

    def forward(self, leaves):
        self.steps.add_(1)
        return {Y: self.trick(self, leaves[X] + torch.rand(3))}


def count(self, x):
    self.calls += 1
    return x * self.calls


def log(self, x):
    self.seen.append(x)
    return x


def assign_data(self, x):
    self.weight.data = self.weight.data + 1
    return x * self.weight


def count_in_trace(self, x):
    self.calls += is_tracing()
    return x


TRICKS = {
    r"reads the value of a tensor.*test_fallback.py:\d+": lambda s, x: x if x.sum() > 0 else -x,
    "reads the value": lambda s, x: x * s.weight[0].item(),
    "depends on data": lambda s, x: x[x > 0.5].sum(),
    "NumPy": lambda s, x: torch.from_numpy(x.numpy() * 2),
    "to a list": lambda s, x: x * s.weight.tolist()[0],
    "torch.stack": lambda s, x: torch.tensor([x[0], x[1]]),
    r"\.data": assign_data,
    r"Odd\.calls on every call": count,
    r"Odd\.seen": log,
    r"Python value Odd\.calls": count_in_trace,
    "numpy.random": lambda s, x: x + np.random.rand(),
    r"Odd\.rng": lambda s, x: x + s.rng.random(),
    "draws from random": lambda s, x: -x if random.random() < 1e-9 else x,
    "out=": lambda s, x: torch.rand(3, out=torch.empty(3)),
    "shares memory": lambda s, x: x + s.head,
    r'output "y" differs.*call 1': lambda s, x: x + is_tracing(),
}


def run(function, module):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    outputs = [function({X: torch.ones(3)}) for _ in range(3)]
    return outputs, module.state_dict(), module.calls, module.seen, random.random(), torch.rand(1)


@pytest.mark.parametrize("cause", TRICKS)
def test_it_warns_once_and_matches_eager(cause):
    module, twin = Odd(TRICKS[cause]), Odd(TRICKS[cause])
    graph = Graph(module, watch=[module], name="the odd step")
    with pytest.warns(RuntimeWarning, match=f"The odd step cannot be compiled.*{cause}") as caught:
        got = run(graph, module)
    assert len(caught) == 1
    torch.testing.assert_close(got, run(twin, twin))
    assert not graph.compiled


def test_strict_raises_and_changes_nothing():
    module, before = Odd(count), torch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"Odd\.calls.*compile=False"):
        Graph(module, watch=[module], compile="strict")({X: torch.ones(3)})
    assert (module.calls, module.steps[0]) == (0, 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_state_that_freezes_out_of_sight_shows_on_the_second_call():
    class Ticks:
        _graph_opaque = True
        values = itertools.cycle([0.0, 1.0])  # The trace sees what the first eager call saw.

    ticks = Ticks()
    with pytest.warns(RuntimeWarning, match="differs from what eager code gives on call 2"):
        Graph(lambda leaves: {Y: leaves[X] + next(ticks.values)})({X: torch.ones(1)})


@pytest.mark.parametrize("wrong", ["output", "state"])
def test_wrongly_compiled_code_is_caught(wrong, monkeypatch):
    def miscompile(trace):
        def code(arguments):
            if wrong == "state":
                arguments = [argument.clone() for argument in arguments]
            return [y + (wrong == "output") for y in backends.interpret(trace)(arguments)]

        return code

    monkeypatch.setattr(backends, "compiled", miscompile)
    module = Odd(lambda s, x: x)
    with pytest.warns(
        RuntimeWarning, match={"output": '"y" differs', "state": "steps differs"}[wrong]
    ):
        Graph(module, watch=[module])({X: torch.ones(3)})
    assert module.steps[0] == 1


def test_an_error_of_the_function_itself_propagates_and_changes_nothing():
    module = Odd(lambda s, x: count(s, x) @ torch.ones(len(x) if x.ndim == 1 else 9))
    graph, before = Graph(module, watch=[module]), torch.get_rng_state()
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(RuntimeError, match="size mismatch"),
    ):
        graph({X: torch.ones(2, 3)})
    assert (module.calls, module.steps[0], graph.eager) == (0, 0, False)
    assert torch.equal(torch.get_rng_state(), before)


def test_it_gives_up_on_a_value_that_keeps_changing():
    settings = {"gain": 0.0}
    graph = Graph(lambda leaves: {Y: leaves[X] * settings["gain"]}, watch=[settings])
    with pytest.warns(RuntimeWarning, match=r"\['gain'\] keeps changing"):  # noqa: PT031
        for gain in range(20):
            settings["gain"] = float(gain)
            assert graph({X: torch.ones(())})[Y] == gain
    assert graph.compilations < 10


def test_it_gives_up_on_shapes_that_keep_changing():
    graph = Graph(lambda leaves: {Y: leaves[X].sum()})
    with pytest.warns(RuntimeWarning, match="shapes or keys of its inputs keep changing"):
        sums = [graph({X: torch.ones(n)})[Y] for n in range(50)]
    assert sums == list(range(50))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_runs_eagerly():
    net, x = torch.jit.script(nn.Linear(3, 2)), torch.ones(3)
    with pytest.warns(RuntimeWarning, match="is TorchScript"):
        assert torch.equal(Graph(lambda t: {Y: net(t[X])}, watch=[net])({X: x})[Y], net(x))


def test_every_kind_of_python_state_sees_each_call_once():
    calls, counter, recent, array = 0, Counter(a=1), deque([0], maxlen=9), np.zeros(1)
    names = {0}

    def fn(leaves):
        nonlocal calls
        calls += 1
        counter.update("ab")
        recent.append(calls)
        names.add(len(names))
        array[0] += 1
        return leaves

    with pytest.warns(RuntimeWarning, match="on every call"):
        Graph(fn, watch=[fn])({})
    assert (calls, counter, list(recent)) == (1, {"a": 2, "b": 1}, [0, 1])
    assert (names, array[0]) == ({0, 1}, 1)


def test_leaves_must_be_tensors():
    with pytest.warns(RuntimeWarning, match='input "x" is a str'):
        assert Graph(lambda leaves: leaves)({X: "text"}) == {X: "text"}
    with pytest.warns(RuntimeWarning, match='output "y" is not a tensor'):
        assert Graph(lambda leaves: {Y: 3})({}) == {Y: 3}


def test_bad_settings_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="strict"):
        Graph(dict, compile="yes")
    monkeypatch.setenv("RLKIT_BACKEND", "tvm")
    with pytest.raises(ValueError, match="RLKIT_BACKEND"):
        Graph(dict)
