"""The buffers around a captured graph: on a GPU, and on the CPU with a stand-in for capture."""

import copy
import gc

import pytest
import torch
from torch import nn

from rlkit.graphs import Graph
from rlkit.graphs.cuda.capture import CAPTURERS
from rlkit.graphs.cuda.host import Mirror

X, Y = ("x",), ("y",)


pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)
        self.register_buffer("position", torch.zeros(3))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, leaves):
        self.steps.add_(1)
        step = self.net(leaves[X].mul_(2)).detach() + torch.randn_like(self.position)
        self.position = self.position + step
        return {Y: self.position * self.steps}


def history(function, module, device, between=lambda module: None):
    torch.manual_seed(1)
    rows = []
    for _ in range(6):
        leaves = {X: torch.randn(3, device=device)}
        rows.append((function(leaves), leaves, module.position, module.steps.clone()))
        between(module)
    return rows


def test_a_replay_leaves_earlier_inputs_and_results_alone(device):
    graph = Graph(lambda leaves: {Y: leaves[X] + 1}, compile="strict")
    one, minus_one = torch.ones(1, device=device), -torch.ones(1, device=device)
    first, second = graph({X: one}), graph({X: minus_one})
    assert (first[Y].item(), second[Y].item(), one.item()) == (2, 0, 1)


def test_replays_equal_eager_from_the_capturing_call_on(device, captures):
    module = Drift().to(device)
    twin = copy.deepcopy(module)
    graph = Graph(module, watch=[module], compile="strict")
    torch.testing.assert_close(history(graph, module, device), history(twin, twin, device))
    assert len(captures) == 1


def test_state_that_moves_is_followed_without_endless_captures(device, captures):
    def move(module):
        module.steps = module.steps + 10
        module.net.weight.data = module.net.weight.data * 0.5

    module = Drift().to(device)
    twin = copy.deepcopy(module)
    graph = Graph(module, watch=[module], compile="strict")
    got = history(graph, module, device, move)
    torch.testing.assert_close(got, history(twin, twin, device, move))
    assert len(captures) == 3


def test_each_variant_is_captured_once_unless_the_user_opts_out(captures):
    for cudagraph in (False, True):
        graph = Graph(lambda leaves, n: {Y: leaves[X] * n}, cudagraph=cudagraph)
        assert [graph({X: torch.ones(())}, n)[Y] for n in (2, 3, 2, 3)] == [2, 3, 2, 3]
        assert (len(captures), graph.captured) == (2 * cudagraph, cudagraph)


def refusing(work, device, generators):
    raise RuntimeError("operation not permitted when stream is capturing")


def idle(work, device, generators):
    results = work()
    return lambda: results


@pytest.mark.parametrize(("capturer", "cause"), [(refusing, "not permitted"), (idle, "differs")])
def test_a_failed_capture_warns_once_and_runs_compiled(capturer, cause, monkeypatch):
    monkeypatch.setitem(CAPTURERS, "cpu", capturer)
    module = Drift()
    twin = copy.deepcopy(module)
    graph = Graph(module, watch=[module], compile="strict")
    with pytest.warns(RuntimeWarning, match=f"No CUDA graph.*{cause}") as caught:
        got = history(graph, module, "cpu")
    torch.testing.assert_close(got, history(twin, twin, "cpu"))
    assert (len(caught), graph.compiled, graph.captured) == (1, True, False)


class Hosted(nn.Module):
    """Reads a tensor that stays on the CPU, a literal, and noise that it draws there."""

    def __init__(self):
        super().__init__()
        self.gain, self.calls = torch.ones(2), torch.zeros(())

    def forward(self, leaves):
        on_host = self.gain * torch.tensor([1.0, 2.0]) + torch.arange(2) + torch.randn(2)
        return {Y: leaves[X] * on_host.to(leaves[X].device) + torch.tensor(0.5)}


def test_what_is_read_on_the_host_reaches_a_capture_on_the_device(captured_devices):
    module = Hosted()
    Graph(module, watch=[module], compile="strict")({X: torch.ones(2, device="meta")})
    assert captured_devices == {"meta"}


def test_a_write_on_the_host_stays_there(captured_devices):
    def counting(leaves):
        module.calls += 1
        return module(leaves)

    module = Hosted()
    graph = Graph(counting, watch=[module], compile="strict")
    with pytest.warns(RuntimeWarning, match="No CUDA graph.*on the CPU too"):
        assert all(graph({X: torch.ones(2, device="meta")})[Y].is_meta for _ in range(3))
    assert (module.calls, graph.compiled, graph.captured) == (3, True, False)


def test_a_mirror_follows_its_source_at_one_address():
    source = torch.zeros(2)
    mirror = Mirror(source)
    first = mirror(source)
    assert mirror(source)._version == 1
    assert mirror(source.add_(3)) is first
    assert (first.tolist(), first._version) == ([3, 3], 2)


@pytest.mark.cuda
def test_a_capture_sees_changes_on_the_host():
    def outputs(function, module):
        torch.manual_seed(1)
        rows = []
        for gain in (1.0, 1.0, 3.0, -2.0):
            module.gain.fill_(gain)
            rows.append(function({X: torch.ones(2, device="cuda")})[Y])
        return rows

    module = Hosted()
    graph = Graph(module, watch=[module], compile="strict")
    torch.testing.assert_close(outputs(graph, module), outputs(module, module))
    assert (graph.captured, graph.compilations) == (True, 1)


@pytest.mark.cuda
@pytest.mark.parametrize("fault", [lambda x: x.item(), lambda x: 1 / 0], ids=["cuda", "python"])
def test_a_failed_capture_leaves_the_stream_the_generators_and_the_memory_usable(fault):
    device, own = torch.device("cuda", 0), torch.Generator("cuda")
    stream, x = torch.cuda.current_stream(), torch.ones((), device="cuda")

    def draws():
        return [torch.rand(3, device=device), torch.rand(3, device=device, generator=own)]

    def seeded(function):
        torch.manual_seed(1), own.manual_seed(2)
        return [each.clone() for each in function()]

    expected = seeded(draws)
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        CAPTURERS["cuda"](lambda: [*draws(), fault(x)], device, [own])
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    torch.testing.assert_close(seeded(draws), expected)
    torch.testing.assert_close(seeded(CAPTURERS["cuda"](draws, device, [own])), expected)


@pytest.mark.cuda
def test_a_graph_outlives_others_and_the_garbage_collector():
    x = torch.randn(4096, 64, device="cuda")
    expected = x.T @ x

    def capture():
        return CAPTURERS["cuda"](lambda: [x.T @ x], x.device, [])

    kept = capture()
    for _ in range(40):  # torch hands out 32 streams in turn.
        cycle = [capture()]
        cycle.append(cycle)
    del cycle
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(kept()[0], expected, rtol=1e-4, atol=1e-2)


def test_a_device_without_a_back_end_runs_eagerly(monkeypatch):
    monkeypatch.setattr("rlkit.graphs.compiler._DEVICES", {"cpu"})
    graph = Graph(lambda leaves: {Y: leaves[X] + 1})
    with pytest.warns(RuntimeWarning, match="no back end for the device meta"):
        assert graph({X: torch.ones(2, device="meta")})[Y].shape == (2,)
    assert graph.eager
