"""The Decision Diffuser's loss keeps the contract of the others, on windows."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rlkit.modules import (
    AutoregressiveInverseDynamics,
    DecisionDiffuser,
    GaussianDiffusion,
    InverseDynamics,
    TemporalUNet,
)
from rlkit.objectives import DecisionDiffuserLoss, EMAUpdate
from rlkit.specs import Bounded
from rlkit.testing import check_loss
from rlkit.training import Learner, load, save

INVERSES = [InverseDynamics, AutoregressiveInverseDynamics]
LABELS = {"return_to_go": 1, "constraint": 2}


def make_loss(inverse=InverseDynamics, *, net=None, seed=0, labels=LABELS, **options):
    """Rows: one of history, the present, and two more, each two steps on."""
    torch.manual_seed(seed)
    model = DecisionDiffuser(
        net or TemporalUNet(3, [4, 8], context_dim=4, kernel_size=3),
        inverse(3, Bounded(-2.0, 2.0, 2), [8]),
        horizon=4,
        stride=2,
        history=1,
        labels=labels,
        diffusion=GaussianDiffusion(10, prediction="noise"),
    )
    return DecisionDiffuserLoss(model, **{"padding": "ignore", "pins": {-1: 0.5}, **options})


def make_batch(count=12, seed=1):
    torch.manual_seed(seed)
    states = torch.randn(count, 5, 3)
    entries = {
        "observation": states[:, :-1],
        ("next", "observation"): states[:, 1:],
        "action": 4 * torch.rand(count, 4, 2) - 2,
        "history": torch.randn(count, 4, 1, 3),
        "return_to_go": torch.rand(count, 4, 1),
        "constraint": torch.rand(count, 4, 2) < 0.5,
        "mask": torch.arange(4) <= torch.arange(count)[:, None] % 5,
    }
    return TensorDict(entries, [count, 4], names=[None, "time"]).contiguous().clone()


def run(loss, batch, call=None):
    torch.manual_seed(2)
    out = dict((loss if call is None else call)(batch))
    trained = [p for p in loss.parameters() if p.requires_grad]
    return out, torch.autograd.grad(sum(out.values()), trained, materialize_grads=True)


class Spy(nn.Module):
    """Predicts no noise, and keeps what it was given."""

    state_dim, context_dim = 3, 4

    def forward(self, *inputs):
        self.noisy, self.level, self.context, self.pinned = (x.detach() for x in inputs)
        return torch.zeros_like(self.noisy)


@pytest.mark.parametrize("padding", ["hold", "ignore"])
def test_both_terms_worked_out_row_by_row(padding):
    spy = Spy()
    loss, batch = make_loss(net=spy, padding=padding, next_weight=10.0), make_batch()
    batch["priority_weight"] = torch.rand(12, 1).expand(12, 4)
    out, errors, weights, misses = loss(batch), [], [], []
    for i, window in enumerate(batch.unbind(0)):
        after, priority = window["next", "observation"], window["priority_weight"][0]
        rows = [window["history"][0, 0], window["observation"][0], after[1], after[3]]
        kept = loss.model.diffusion.alpha_bar[round(spy.level[i].item() * 10)]
        assert spy.pinned[i, :3].tolist() == [True, True, False]
        for row, state in enumerate(rows):
            real = row > 1 and window["mask"][2 * row - 3]
            if spy.pinned[i, row]:
                assert_close(spy.noisy[i, row], state)
            elif real or padding == "hold":
                noise = (spy.noisy[i, row] - kept.sqrt() * state) / (1 - kept).sqrt()
                weights.append(10 if row == 2 else 1)
                errors.append(weights[-1] * priority * noise.square().mean())
        for step, state in enumerate(window["observation"][:3]):
            if window["mask"][step + 1]:
                action = 2 * loss.model.inverse.net(state, after[step + 1] - state)
                missed = (action - window["action"][step]) / 2
                misses.append(priority * missed.square().mean())
    assert_close(out["loss_diffusion"], sum(errors) / sum(weights))
    assert_close(out["loss_inverse"], sum(misses) / len(misses))


@pytest.mark.parametrize("labels", [{}, {"return_to_go": 1}, LABELS])
def test_levels_pins_and_dropout_have_their_rates(labels):
    spy = Spy()
    loss, batch = make_loss(net=spy, labels=labels), make_batch(4000)
    batch["return_to_go"][:], batch["constraint"][:] = 0, False
    loss(batch)
    levels, counts = (10 * spy.level).round().unique(return_counts=True)
    assert levels.tolist() == list(range(1, 11))
    assert counts.min() > 330
    assert spy.pinned[:, -1].float().mean() == pytest.approx(0.5, abs=0.03)
    # The null context is zero, and what is kept is not rescaled.
    each = [net(-torch.ones(net.in_features)) for net in loss.model.labels.nets]
    expected = [
        [(0, 1)],
        [(0, 0.25), (sum(each), 0.75)],
        [(0, 0.25 + 0.75 / 16), *((one, 0.75 * 3 / 16) for one in each), (sum(each), 0.75**3)],
    ][len(labels)]
    labelled = spy.context - loss.model.present(batch["observation"][:, 0])
    for context, share in expected:
        found = ((labelled - context).abs() < 1e-5).all(-1).float().mean()
        assert found == pytest.approx(share, abs=0.03)


def test_a_focus_draws_most_levels_near_it_and_some_of_each():
    spy = Spy()
    make_loss(net=spy, focus=0.3)(make_batch(4000))
    levels = torch.arange(1, 11)
    below = torch.distributions.LogNormal(torch.tensor(3.0).log(), 0.6).cdf(levels + 0.5)
    below[-1] = 1
    found = ((10 * spy.level).round().unsqueeze(-1) <= levels).float().mean(0)
    assert_close(found, 0.9 * below + 0.01 * levels, atol=0.025, rtol=0)


@pytest.mark.parametrize("inverse", INVERSES)
def test_forward_is_pure_and_each_term_trains_its_own_networks(inverse):
    loss, batch = make_loss(inverse), make_batch().lock_()
    before, state = batch.clone(), {k: v.clone() for k, v in loss.state_dict().items()}
    out = loss(batch)
    trained = {key: p for key, p in loss.named_parameters() if p.requires_grad}
    owners = {
        "loss_diffusion": ("model.denoiser", "model.labels", "model.present"),
        "loss_inverse": "model.inverse",
    }
    assert set(out.keys()) == set(owners)
    for term, owner in owners.items():
        found = torch.autograd.grad(out[term], [*trained.values()], allow_unused=True)
        reached = {key for key, g in zip(trained, found, strict=True) if g is not None and g.any()}
        assert reached == {key for key in trained if key.startswith(owner)}
    assert not any(key.startswith("ema") for key in trained)
    assert not loss.train().ema_model.training
    assert (batch == before).all()
    assert_close(dict(loss.state_dict()), state, rtol=0, atol=0)


def renamed():
    names = ["observation", "action", "history", "mask", *LABELS]
    batch = make_batch()
    for name in names:
        batch.rename_key_(name, ("team", name + "_2"))
    batch.rename_key_(("next", "observation"), ("next", "team", "observation_2"))
    return make_loss().set_keys(**{name: ("team", name + "_2") for name in names}), batch


def test_renamed_keys_and_more_batch_dimensions_change_nothing():
    expected = run(make_loss(), make_batch())
    assert_close(run(*renamed()), expected)
    assert_close(run(make_loss(), make_batch().reshape(2, 6, 4)), expected)
    with pytest.raises(ValueError, match="no key named 'constraint'"):
        make_loss(labels={}).set_keys(constraint="kind")


@pytest.mark.parametrize("inverse", INVERSES)
def test_padded_actions_count_for_nothing_and_a_real_nan_stops_the_update(inverse):
    loss, batch = make_loss(inverse), make_batch()
    expected = run(loss, batch)
    batch["action"][~batch["mask"]] = torch.nan
    assert_close(run(loss, batch), expected)
    batch["action"][4, 0, -1] = torch.nan
    with pytest.raises(FloatingPointError, match="loss_inverse"):
        learner_of(loss).step(batch)


@pytest.mark.parametrize("inverse", INVERSES)
def test_other_precisions_and_devices(inverse):
    loss, batch = make_loss(inverse), make_batch()
    expected, _ = run(loss, batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(run(loss, batch)[0], expected, atol=0.03, rtol=0.03)
    out, gradients = run(loss.double(), batch)
    assert {value.dtype for value in (*out.values(), *gradients)} == {torch.float64}
    out, gradients = run(loss.to("meta"), batch.to("meta"))
    assert all(value.is_meta for value in (*out.values(), *gradients))
    EMAUpdate(loss).step()


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (renamed, "eager"),
        (lambda: (make_loss(AutoregressiveInverseDynamics, focus=0.3), make_batch()), "eager"),
        pytest.param(renamed, "aot_eager", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_it_compiles_whole_and_once(build, backend):
    loss, batch = build()
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for update in range(3):
        loss.condition_dropout, loss.next_weight = 0.3 * update, 1 + update
        with torch.compiler.set_stance("fail_on_recompile" if update else "default"):
            assert_close(run(loss, batch, compiled), run(loss, batch))
        loss.advance()


def learner_of(loss, **options):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2, eps=1e-3)
    return Learner(loss, optimizer, target_updater=EMAUpdate(loss, decay=0.5), **options)


def train(inverse, device="cpu", **options):
    batches = [make_batch(seed=seed).to(device) for seed in range(4)]
    loss = make_loss(inverse).to(device)
    learner, outs = learner_of(loss, **options), []
    for update, batch in enumerate(batches):
        loss.next_weight = 1 + update
        outs.append(dict(learner.step(batch)))
    assert learner.compiled == bool(options)
    return outs, dict(loss.state_dict())


def test_the_public_check_passes():
    check_loss(make_loss(), make_batch(), updates=1, compile=False)


@pytest.mark.slow
@pytest.mark.parametrize("inverse", INVERSES)
def test_a_compiled_learner_equals_an_eager_one(inverse):
    assert_close(train(inverse, compile="strict"), train(inverse), atol=1e-4, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("cudagraph", [False, True])
@pytest.mark.parametrize("inverse", INVERSES)
def test_compiled_and_captured_learners_equal_an_eager_one(inverse, cudagraph):
    compiled = train(inverse, "cuda", compile="strict", cudagraph=cudagraph)
    assert_close(compiled, train(inverse, "cuda"), atol=1e-4, rtol=1e-3)


def test_the_average_forgets_the_start_and_survives_a_checkpoint(tmp_path):
    learner, batch, seen = learner_of(make_loss()), make_batch(), []
    learner.loss.model.fit(batch)
    for update in range(3):
        if update == 2:
            save(tmp_path / "saved", learner=learner)
            learner = learner_of(make_loss(seed=5))
            load(tmp_path / "saved", learner=learner)
        learner.step(batch)
        seen.append(nn.utils.parameters_to_vector(learner.loss.model.parameters()))
    average = learner.loss.ema_model
    expected = (seen[0] + 2 * seen[1] + 4 * seen[2]) / 7
    assert_close(nn.utils.parameters_to_vector(average.parameters()), expected)
    assert_close(average.scale_label("return_to_go", batch["return_to_go"].max()).item(), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_loss(padding=None)(make_batch()), 'padding="hold"'),
        (lambda: make_loss(padding="zeros"), "padding must be"),
        (lambda: make_loss(focus=0), "focus is a share"),
        (lambda: make_loss(pins={1: 1.0}), "cannot be pinned"),
        (lambda: make_loss(pins={2: 1.5}), "probabilities"),
        (lambda: make_loss(labels={"mask": 1}), 'cannot be named "mask"'),
        (lambda: make_loss()(make_batch()[:, :3]), "windows of 4 steps"),
        (lambda: make_loss()(make_batch().exclude("constraint")), '"constraint" is missing'),
        (lambda: make_loss().set_keys(mask="valid")(make_batch()), '"valid" is missing'),
        (lambda: make_loss()(make_batch().set("return_to_go", torch.ones(12, 4))), r"\(12, 4, 1\)"),
        (lambda: EMAUpdate(make_loss(), decay=1), "below 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, KeyError), match=message):
        call()
