import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, set_interaction_type
from torch import distributions as D
from torch.testing import assert_close

from rlkit.modules import MaskedCategorical, Normal, TanhNormal
from rlkit.objectives import ClipPPOLoss


def gaussians():
    return torch.randn(5, 2, dtype=torch.float64), torch.rand(5, 2, dtype=torch.float64) + 0.2


def test_normal_matches_torch():
    first, second = gaussians(), gaussians()
    ours, theirs = Normal(*first), D.Independent(D.Normal(*first), 1)
    action, log_prob = ours.draw()
    assert_close(log_prob, theirs.log_prob(action))
    assert_close(ours.log_prob(action), log_prob)
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.mode, first[0])
    expected = D.kl_divergence(theirs, D.Independent(D.Normal(*second), 1))
    assert_close(ours.kl(Normal(*second)), expected)
    assert_close(TanhNormal(*first).kl(TanhNormal(*second)), expected)


def test_normal_samples_have_the_right_moments_and_gradients():
    loc = torch.full((20_000, 1), 3.0, requires_grad=True)
    dist = Normal(loc, torch.tensor([0.5]))
    sample = dist.sample()
    assert (sample.mean().item(), sample.std().item()) == pytest.approx((3, 0.5), abs=0.02)
    assert not sample.requires_grad
    assert_close(torch.autograd.grad(dist.rsample().sum(), loc)[0], torch.ones_like(loc))


def test_tanh_normal_matches_torch_with_uneven_bounds():
    loc, scale = gaussians()
    low, high = torch.tensor([[-2.0, 0.0], [2.0, 0.5]], dtype=torch.float64)
    maps = [D.TanhTransform(), D.AffineTransform((low + high) / 2, (high - low) / 2)]
    theirs = D.Independent(D.TransformedDistribution(D.Normal(loc, scale), maps), 1)
    ours = TanhNormal(loc, scale, low, high)
    action, log_prob = ours.draw()
    assert_close(log_prob, theirs.log_prob(action))
    assert_close(ours.log_prob(action), log_prob)
    assert_close(ours.deterministic_sample, maps[1](loc.tanh()))


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_tanh_normal_is_exact_and_finite_at_the_bounds(sign):
    loc = torch.tensor([20 * sign], requires_grad=True)
    dist = TanhNormal(loc, torch.tensor([0.1]))
    action, log_prob = dist.draw(False)
    assert (action.item(), log_prob.item()) == pytest.approx((sign, 39.997), abs=1e-3)
    assert_close(dist.log_prob(action, loc.detach()), log_prob)
    for stored in (1.0, -1.0):
        score = dist.log_prob(torch.tensor([stored]))
        assert score.isfinite()
        assert torch.autograd.grad(score, loc)[0].isfinite()


def test_a_pre_tanh_value_of_another_action_is_ignored():
    dist = TanhNormal(*gaussians())
    action = dist.sample()
    assert_close(dist.log_prob(action, torch.zeros_like(action)), dist.log_prob(action))


def test_rounding_never_leaves_the_bounds():
    low = torch.randn(1000)
    high = low + torch.rand(1000)
    action = TanhNormal(10 * torch.randn(50, 1000), torch.ones(1000), low, high).sample()
    assert ((low <= action) & (action <= high)).all()


def test_categorical_matches_torch():
    logits, others = torch.randn(2, 6, 4)
    ours, theirs = MaskedCategorical(logits), D.Categorical(logits=logits)
    action, log_prob = ours.draw()
    assert_close(log_prob, theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.mode, logits.argmax(-1))
    expected = D.kl_divergence(theirs, D.Categorical(logits=others))
    assert_close(ours.kl(MaskedCategorical(others)), expected)


def test_categorical_frequencies_follow_the_unmasked_probabilities():
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(40_000, 4)
    draws = MaskedCategorical(logits, torch.tensor([True, False, True, True])).sample()
    shares = draws.bincount() / 40_000
    assert shares[1] == 0
    assert_close(shares, torch.tensor([0.2, 0.0, 0.6, 0.2]), atol=0.01, rtol=0)


def test_impossible_choices_add_nothing_to_entropy_or_gradient():
    logits = torch.tensor([0.0, 0.0, -math.inf, 5.0], requires_grad=True)
    entropy = MaskedCategorical(logits, torch.tensor([True, True, True, False])).entropy()
    assert entropy.item() == pytest.approx(math.log(2))
    assert_close(torch.autograd.grad(entropy, logits)[0], torch.zeros(4))


@pytest.mark.parametrize(
    "dist",
    [
        Normal(torch.zeros(4, 1), torch.ones(1)),
        TanhNormal(torch.zeros(4, 1), torch.ones(1)),
        MaskedCategorical(torch.zeros(4, 1, 3)),
    ],
)
def test_actions_never_broadcast(dist):
    with pytest.raises(ValueError, match=r"shape \(4,\).*\(4, 1\)"):
        dist.log_prob(torch.zeros(4))


@pytest.mark.parametrize("kind", [Normal, TanhNormal, MaskedCategorical])
def test_each_serves_in_tensordicts_probabilistic_module(kind):
    keys = ["logits", "mask"] if kind is MaskedCategorical else ["loc", "scale"]
    actor = ProbabilisticTensorDictModule(
        keys, ["action"], distribution_class=kind, return_log_prob=True
    )
    loc, scale = gaussians()
    td = TensorDict(loc=loc, scale=scale, logits=loc, mask=torch.ones(5, 2).bool(), batch_size=[5])
    dist = kind(*[td[key] for key in keys])
    for mode in ("deterministic", "mode"):
        with set_interaction_type(mode):
            assert_close(actor(td)["action"], dist.mode)
    torch.manual_seed(0)
    action, log_prob = dist.draw()
    torch.manual_seed(0)
    with set_interaction_type("random"):
        assert_close([actor(td)["action"], td["action_log_prob"]], [action, log_prob])
    assert dist.sample((3, 4)).shape == (3, 4, *action.shape)
    assert (dist.batch_shape, dist.event_shape) == ((5,), action.shape[1:])
    out = ClipPPOLoss(actor, None)(td.set("advantage", torch.ones(5, 1)))
    assert out["loss_objective"].item() == pytest.approx(-1)
