"""Compiled code draws the very numbers that eager code does."""

import pytest
import torch
from tensordict import TensorDict
from tensordict import nn as tdnn
from torch import distributions as D
from torch.nn import functional as F

from rlkit._tensordicts import build, flatten
from rlkit.graphs import Graph

X, Y = ("x",), ("y",)

DRAWS = {
    "rand": lambda x, g: torch.rand(3, 7, generator=g),
    "randn": lambda x, g: torch.randn(20, dtype=torch.float64, generator=g),
    "randint": lambda x, g: torch.randint(2, 9, (5,), generator=g),
    "randperm": lambda x, g: torch.randperm(9, generator=g),
    "rand_like": lambda x, g: torch.rand_like(x),
    "randn_like": lambda x, g: torch.randn_like(x.t()),
    "randint_like": lambda x, g: torch.randint_like(x, 5),
    "normal_": lambda x, g: x.clone()[:, ::2].normal_(1.0, 2.0, generator=g),
    "uniform_": lambda x, g: torch.empty(4).uniform_(-1, 3, generator=g),
    "exponential_": lambda x, g: x.clone().exponential_(2.0, generator=g),
    "random_": lambda x, g: x.long().random_(3, 8, generator=g),
    "bernoulli_": lambda x, g: x.clone().bernoulli_(0.3, generator=g),
    "bernoulli_ of data": lambda x, g: x.clone().bernoulli_(x[0], generator=g),
    "bernoulli": lambda x, g: torch.bernoulli(x, generator=g),
    "bernoulli of doubles": lambda x, g: torch.bernoulli(x.double(), generator=g),
    "dropout": lambda x, g: F.dropout(x, 0.4),
    "native dropout": lambda x, g: torch.native_dropout(x, 0.5, True)[0],
    "normal": lambda x, g: torch.normal(x, x[0] + 1, generator=g),
    "normal of a mean": lambda x, g: torch.normal(x, 2.0, generator=g),
    "normal of a std": lambda x, g: torch.normal(1.0, x, generator=g),
    "normal of a size": lambda x, g: torch.normal(1.0, 2.0, (4,), generator=g),
    "multinomial": lambda x, g: torch.multinomial(x, 1, generator=g),
    "multinomial, distinct": lambda x, g: torch.multinomial(x, 3, generator=g),
    "multinomial, replaced": lambda x, g: torch.multinomial(x, 9, True, generator=g),
    "unused": lambda x, g: (torch.rand(3, generator=g), x + 0)[1],
    "Normal": lambda x, g: D.Normal(x, 1.0).sample() + D.Normal(x, x + 1).rsample(),
    "Categorical": lambda x, g: D.Categorical(logits=x).sample(),
    "OneHotCategorical": lambda x, g: D.OneHotCategorical(x).sample((2,)),
    "Bernoulli": lambda x, g: D.Bernoulli(x).sample(),
    "gumbel_softmax": lambda x, g: F.gumbel_softmax(x),
}


@pytest.mark.parametrize("explicit", [False, True])
def test_every_kind_of_draw_equals_eager(explicit):
    rng = torch.Generator() if explicit else None

    def fn(leaves):
        return {(name,): draw(leaves[X], rng) for name, draw in DRAWS.items()}

    inputs = [{X: torch.rand(5, 6)} for _ in range(3)]
    graph = Graph(fn, watch=[rng], compile="strict")
    runs = []
    for function in (graph, fn, graph):
        torch.manual_seed(1)
        used = rng.manual_seed(2) if explicit else torch.default_generator
        runs.append([*map(function, inputs), torch.get_rng_state(), used.get_state()])
    torch.testing.assert_close(runs[0], runs[1])
    torch.testing.assert_close(runs[2], runs[1])
    assert torch.equal(runs[0][0]["randn",], runs[1][0]["randn",])
    assert graph.compilations == 1


REJECTING = {
    "Beta": lambda x: D.Beta(x + 1, 2 - x).sample(),
    "Gamma": lambda x: D.Gamma(x + 0.5, 2.0).sample(),
    "Dirichlet": lambda x: D.Dirichlet(x + 1).sample(),
    "Poisson": lambda x: D.Poisson(30 * x).sample(),
    "Binomial": lambda x: D.Binomial(50, x).sample(),
    "unused": lambda x: (D.Gamma(x + 1, 1.0).sample(), x + 0)[1],
}


def test_rejection_samplers_equal_eager_and_keep_the_order_of_other_draws():
    rng = torch.Generator()

    def fn(leaves):
        x = leaves[X]
        drawn = {("before",): torch.rand(4)}
        drawn |= {(name,): draw(x) for name, draw in REJECTING.items()}
        drawn |= {("own",): torch.rand(4, generator=rng), ("count",): torch.poisson(x, rng)}
        drawn |= {(name, "own"): draw(x, rng) for name, draw in DRAWS.items()}
        return drawn | {(name, "after"): draw(x, None) for name, draw in DRAWS.items()}

    inputs, runs = [{X: torch.rand(5, 6)} for _ in range(3)], []
    for function in Graph(fn, compile="strict"), fn:
        torch.manual_seed(1)
        rng.manual_seed(2)
        runs.append([*map(function, inputs), torch.get_rng_state(), rng.get_state()])
    torch.testing.assert_close(*runs)


def test_gradients_flow_through_a_compiled_beta_sample():
    weight = torch.nn.Parameter(torch.rand(6) + 1)

    def fn(leaves):
        beta = D.Beta(weight * leaves[X] + 1, weight)
        sample = beta.rsample()
        total = (sample.square() + beta.log_prob(sample) + beta.entropy()).sum()
        return {Y: torch.autograd.grad(total, weight)[0]}

    leaves, runs = {X: torch.rand(5, 6)}, []
    for function in Graph(fn, compile="strict"), fn:
        torch.manual_seed(1)
        runs.append([function(leaves), function(leaves)])
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-4)


def test_a_unit_gaussian_policy_stays_random():
    graph = Graph(lambda leaves: {Y: D.Normal(leaves[X], 1.0).sample()}, compile="strict")
    leaves = {X: torch.zeros(())}
    samples = torch.stack([graph(leaves)[Y] for _ in range(10_000)])
    assert samples.std().item() == pytest.approx(1.0, abs=0.05)


def test_a_replaced_generator_is_the_one_drawn_from():
    state = {"rng": torch.Generator()}
    graph = Graph(lambda _: {Y: torch.rand(3, generator=state["rng"])}, watch=[state])
    graph({})
    state["rng"] = torch.Generator().manual_seed(5)
    assert torch.equal(graph({})[Y], torch.rand(3, generator=torch.Generator().manual_seed(5)))


def test_a_users_probabilistic_module_traces_and_validation_comes_back_on(monkeypatch):
    # Importing TorchRL, as other tests do, turns validation off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    policy = tdnn.ProbabilisticTensorDictSequential(
        tdnn.TensorDictModule(torch.nn.Linear(3, 4), ["x"], ["logits"]),
        tdnn.ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=D.Categorical, return_log_prob=True
        ),
    )
    graph = Graph(
        lambda leaves: flatten(policy(build(leaves, torch.Size([9]), {}))),
        watch=[policy],
        compile="strict",
    )
    x = torch.randn(9, 3)
    with tdnn.set_interaction_type(tdnn.InteractionType.RANDOM):
        for seed in range(3):
            torch.manual_seed(seed)
            got = graph({X: x})
            torch.manual_seed(seed)
            torch.testing.assert_close(got, flatten(policy(TensorDict(x=x, batch_size=[9]))))
    assert graph.compiled
    with pytest.raises(ValueError, match="scale"):
        D.Normal(0.0, -1.0)
