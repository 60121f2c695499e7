"""Samplers, guidance and the planner, on Gaussians whose best denoiser has a closed form."""

import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from rlkit.collectors import Collector, evaluate
from rlkit.data import Windows
from rlkit.envs import GymEnv, PendulumEnv
from rlkit.modules import (
    AutoregressiveInverseDynamics,
    DecisionDiffuser,
    DiffusionPlanner,
    GaussianDiffusion,
    InverseDynamics,
    TemporalUNet,
)
from rlkit.modules.diffusion.gaussian import WarmStart
from rlkit.specs import Bounded, Categorical, Unbounded

MEAN, COVARIANCE = torch.tensor([0.5, -0.3]), torch.tensor([[0.25, 0.15], [0.15, 0.16]])


def best_prediction(diffusion, x, level, mean, covariance, pinned=None):
    """By Gaussian conditioning. Pinned entries of `x[B, N]` are seen without noise."""
    kept = diffusion.alpha_bar[round(level[0].item() * diffusion.steps)].double()
    seen = kept.expand(x.shape[1]) if pinned is None else torch.where(pinned, 1.0, kept)
    scale, covariance = seen.sqrt().diag(), covariance.double()
    gain = covariance @ scale @ (scale @ covariance @ scale + (1 - seen).diag()).inverse()
    clean = mean + (x - seen.sqrt() * mean) @ gain.T
    noise = (x - kept.sqrt() * clean) / (1 - kept).sqrt()
    velocity = kept.sqrt() * noise - (1 - kept).sqrt() * clean
    return (noise if diffusion.prediction == "noise" else velocity).float()


def oracle(diffusion, mean=MEAN):
    return lambda x, level: best_prediction(diffusion, x, level, mean, COVARIANCE)


def test_the_schedule_is_the_clipped_cosine():
    curve = np.cos(np.pi / 2 * (np.arange(51) / 50 + 0.008) / 1.008) ** 2
    expected = np.cumprod(1 - np.minimum(1 - curve[1:] / curve[:-1], 0.999))
    np.testing.assert_allclose(GaussianDiffusion(50).alpha_bar, [1, *expected], rtol=1e-6)
    assert GaussianDiffusion(100).levels(4) == [100, 57, 26, 7]


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
def test_the_training_target_is_what_the_oracle_predicts(prediction):
    """What is left of the target is uncorrelated with the input."""
    diffusion = GaussianDiffusion(10, prediction=prediction)
    clean = torch.distributions.MultivariateNormal(MEAN, COVARIANCE).sample((40_000,))
    k = torch.full((40_000,), 4)
    noisy, target = diffusion.add_noise(clean, k, torch.randn_like(clean))
    rest = target - oracle(diffusion)(noisy, k / 10)
    assert (rest.T @ F.pad(noisy, (0, 1), value=1) / 40_000).abs().max() < 0.015


def test_the_full_chain_samples_the_posterior_of_ho_et_al():
    diffusion = GaussianDiffusion(20, prediction="noise")
    predict, kept = oracle(diffusion, 2 * MEAN), diffusion.alpha_bar.double()
    torch.manual_seed(1)
    x = 0.7 * torch.randn(64, 2)
    for k in range(20, 0, -1):
        now, then = kept[k], kept[k - 1]
        beta, noise = 1 - now / then, predict(x, torch.tensor([k / 20]))
        clean = ((x - (1 - now).sqrt() * noise) / now.sqrt()).clamp(-1, 1)
        x = (beta * then.sqrt() * clean + (1 - then) * (1 - beta).sqrt() * x) / (1 - now)
        x = x + (beta * (1 - then) / (1 - now)).sqrt() * 0.7 * torch.randn(64, 2)
    torch.manual_seed(1)
    assert_close(diffusion.sample(predict, x, temperature=0.7), x, atol=1e-4, rtol=0)
    assert (x == 1).any()


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
@pytest.mark.parametrize("options", [{}, {"steps": 100}, {"steps": 150, "eta": 0.5}])
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_samplers_recover_a_gaussian(prediction, options, temperature):
    diffusion = GaussianDiffusion(200, prediction=prediction, clip=False)
    like = torch.empty(4000, 2)
    x = diffusion.sample(oracle(diffusion), like, temperature=temperature, **options)
    assert_close(x.mean(0), MEAN, atol=0.03, rtol=0)
    assert_close(x.T.cov(), temperature**2 * COVARIANCE, atol=0, rtol=0.13)


def test_a_warm_start_keeps_the_distribution_and_remembers_its_guess():
    diffusion = GaussianDiffusion(200, clip=False)
    guess = torch.distributions.MultivariateNormal(MEAN, COVARIANCE).sample((4000,))
    warm = WarmStart(guess, torch.ones(4000, dtype=torch.bool), 30)
    x = diffusion.sample(oracle(diffusion), guess, warm=warm)
    assert_close(x.T.cov(), COVARIANCE, atol=0, rtol=0.1)
    assert torch.stack([x[:, 0], guess[:, 0]]).corrcoef()[0, 1] > 0.75


class Oracle(nn.Module):
    """Plans of one feature: a Gaussian random walk around the level that the context gives."""

    state_dim = context_dim = 1

    def __init__(self, diffusion):
        super().__init__()
        self.diffusion, self.batches = diffusion, []

    def forward(self, states, level, context, pinned):
        self.batches.append(len(states))
        rows = torch.arange(1, states.shape[1] + 1)
        walk = 0.01 * torch.minimum(rows, rows[:, None])
        mean = context * (rows - 1)
        return best_prediction(self.diffusion, states[..., 0], level, mean, walk, pinned[0])[
            ..., None
        ]


def walker(horizon=5, steps=100, **options):
    """A label `v` adds a drift of `2v - 1` to each step."""
    diffusion = GaussianDiffusion(steps, clip=False)
    inverse = InverseDynamics(1, Unbounded(1), [4])
    labels = {"a": 1, "b": 1}
    model = DecisionDiffuser(
        Oracle(diffusion), inverse, horizon=horizon, labels=labels, diffusion=diffusion, **options
    )
    model.labels.nets = nn.ModuleList([nn.Identity(), nn.Identity()])
    model.present.requires_grad_(False).weight[:] = model.present.bias[:] = 0
    return model


def plans(planner, count=2000, **entries):
    torch.manual_seed(1)
    td = TensorDict({"observation": torch.zeros(count, 1), **entries}, [count])
    return planner(td)["next", "plan"].squeeze(-1)


@pytest.mark.parametrize(
    ("conditions", "negate", "guidance", "drift"),
    [
        ([], [], 3.0, 0.0),
        ([{"a": 0.6}], [], 0.0, 0.0),
        ([{"a": 0.6}], [], 1.0, 0.2),
        ([{"a": 0.6}], [], 2.5, 0.5),
        ([{"a": 0.0}], [], 1.0, -1.0),  # Zero is a condition, and not the absence of one.
        ([{"a": 0.6}, {"a": 0.7}], [], 1.5, 0.9),
        ([{"a": 0.6, "b": 0.7}], [], 1.0, 0.6),
        ([{"a": 0.6}], [{"b": 0.75}], 2.0, -0.6),
        ([], [{"b": 0.75}], 1.0, -0.5),
    ],
)
def test_guidance_multiplies_and_divides_densities(conditions, negate, guidance, drift):
    """Of Gaussians with one covariance, p₀ ∏(pᵢ/p₀)^±w has the mean μ₀ + w Σ ±(μᵢ - μ₀)."""
    model = walker()
    options = {"negate": negate, "guidance": guidance, "temperature": 1.0}
    moves = plans(DiffusionPlanner(model, conditions, steps=50, **options)).diff()
    assert_close(moves.mean(0), torch.full((4,), drift), atol=0.01, rtol=0)
    assert_close(moves.std(0), torch.full((4,), 0.1), atol=0.025, rtol=0)
    assert model.denoiser.batches == [2000 * (1 + len(conditions) + len(negate))] * 50


def test_the_order_of_conditions_changes_no_bit():
    planner, asked = DiffusionPlanner(walker(), steps=3), [{"a": 0.61}, {"b": 0.23}, {"a": 0.9}]
    first, *others = (
        plans(planner.ask(order, negate=[{"b": 0.4}]), 8) for order in itertools.permutations(asked)
    )
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, plans(planner.ask(asked[:2]), 8))


def test_a_pinned_goal_makes_the_walk_a_bridge():
    planner = DiffusionPlanner(walker(steps=400), pins={-1: "goal"}, temperature=1.0)
    drawn = plans(planner, goal=torch.full((2000, 1), 0.8))
    assert_close(drawn.mean(0), torch.linspace(0, 0.8, 5), atol=0.01, rtol=0)
    assert_close(drawn.var(0), torch.tensor([0, 0.0075, 0.01, 0.0075, 0]), atol=1e-9, rtol=0.15)


def test_a_temperature_of_zero_is_deterministic():
    planner = DiffusionPlanner(walker(), [{"a": 0.6}], guidance=1.0)
    planner.temperature = 0
    assert_close(plans(planner, 4), 0.2 * torch.arange(5.0).expand(4, 5), atol=1e-3, rtol=0)


@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_warm_starts_are_per_env_and_end_with_the_episode(eta):
    model = walker()
    planner, calls = (
        DiffusionPlanner(model, steps=10, warm_steps=1, eta=eta),
        model.denoiser.batches,
    )
    last, is_init = torch.randn(4, 5, 1), torch.tensor([[True], [False], [True], [False]])
    cold = plans(planner, 4)
    mixed = plans(planner, 4, plan=last, is_init=is_init)
    warm = plans(planner, 4, plan=last, is_init=is_init & False)
    assert len(calls) == 10 + 10 + 1
    assert_close(mixed, cold.where(is_init, warm))
    assert (warm - cold)[:, 1:].abs().min() > 1e-4


def test_a_warm_start_moves_the_last_plan_on_by_one_step():
    planner = DiffusionPlanner(walker(stride=4), warm_steps=1, temperature=0.0)
    last = 0.04 * (torch.arange(5.0).reshape(1, 5, 1) - 0.25)
    expected = torch.tensor([[0, 0.04, 0.08, 0.12, 0.15]])
    assert_close(plans(planner, 1, plan=last), expected, atol=0.002, rtol=0)


def small_planner(history=1, **options):
    inverse = InverseDynamics(3, PendulumEnv().action_spec, [8])
    net = TemporalUNet(3, [4, 8], context_dim=4, kernel_size=3)
    model = DecisionDiffuser(net, inverse, horizon=4, stride=2, history=history, labels={"a": 1})
    model.states.fit(torch.tensor([[-1, -1, -8.0], [1, 1, 8.0]]))
    return DiffusionPlanner(model, [{"a": 0.9}], **{"steps": 2, "warm_steps": 1, **options})


def test_the_planner_pins_the_history_that_windows_train_on():
    env = PendulumEnv(batch_size=2, max_episode_steps=7)
    data = env.rollout(14, small_planner(history=2), break_when_any_done=False)
    data.names = None
    flat = data.reshape(-1)
    drawn = Windows(flat, 1, 1000, history=2, stride=2, seed=0).sample()[:, 0]
    assert len(drawn["index"].unique()) == len(flat)
    assert torch.equal(drawn["next", "plan"][:, :2], drawn["history"])
    assert torch.equal(flat["next", "plan"][:, 2], flat["observation"])
    assert (drawn["history"][drawn["index"] == 12] == flat["observation"][[8, 10]]).all()
    assert (drawn["history"][drawn["index"] == 10] == flat["observation"][[7, 8]]).all()


class Difference(InverseDynamics):
    def forward(self, state, change):
        return change


def test_a_kept_plan_is_followed_until_it_is_due_or_the_episode_ends():
    model = walker(horizon=3, stride=2)
    model.inverse = Difference(1, Unbounded(1))
    planner = DiffusionPlanner(
        model, [{"a": 1}], guidance=1, temperature=0, steps=1, replan_every=4
    )
    td = TensorDict(observation=torch.full((5, 1), 0.5), batch_size=[5])
    td["plan"] = torch.tensor([[0.0], [4], [6]]).expand(5, 3, 1)
    td["plan_age"] = torch.tensor([[1], [2], [3], [4], [1]])
    td["is_init"] = torch.arange(5).unsqueeze(-1) == 4
    acted = planner(td.clone())
    assert_close(acted["action"].flatten(), torch.tensor([4.5, 5.5, 6.5, 1, 1]), atol=1e-3, rtol=0)
    assert acted["next", "plan_age"].flatten().tolist() == [2, 3, 4, 1, 1]
    assert torch.equal(acted["next", "plan"][:3], td["plan"][:3])
    assert torch.equal(planner(td[:3])["action"], acted["action"][:3])
    assert len(model.denoiser.batches) == 1


def test_the_action_is_the_one_that_leads_to_the_next_row():
    model = walker(history=1)
    model.inverse = Difference(1, Unbounded(1))
    model.states.fit(torch.tensor([[-2.0], [6.0]]))
    model.change_scale.fill_(0.25)
    td = DiffusionPlanner(model, steps=2)(TensorDict(observation=torch.rand(3, 1), batch_size=[3]))
    assert_close(td["action"], td["next", "plan"][:, 2] - td["observation"])


@pytest.mark.parametrize("batch", [None, (2, 3)])
def test_it_is_scored_like_any_policy(batch):
    short = {"max_episode_steps": 3}
    env = (
        GymEnv("Pendulum-v1", **short) if batch is None else PendulumEnv(batch_size=batch, **short)
    )
    planner = small_planner()
    first, second = (evaluate(env, planner, 2, seed=0)["return"] for _ in range(2))
    assert torch.equal(first, second)
    assert env.action_spec.is_in(env.rollout(2, planner)["action"])


def collect(device="cpu", **options):
    torch.manual_seed(0)
    env = PendulumEnv(batch_size=3, max_episode_steps=3, device=device)
    env.set_seed(0)
    planner = small_planner(eta=1.0, replan_every=2).to(device)
    collector = Collector(env, planner, frames_per_batch=12, **options)
    batches = [next(iter(collector))]
    planner.guidance = 3.0
    planner.ask([{"a": 0.1}])
    batches.append(next(iter(collector)))
    assert collector.compiled == bool(options)
    return [batch.to_dict() for batch in batches]


def test_a_compiled_collector_plans_as_an_eager_one():
    assert_close(collect(compile="strict"), collect(), atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_a_captured_collector_plans_as_an_eager_one():
    assert_close(collect("cuda", compile="strict"), collect("cuda"), atol=1e-3, rtol=1e-3)


def test_nested_keys_change_nothing():
    plain = small_planner()
    keys = {"in_key": ("a", "x"), "action_key": ("a", "u"), "plan_key": ("a", "p")}
    nested = DiffusionPlanner(plain.model, [{"a": 0.9}], steps=2, **keys)
    x, actions = torch.rand(2, 3), []
    for planner, key in ((plain, "observation"), (nested, ("a", "x"))):
        torch.manual_seed(1)
        td = planner(TensorDict({key: x}, [2]))
        assert set(td.keys(True, True)) == {key, *planner.out_keys}
        actions.append(td[planner.out_keys[0]])
    assert torch.equal(*actions)


def test_a_loaded_planner_keeps_its_own_settings():
    saved, other = small_planner(guidance=2.0), small_planner(guidance=3.0)
    other.load_state_dict(saved.state_dict())
    assert other.guidance == 3
    assert_close(other.model.state_dict(), saved.model.state_dict())


def test_fit_takes_the_ranges_of_both_observations_and_of_labels(monkeypatch):
    monkeypatch.setattr("rlkit.modules.diffusion.model._PIECE", 6)
    inverse, labels = InverseDynamics(2, Unbounded(1), [4]), {"gain": 1, "kind": 2}
    model = DecisionDiffuser(TemporalUNet(2, [4]), inverse, horizon=2, stride=2, labels=labels)
    before = torch.tensor([[0.0, 5], [1, 5], [2, 5], [7, 5]])
    data = TensorDict(x=before, batch_size=[4], next={"x": before + torch.tensor([1.0, 0])})
    data["g"], data["kind"] = before[:, :1] - 10, torch.tensor([True, False]).expand(4, 2)
    model.fit(data, "x", gain="g")
    assert model.states(torch.tensor([[0.0, 5], [8, 5]])).tolist() == [[-1, 0], [1, 0]]
    assert model.change_scale.tolist() == [0.5, 1]
    assert model.scale_label("gain", -6.5).item() == 0.5
    assert model.scale_label("kind", data["kind"][0]).tolist() == [1, 0]
    for bad in (torch.nan, torch.inf, -torch.inf):
        data["g"][1] = bad
        with pytest.raises(ValueError, match=r'"g" holds NaN'):
            model.fit(data, "x", gain="g")


def test_octaves_add_sines_and_cosines_to_each_row():
    net, seen = TemporalUNet(1, [4], context_dim=2, octaves=2), []
    net.enter.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    net(torch.full((1, 1, 1), 0.5), torch.ones(1), torch.zeros(1, 2), torch.ones(1, 1).bool())
    assert_close(seen[0].flatten(), torch.tensor([0.5, 1, 1, 0, 0, -1]))


def test_the_unet_convolves_and_every_input_reaches_every_row():
    net = TemporalUNet(3, [4, 8, 8], context_dim=4)
    conv, x = net.down[0][0].first, torch.randn(2, 8, 4)
    kernel = conv.weight.reshape(4, 5, 4).transpose(1, 2)
    assert_close(conv(x), F.conv1d(x.mT, kernel, conv.bias, padding=2).mT)
    inputs = [torch.randn(2, 8, 3), torch.rand(2), torch.randn(2, 4), torch.zeros(2, 8)]
    expected = net(*inputs)
    for index in range(4):
        changed = [each.clone() for each in inputs]
        changed[index].view(-1)[0] += 1
        moved = (net(*changed) != expected).any(-1)
        assert moved.tolist() == [[True] * 8, [False] * 8]


def fitted(inverse, state, change, action):
    optimizer = torch.optim.Adam(inverse.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        inverse.loss(state, change, action).mean().backward()
        optimizer.step()
    return inverse(state, change).detach()


def test_regression_takes_the_mean_and_bins_take_a_mode():
    """Both actions reach the state, and the second dimension depends on the first."""
    spec, state = Bounded([0.0, -4.0], [8.0, 4.0]), torch.zeros(5, 1)
    action = torch.tensor([[8.0, -4.0], [8.0, -4.0], [0.0, 4.0], [3.3, 4.0], [5.2, 4.0]])
    mean = fitted(InverseDynamics(1, spec, [16]), state, state, action)
    assert_close(mean[0], action.mean(0), atol=0.02, rtol=0)
    mode = fitted(AutoregressiveInverseDynamics(1, spec, [16], bins=8), state, state, action)
    assert mode[0].tolist() == [7.5, -3.5]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianDiffusion(prediction="x"), "prediction"),
        (lambda: TemporalUNet(3, kernel_size=4), "odd"),
        (lambda: TemporalUNet(3, []), "widths"),
        (lambda: TemporalUNet(3)(torch.zeros(1, 6, 3), None, None, None), "multiple of 4"),
        (lambda: InverseDynamics(3, Categorical(2)), "continuous"),
        (lambda: AutoregressiveInverseDynamics(3, Unbounded(2)), "finite bounds"),
        (lambda: walker(horizon=2, history=1), "history"),
        (lambda: DiffusionPlanner(walker(), steps=101), "100 steps"),
        (lambda: DiffusionPlanner(walker(), steps=5, warm_steps=6), "warm_steps"),
        (lambda: DiffusionPlanner(walker(), replan_every=5), "covers 4 steps"),
        (lambda: DiffusionPlanner(walker(), {"a": 1}), "list of dicts"),
        (lambda: DiffusionPlanner(walker(), [{"aa": 1}]), "Did you mean a"),
        (lambda: DiffusionPlanner(walker(), [{"a": [1, 0]}]), "1 finite number"),
        (lambda: DiffusionPlanner(walker(), pins={0: "goal"}), "cannot be pinned"),
        (lambda: DiffusionPlanner(walker(), pins={5: "goal"}), "cannot be pinned"),
        (lambda: DiffusionPlanner(walker(), pins={4: "goal", -1: "end"}), "twice"),
        (lambda: DiffusionPlanner(walker(), temperature=-1), "temperature"),
        (lambda: plans(DiffusionPlanner(walker(), eta=2)), "eta"),
        (lambda: plans(small_planner()), r'"observation" has shape \(2000, 1\)'),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
