"""Batch renormalisation, lasting dropout, and the networks of CrossQ, DroQ and SimBa."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from rlkit.modules import MLP, BatchRenorm, EnsembleMLP, MonteCarloDropout, ResidualMLP


def scrambled(module):
    for weight in module.parameters():
        nn.init.normal_(weight)
    return module


def test_during_the_warm_up_it_is_batch_norm_over_all_leading_dimensions():
    ours, theirs = scrambled(BatchRenorm(3)), nn.BatchNorm1d(3, eps=1e-3)
    theirs.load_state_dict(ours.state_dict())
    x, pull = (5 + 2 * torch.randn(4, 6, 3)).requires_grad_(), torch.randn(4, 6, 3)
    results = []
    for layer, y in (ours, ours(x)), (theirs, theirs(x.flatten(0, 1)).view_as(x)):
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], pull)])
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_running_statistics_move_a_hundredth_of_the_way_and_alone_serve_evaluation():
    layer = BatchRenorm(1)
    layer(torch.tensor([[90.0], [110.0]]))
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((1, 1.99))
    before = copy.deepcopy(layer.eval().state_dict())
    assert layer(torch.tensor([3.0])).item() == pytest.approx(2 / 1.991**0.5)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([0.0, 4.0], [0.0, 4.0]),  # As the running statistics would have it.
        ([-10.0, 10.0], [-3.0, 3.0]),
        ([-0.1, 0.1], [-1 / 3, 1 / 3]),
        ([19.0, 21.0], [4.0, 6.0]),
        ([-21.0, -19.0], [-6.0, -4.0]),
    ],
)
def test_after_the_warm_up_it_corrects_within_limits(rows, expected):
    layer, x = BatchRenorm(1, eps=1e-12, warmup=1), torch.tensor(rows)[:, None]
    assert layer(torch.tensor([[-1.0], [1.0]])).flatten().tolist() == [-1, 1]
    assert layer(x).flatten().tolist() == pytest.approx(expected)


def test_no_gradient_passes_through_the_corrections():
    x, pull = (0.5 + 2 * torch.randn(64, 1)).requires_grad_(), torch.randn(64, 1)
    plain, corrected = (
        torch.autograd.grad(BatchRenorm(1, eps=1e-12, warmup=warmup)(x), x, pull)[0]
        for warmup in (1, 0)
    )
    assert_close(corrected, plain * x.detach().std(correction=0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchRenorm(3)(torch.zeros(1, 3)), "at least two rows"),
        (lambda: BatchRenorm(3)(torch.zeros(3, 1)), "takes 3 features"),
        (lambda: BatchRenorm(3, momentum=0.0), "momentum above 0"),
        (lambda: BatchRenorm(3, warmup=-1), "warmup"),
        (lambda: MonteCarloDropout(1.0), "below 1"),
        (lambda: ResidualMLP(3, 1, [8, 4]), "all have one width"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_dropout_stays_on_in_evaluation_and_drops_units_independently():
    layer = MonteCarloDropout(0.25).eval()
    draws = torch.stack([layer(torch.ones(2, 3)) for _ in range(3000)])
    assert draws.unique().tolist() == pytest.approx([0, 4 / 3])
    dropped = (draws == 0).float()
    assert_close(dropped.mean(0), torch.full((2, 3), 0.25), atol=0.03, rtol=0)
    assert_close(dropped.flatten(1).T.corrcoef(), torch.eye(6), atol=0.07, rtol=0)
    assert dropped.prod(-1).mean() == pytest.approx(0.25**3, abs=0.006)


def test_the_layers_of_droq_and_crossq_are_in_their_order():
    def kinds(**options):
        return [type(layer) for layer in MLP(3, 1, [4], **options).layers]

    droq = [nn.Linear, MonteCarloDropout, nn.LayerNorm, nn.ReLU, nn.Linear]
    assert kinds(mc_dropout=0.1, layer_norm=True) == droq
    assert kinds(batch_renorm=True) == [BatchRenorm, nn.Linear, nn.ReLU, BatchRenorm, nn.Linear]


def test_each_member_of_a_normalised_ensemble_is_an_mlp_with_its_own_gains():
    stacked, x = (
        scrambled(EnsembleMLP(3, 2, [4], num_members=3, layer_norm=True)),
        torch.randn(5, 3),
    )
    first, last, bias, last_bias, gain, shift = stacked.parameters()
    for i in range(3):
        hidden = F.layer_norm(x @ first[i] + bias[i], [4], gain[i, 0], shift[i, 0])
        assert_close(stacked(x)[:, i], hidden.relu() @ last[i] + last_bias[i])
    noisy = EnsembleMLP(3, 2, [32], num_members=3, mc_dropout=0.5).eval()
    assert not noisy(x).equal(noisy(x))


def test_simbas_network_equals_its_formula():
    net, x = scrambled(ResidualMLP(3, 2, [4, 4])), torch.randn(5, 3)
    weights = iter(net.parameters())

    def linear(x, width):
        weight, bias = next(weights), next(weights)
        assert len(weight) == width
        return x @ weight.T + bias

    def norm(x):
        return F.layer_norm(x, [4], next(weights), next(weights))

    h = linear(x, 4)
    for _ in range(2):
        h = h + linear(linear(norm(h), 16).relu(), 4)
    assert_close(net(x[:, :2], x[:, 2:]), linear(norm(h), 2))


@pytest.mark.parametrize(
    "net",
    [
        ResidualMLP(3, 2, [4], batch_renorm=True),
        EnsembleMLP(3, 2, [4], num_members=2, layer_norm=True),
    ],
    ids=["residual", "ensemble"],
)
def test_every_weight_and_statistic_can_be_reset(net):
    for value in net.state_dict().values():
        value.fill_(7)
    for layer in net.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    assert all(value.abs().max() <= 1 for value in net.state_dict().values())
