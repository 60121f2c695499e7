"""Values that are hard to see: each is followed, or named as the reason to run eagerly."""

import collections
import functools
import itertools
import math
import os
import queue
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rlkit.graphs import Compiled, Graph, backends
from rlkit.modules import ValueOperator
from rlkit.objectives import GAE

X, Y = ("x",), ("y",)
settings = types.ModuleType("my_package.settings")
my_package = types.ModuleType("my_package")
my_package.settings = settings


def set_beta():
    settings.beta = 5.0


def dotted_module():
    return lambda: my_package.settings.beta, set_beta


def module_in_an_attribute():
    owner = types.SimpleNamespace(config=settings)
    return lambda: owner.config.beta, set_beta


def import_in_the_function():
    def read():
        from my_package.settings import beta

        return beta

    return read, set_beta


def attribute_of_a_dict():
    config = type("Config", (dict,), {})()
    config.beta = 1.0
    return lambda: config.beta, lambda: setattr(config, "beta", 5.0)


def user_dict():
    config = collections.UserDict(beta=1.0)
    return lambda: config["beta"], lambda: config.update(beta=5.0)


def chain_map():
    config = collections.ChainMap({"beta": 1.0})
    return lambda: config["beta"], lambda: config.update(beta=5.0)


def attribute_of_a_function():
    def read():
        return read.beta

    read.beta = 1.0
    return read, lambda: setattr(read, "beta", 5.0)


def override_added_later():
    class Mine(nn.Identity): ...

    layer = Mine()
    return lambda: layer(1.0), lambda: setattr(Mine, "forward", lambda self, x: 5 * x)


def image_statistics():
    variance = np.ones((84, 84, 3))
    return lambda: float(variance.mean()), lambda: variance.fill(5)


def rate_of_an_optimiser():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    (group,) = optimizer.param_groups
    return lambda: optimizer.param_groups[0]["lr"], lambda: group.update(lr=5.0)


def torch_distribution():
    prior = torch.distributions.Normal(torch.ones(()), torch.ones(()))
    return lambda: prior.mean, lambda: setattr(prior, "loc", torch.tensor(5.0))


def cached_config():
    config = functools.cache(lambda: types.SimpleNamespace(beta=1.0))
    return lambda: config().beta, lambda: setattr(config(), "beta", 5.0)


def cleared_cache():
    config = functools.lru_cache(4)(lambda: types.SimpleNamespace(beta=1.0))
    return lambda: config().beta, lambda: config.cache_clear() or setattr(config(), "beta", 5.0)


def environment_variable():
    return lambda: float(os.getenv("MY_BETA")), lambda: os.environ.update(MY_BETA="5")


def attribute_added_to_a_weight():
    net = nn.Linear(1, 1)
    return lambda: getattr(net.weight, "beta", 1.0), lambda: setattr(net.weight, "beta", 5.0)


def large_array():
    table = np.ones(1_000_000)
    return lambda: table[-1], lambda: table.fill(5)


def iterator():
    schedule = iter([1.0] * 4 + [5.0] * 9)
    return lambda: next(schedule), lambda: None


def generator():
    schedule = (1.0 if call < 4 else 5.0 for call in itertools.count())
    return lambda: next(schedule), lambda: None


def standard_queue():
    waiting = queue.SimpleQueue()
    return lambda: 1.0 + 4 * waiting.qsize(), lambda: waiting.put(None)


def clock():
    late = [math.inf]
    return lambda: 1.0 + 4 * (time.monotonic() >= late[0]), lambda: late.insert(0, 0)


FOLLOWED = [
    dotted_module, module_in_an_attribute, import_in_the_function, attribute_of_a_dict, user_dict,
    chain_map, attribute_of_a_function, override_added_later, image_statistics,
    rate_of_an_optimiser, torch_distribution, cached_config, cleared_cache,
    environment_variable, attribute_added_to_a_weight,
]  # fmt: skip
NAMED = {
    large_array: "table, an array too large",
    iterator: "list_iterator schedule, whose state is hidden",
    generator: "generator schedule",
    standard_queue: "SimpleQueue waiting",
    clock: "time.monotonic",
}


@pytest.mark.parametrize("case", [*FOLLOWED, *NAMED])
def test_a_value_that_changes_is_never_stale(case, monkeypatch):
    monkeypatch.setattr(settings, "beta", 1.0, raising=False)
    monkeypatch.setenv("MY_BETA", "1")
    for module in (my_package, settings):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    read, change = case()
    graph, results = Graph(lambda leaves: {Y: leaves[X] * read()}), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in range(8):
            if call == 4:
                change()
            results.append(graph({X: torch.ones(())})[Y].item())
    assert results == [1] * 4 + [5] * 4
    assert graph.compiled == (case in FOLLOWED)
    assert [NAMED[case] in str(each.message) for each in caught] == [True] * (case in NAMED)


def test_hidden_state_that_the_function_does_not_touch_is_no_obstacle():
    net = nn.Linear(2, 2)
    net.batches, net.table = iter(range(9)), np.ones(1_000_000)
    Graph(lambda leaves: {Y: net(leaves[X])}, compile="strict")({X: torch.ones(2)})
    assert next(net.batches) == 0


@pytest.mark.parametrize("error", [0.5, 0.05])
def test_code_that_writes_a_wrong_weight_is_caught(error, monkeypatch):
    def grow(leaves):
        with torch.no_grad():
            weight.add_(leaves[X])
        return {Y: 2 * leaves[X]}

    def miscompile(trace):
        def code(arguments):
            results = backends.interpret(trace)(arguments)
            arguments[trace.written_arguments()[0]].add_(error)
            return results

        return code

    weight = nn.Parameter(torch.zeros(4))
    monkeypatch.setattr(backends, "compiled", miscompile)
    with pytest.raises(RuntimeError, match="weight differs from what eager code gives"):
        Graph(grow, compile="strict")({X: torch.ones(4) / 10})
    assert not weight.any()


def test_a_setting_cannot_be_assigned_to_the_wrapper_of_an_estimator():
    with pytest.raises(AttributeError, match="lmbda"):
        Compiled(GAE(gamma=0.9, lmbda=0.8, value_network=None)).lmbda = 0


def test_a_compiled_estimator_follows_its_network_and_its_settings():
    def batch():
        torch.manual_seed(0)
        ended = torch.rand(2, 9, 1) < 0.2
        after = {"observation": torch.randn(2, 9, 3), "reward": torch.randn(2, 9, 1)}
        after |= {"done": ended, "terminated": ended}
        return TensorDict({"observation": torch.randn(2, 9, 3), "next": after}, [2, 9])

    net = nn.Linear(3, 1)
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=ValueOperator(net))
    compiled = Compiled(estimator, compile="strict")
    for change in (lambda: None, net.reset_parameters, lambda: setattr(estimator, "gamma", 0.5)):
        change()
        torch.testing.assert_close(compiled(batch()).to_dict(), estimator(batch()).to_dict())
    assert compiled.graph.compiled
