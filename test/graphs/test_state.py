"""A graph changes state as eager code does, and hands out results that are the caller's."""

import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rlkit._moments import RunningMoments
from rlkit._tensordicts import build, flatten
from rlkit._tracing import is_tracing
from rlkit.graphs import Graph
from rlkit.graphs.cuda.inductor import unaliased
from rlkit.graphs.introspection import is_users
from rlkit.specs import Bounded

X, Y, Z = ("x",), ("y",), ("z",)


def strict(fn, *watch, **options):
    return Graph(fn, watch=watch or [fn], compile="strict", **options)


def add_one(leaves):
    return {Y: leaves[X] + 1}


class Walker(nn.Module):
    """State of every kind: changed in place, rebound, and shared between two slots."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.moments = RunningMoments((3,))
        self.spec = Bounded(-2.0, 2.0, (3,))
        self.register_buffer("position", torch.zeros(4, 3))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.now = {"position": self.position}

    def forward(self, leaves):
        td = build(leaves, torch.Size([4]), {})
        self.moments.update(td["x"])
        self.steps.add_(1)
        previous = self.now["position"]
        self.position = self.spec.project(self.position + self.net(td["x"]).detach())
        self.now.update(position=self.position)
        td["y"], td["z"] = self.position, previous + nn.functional.one_hot(self.steps % 3, 3)
        return flatten(td)


def test_state_follows_eager_from_the_first_call():
    eager = Walker()
    walker = copy.deepcopy(eager)
    graph = strict(walker)
    for call in range(5):
        if call == 3:  # The two slots stop being one tensor.
            walker.position, eager.position = torch.ones(4, 3), torch.ones(4, 3)
        leaves = {X: torch.randn(4, 3)}
        torch.testing.assert_close(graph(leaves), eager(leaves))
        torch.testing.assert_close(walker.state_dict(), eager.state_dict())
    assert (graph.compiled, graph.compilations) == (True, 1)
    assert graph.compile_seconds > 0


def test_a_later_call_leaves_an_earlier_result_alone():
    graph = strict(add_one)
    first, second = graph({X: torch.tensor(1.0)}), graph({X: torch.tensor(-1.0)})
    assert (first[Y].item(), second[Y].item()) == (2.0, 0.0)


def test_outputs_never_alias_state():
    state = {"sum": torch.zeros(2), "last": torch.zeros(2), "fixed": torch.ones(2)}

    def fn(leaves):
        state["sum"].add_(leaves[X])
        state["last"] = leaves[X] * 2
        return {X: state["sum"], Y: state["last"], Z: state["fixed"][:1]}

    for value in strict(fn)({X: torch.ones(2)}).values():
        value.fill_(99.0)
    assert [value.tolist() for value in state.values()] == [[1, 1], [2, 2], [1, 1]]


def test_results_that_compiled_code_lets_share_memory_are_copied():
    code = unaliased(lambda arguments: [arguments[0][1:], y := arguments[0] + 1, y, -y])
    for x in (torch.zeros(2), torch.ones(2)):
        assert len({t.untyped_storage().data_ptr() for t in (x, *code([x]))}) == 5


def test_an_input_that_passes_through_is_not_copied_unless_it_is_kept():
    kept = [torch.zeros(3)]

    def fn(leaves):
        kept[0] = leaves[Z]
        return leaves

    x, z = torch.randn(4, 2).t(), torch.randn(3)
    out = strict(fn)({X: x, Z: z})
    assert out[X] is x
    assert out[Z].data_ptr() != kept[0].data_ptr()
    assert torch.equal(out[Z], z)


def test_a_written_tensor_may_be_in_two_slots_and_then_in_one():
    shared = torch.zeros(2)
    state = {"a": shared, "b": shared}

    def fn(_):
        state["a"].add_(1)
        return {Y: state["b"] * 10}

    graph = strict(fn)
    assert [graph({})[Y][0].item() for _ in range(2)] == [10, 20]
    state["b"] = torch.zeros(2)
    assert graph({})[Y][0] == 0
    state["b"] = state["a"]
    assert graph({})[Y][0] == 40


def test_tied_weights_share_a_gradient_until_they_are_untied():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    net[1].weight = net[0].weight

    def fn(leaves):
        return {Y: torch.autograd.grad(net(leaves[X]).sum(), net[0].weight)[0]}

    graph, leaves = strict(fn), {X: torch.randn(3, 2)}
    torch.testing.assert_close(graph(leaves), fn(leaves))
    net[1].weight = nn.Parameter(torch.randn(2, 2))
    torch.testing.assert_close(graph(leaves), fn(leaves))


def test_a_container_may_be_replaced_by_the_function_or_from_outside():
    holder = nn.Module()
    holder.now = {"n": torch.zeros(1)}

    def fn(_):
        holder.now = {"n": holder.now["n"] + 1}
        return {}

    graph = strict(fn)
    graph({})
    holder.now = {"n": torch.ones(1)}  # Equal to the old one, but not the same.
    graph({})
    graph({})
    assert (holder.now["n"].item(), graph.compilations) == (3, 1)


def test_tensors_that_the_walk_misses_are_used_by_reference():
    class Hidden:
        _graph_opaque = True
        calls, scale, rng = torch.zeros(()), torch.ones(2), torch.Generator().manual_seed(3)

    hidden = Hidden()

    def fn(leaves):
        hidden.calls.add_(1)
        noise = torch.rand(2, generator=hidden.rng)
        return {Y: leaves[X] * hidden.scale + torch.tensor([1.0, 2.0]), Z: noise}

    graph = strict(fn)
    first = graph({X: torch.ones(2)})
    assert torch.equal(first[Z], torch.rand(2, generator=torch.Generator().manual_seed(3)))
    hidden.scale.fill_(5.0)
    assert graph({X: torch.ones(2)})[Y].tolist() == [6, 7]
    assert (hidden.calls.item(), graph.compilations) == (2, 1)


def test_strides_need_no_new_graph_and_an_input_is_written_through_them():
    def fn(leaves):
        leaves[X].add_(1)
        return {Y: leaves[X] @ leaves[Z]}

    graph = strict(fn)
    for x in (torch.randn(3, 2).t(), torch.randn(2, 3), torch.randn(2, 6)[:, ::2]):
        z, before = torch.randn(1).expand(3), x.clone()
        torch.testing.assert_close(graph({X: x, Z: z})[Y], (before + 1) @ z)
        torch.testing.assert_close(x, before + 1)
    assert graph.compilations == 1


def test_one_tensor_may_be_given_under_two_keys():
    def fn(leaves):
        leaves[X].mul_(2)
        return {Y: leaves[Z] + 0}

    graph, both = strict(fn), torch.ones(2)
    assert graph({X: torch.ones(2), Z: torch.ones(2)})[Y].tolist() == [1, 1]
    assert graph({X: both, Z: both})[Y].tolist() == [2, 2]


def test_a_call_that_does_not_commit_changes_nothing():
    state = {"sum": torch.zeros(()), "last": torch.zeros(())}

    def fn(leaves):
        state["sum"].data.add_(leaves[X])
        state["last"] = leaves[X] + 0
        return {Y: leaves[X] > 0}

    for graph in (strict(fn, commit=Y), Graph(fn, watch=[fn], commit=Y, compile=False)):
        state["sum"].zero_()
        for x in (-5.0, 2.0, -7.0):
            graph({X: torch.tensor(x)})
        assert (state["sum"].item(), state["last"].item()) == (2, 2)


def test_state_that_the_first_call_creates_is_compiled_from_the_second():
    cache = {}

    def fn(leaves):
        cache["sum"] = cache.get("sum", 0) + leaves[X]
        return {Y: cache["sum"] + 0}

    graph = strict(fn)
    assert [graph({X: torch.ones(())})[Y].item() for _ in range(3)] == [1, 2, 3]
    assert graph.compiled


def test_a_lazy_layer_is_initialised_once_as_it_is_eagerly():
    results = []
    for compile in (False, "strict"):
        torch.manual_seed(1)
        net = nn.LazyLinear(2)
        graph = Graph(lambda x, net=net: {Y: net(x[X])}, watch=[net], compile=compile)
        results.append([graph({X: torch.ones(3)}) for _ in range(2)])
    torch.testing.assert_close(*results)
    assert graph.compiled


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_literal_starts_afresh_on_each_call(mode):
    def fn(leaves):
        literal = torch.tensor([1.0, 2.0])
        literal[1:].add_(leaves[X])
        return {Y: literal.double(), Z: torch.tensor([3, 4]).double()}

    graph = strict(fn)
    with mode():
        for x in (10.0, 20.0):
            out = graph({X: torch.tensor(x)})
            assert (out[Y].tolist(), out[Z].tolist()) == ([1, 2 + x], [3, 4])


def test_only_the_trace_is_told_that_it_is_one():
    seen = type("Unwatched", (set,), {"_graph_opaque": True})()

    def fn(leaves):
        seen.add((is_tracing(), type(leaves[X]) is torch.Tensor))
        return add_one(leaves)

    strict(fn, None)({X: torch.ones(1)})
    assert seen == {(False, True), (True, False)}


def test_a_graph_inside_a_graph_becomes_part_of_it():
    count = torch.zeros(())
    inner = strict(lambda leaves: {Y: leaves[X] + count.add_(1)})
    outer = strict(lambda leaves: {Y: inner(leaves)[Y] * 2})
    assert [outer({X: torch.zeros(())})[Y].item() for _ in range(2)] == [2, 4]


def test_a_copy_compiles_for_its_own_state():
    walker = Walker()
    graph = strict(walker)
    graph({X: torch.randn(4, 3)})
    twin, twins_graph = copy.deepcopy((walker, graph))
    twins_graph({X: torch.randn(4, 3)})
    assert (walker.steps.item(), twin.steps.item()) == (1, 2)
    assert not pickle.loads(pickle.dumps(Graph(abs))).compiled


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.TransformerEncoderLayer])
def test_torchs_sequence_layers_trace(layer):
    net = layer(4, 2).eval()

    def fn(leaves):
        y = net(leaves[X])[0]
        if not torch.is_grad_enabled():
            return {Y: y}
        return {Y: y, Z: torch.autograd.grad(y[..., 0].sum(), next(net.parameters()))[0]}

    leaves = {X: torch.randn(3, 2, 4)}
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            torch.testing.assert_close(strict(fn)(leaves), fn(leaves))


def test_tensordict_is_a_library_outside_site_packages_too(monkeypatch):
    """Its memos fill on first use. As a user's globals, they would make every trace fail."""
    for name in ("tensordict.base", "vendored"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=f"/opt/target/{name}.py"))
    assert not is_users.__wrapped__("tensordict.base")
    assert is_users.__wrapped__("vendored")
