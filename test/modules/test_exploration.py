import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type
from torch.testing import assert_close

from rlkit.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from rlkit.specs import Bounded, Categorical, Composite, OneHot, Unbounded

N = 20_000
BOX = Bounded([-10.0, -1.0], [10.0, 1.0])
every_module = pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (EGreedyModule, Categorical(3)),
        (AdditiveGaussianModule, BOX),
        (OrnsteinUhlenbeckProcessModule, BOX),
    ],
)


def explore(module, td):
    with set_interaction_type("random"):
        return module(td)


def zeros(spec):
    return TensorDict(action=spec.zero(N), batch_size=[N])


@every_module
def test_nothing_happens_unless_sampling(kind, spec):
    state, td = torch.get_rng_state(), kind(spec)(zeros(spec))
    assert list(td.keys()) == ["action"]
    assert not td["action"].any()
    assert torch.equal(torch.get_rng_state(), state)


@every_module
def test_no_value_is_read_on_the_host(kind, spec):
    module = kind(spec).to("meta")
    module.step(10)
    assert explore(module, zeros(spec).to("meta"))["action"].is_meta


@pytest.mark.parametrize("spec", [Categorical(3), OneHot(3)])
def test_epsilon_greedy_spreads_epsilon_over_the_legal_actions(spec):
    td = TensorDict(action=spec.project(spec.zero(N)), batch_size=[N])
    td["action_mask"] = torch.tensor([True, False, True]).expand(N, 3)
    action = explore(EGreedyModule(spec, eps_init=0.4), td)["action"]
    assert spec.is_in(action)
    counts = action.bincount() if action.ndim == 1 else action.sum(0)
    assert counts[1] == 0
    assert_close(counts / N, torch.tensor([0.8, 0.0, 0.2]), atol=0.01, rtol=0)


def test_agents_explore_independently():
    spec = Composite(team=Composite(move=Categorical(5, (2,)), shape=(2,)))
    moved = explore(EGreedyModule(spec, eps_init=0.5), spec.zero(N))["team", "move"] > 0
    assert moved.all(1).float().mean().item() == pytest.approx(0.4**2, abs=0.01)


def test_annealing_is_linear_stops_at_the_end_and_is_saved():
    def build():
        return AdditiveGaussianModule(BOX, sigma_init=1, sigma_end=0.2, annealing_num_steps=100)

    first, second = build(), build()
    sigma = second.sigma
    first.step(25)
    second.load_state_dict(first.state_dict())
    for frames, expected in [(0, 0.8), (25, 0.6), (1000, 0.2)]:
        second.step(frames)
        assert sigma.item() == pytest.approx(expected)


def test_gaussian_noise_is_relative_to_the_range_and_clipped():
    module = AdditiveGaussianModule(BOX)
    std = explore(module, zeros(BOX))["action"].std(0)
    assert_close(std, torch.tensor([1.0, 0.1]), atol=0, rtol=0.03)
    module.sigma = 5
    assert explore(module, zeros(BOX))["action"].amax(0).tolist() == [10, 1]
    free = explore(AdditiveGaussianModule(Unbounded(1), sigma_init=3), zeros(Unbounded(1)))
    assert free["action"].std().item() == pytest.approx(3, rel=0.03)


def test_ornstein_uhlenbeck_noise_decays_and_restarts():
    spec = Unbounded(1)
    module = OrnsteinUhlenbeckProcessModule(spec, theta=2.0, dt=0.25, sigma_init=0.4)
    first = explore(module, zeros(spec))
    assert_close(first["action"], first["next", "action_noise"])
    assert first["action"].std().item() == pytest.approx(0.2, rel=0.03)
    td = zeros(spec).set("action_noise", torch.full((N, 1), 8.0))
    td["is_init"] = (torch.arange(N) < N // 2)[:, None]
    means = explore(module, td)["action"].view(2, -1).mean(1)
    assert_close(means, torch.tensor([0.0, 4.0]), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: EGreedyModule(BOX), TypeError, "Categorical"),
        (lambda: EGreedyModule(Categorical(2), eps_end=2), ValueError, "eps_end must be"),
        (lambda: EGreedyModule(Categorical(2), annealing_num_steps=0), ValueError, "at least 1"),
        (lambda: AdditiveGaussianModule(Categorical(2)), TypeError, "EGreedyModule"),
        (lambda: OrnsteinUhlenbeckProcessModule(BOX, dt=0), ValueError, "dt must be"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_an_assigned_value_anneals_on_from_there_or_stays():
    greedy = EGreedyModule(Categorical(2), eps_end=0.0, annealing_num_steps=100)
    greedy.step(20)
    greedy.eps = 0.4
    greedy.step(40)
    assert greedy.eps.item() == pytest.approx(0.2)
    greedy.eps_end = 0.5
    assert greedy.eps.item() == pytest.approx(0.7)
    greedy.step(100)
    noise = AdditiveGaussianModule(Unbounded(1))
    greedy.eps = noise.sigma = 0.25
    for module in greedy, noise:
        module.step(10)
    assert (greedy.eps, noise.sigma) == (0.25, 0.25)
