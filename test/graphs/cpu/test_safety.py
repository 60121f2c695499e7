"""Native code reaches no memory but its own, in any thread or process, and is freed."""

import gc
import multiprocessing
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.graphs import Graph
from rlkit.graphs.cpu import loading
from rlkit.training import Learner

X, Y, INDEX = ("x",), ("y",), ("index",)

LOOKUPS = {
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None].expand(-1, 4)),
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: nn.functional.embedding(i, x),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x[:3, :1]),
    "index_put": lambda x, i: x.index_put([i], x[:3]),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "cross_entropy": lambda x, i: nn.functional.cross_entropy(x.t()[:3], i),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises_and_the_graph_works_on(name):
    function, x, good = LOOKUPS[name], torch.randn(5, 4), torch.tensor([4, 0, 2])
    graph = Graph(lambda given: {Y: function(given[X], given[INDEX])}, compile="strict")
    graph({X: x, INDEX: good})
    for bad in (5, -6, 2**32, 2**62, -(2**63)):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            graph({X: x, INDEX: torch.tensor([1, bad, 2])})
    torch.testing.assert_close(graph({X: x, INDEX: good})[Y], function(x, good))


@pytest.mark.parametrize("bad", [[0.0, 0.0], [-1.0, 2.0], [torch.nan, 1.0], [torch.inf, 1.0]])
def test_sampling_from_what_are_no_probabilities_raises(bad):
    graph = Graph(lambda given: {Y: given[X].multinomial(1)}, compile="strict")
    assert graph({X: torch.eye(2)})[Y].tolist() == [[0], [1]]
    with pytest.raises(RuntimeError, match="probabilities"):
        graph({X: torch.tensor([[1.0, 1.0], bad])})


def test_an_integer_division_by_zero_raises():
    graph = Graph(lambda given: {Y: 7 // given[X], X: 7 % given[X]}, compile="strict")
    graph({X: torch.tensor([1, 2])})
    with pytest.raises(RuntimeError, match="divided by zero"):
        graph({X: torch.tensor([1, 0])})


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
        self.register_buffer("scale", torch.ones(8, 1))

    def forward(self, td):
        return TensorDict(loss=(self.net(td["x"]) * self.scale).square().mean())


def warm_learner(compile="strict"):
    torch.manual_seed(0)
    loss, batches = Scaled(), TensorDict(x=torch.randn(3, 8, 4), batch_size=[3, 8])
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.01), compile=compile)
    learner.steps(batches)
    return learner, batches


UPDATES = {
    "step": lambda learner, batches: learner.step(batches[0]),
    "loop": lambda learner, batches: learner.steps(batches),
}
MOVES = {
    "replaced": lambda loss: setattr(loss, "scale", torch.full((8, 1), 2.0)),
    "new data": lambda loss: setattr(loss.net.weight, "data", loss.net.weight.data + 1),
    "set": lambda loss: loss.scale.set_(torch.full((9, 1), 2.0)[1:]),
    "grown and shrunk": lambda loss: loss.scale.resize_(10**6, 1).resize_(8, 1).fill_(2),
    "resized": lambda loss: loss.scale.resize_(1, 1).fill_(2),
    "expanded": lambda loss: loss.scale.set_(torch.full((1, 1), 2.0).expand(8, 1)),
    "shared": lambda loss: loss.share_memory().scale.fill_(2),
    "other dtype": lambda loss: setattr(loss.scale, "data", torch.full((8, 1), 2).byte()),
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_tensor_that_has_moved_is_never_reached_through_its_old_address(update):
    (eager, batches), (compiled, _) = warm_learner(False), warm_learner()
    for name, move in MOVES.items():
        for learner in (eager, compiled):
            learner.loss.scale = torch.ones(8, 1)
            UPDATES[update](learner, batches)
            move(learner.loss)
        litter = [torch.full((size,), torch.nan) for size in (4, 8) * 50]  # on the freed memory
        got, expected = (UPDATES[update](learner, batches) for learner in (compiled, eager))
        torch.testing.assert_close(got.to_dict(), expected.to_dict(), msg=name)
        assert all(each.isnan().all() for each in litter)


@pytest.mark.parametrize("update", UPDATES)
def test_a_tensor_whose_memory_has_been_freed_raises(update):
    learner, batches = warm_learner()
    UPDATES[update](learner, batches)
    learner.loss.scale.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        UPDATES[update](learner, batches)


def test_threads_may_share_a_graph():
    net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    graph = Graph(lambda given: {Y: net(given[X])}, watch=[net], compile="strict")
    inputs = list(torch.randn(400, 64, 64))
    expected = [graph({X: x})[Y] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: graph({X: x})[Y], inputs))
    assert all(map(torch.equal, got, expected))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_trains_its_own_copy_and_compiles_more():
    def work():
        graph = Graph(lambda given: {Y: given[X].cos().sum()}, compile="strict")
        return learner.steps(batches)["loss"].item(), graph({X: batches["x"]})[Y].item()

    def child():
        torch.set_num_threads(1)  # torch's own threads do not survive a fork.
        sender.send(work())

    (learner, batches), context = warm_learner(), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=child)).start()
    process.join(60)
    assert process.exitcode == 0
    assert receiver.recv() == work()


def test_a_pickled_learner_holds_no_address():
    learner, batches = warm_learner()
    copied = pickle.loads(pickle.dumps(learner))
    assert copied.steps(batches)["loss"] == learner.steps(batches)["loss"]
    assert copied.compiled


def test_a_dropped_learner_frees_its_code_and_its_tensors():
    warm_learner()  # The runtime's own few functions stay.
    gc.collect()
    before = len(loading._loaded)
    learner, _ = warm_learner()
    learner.step(TensorDict(x=torch.randn(1, 4), batch_size=[1]))
    assert len(loading._loaded) > before
    weight = weakref.ref(learner.loss.net.weight)
    del learner
    gc.collect()
    assert (len(loading._loaded), weight()) == (before, None)
