"""The learner against a hand-written loop with torch's own optimisers."""

import copy
import json
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim

from rlkit.training import Learner

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=[False, "strict"], ids=["eager", "compiled"])
def compile(request):
    return request.param


class Loss(nn.Module):
    """A critic with a target, and an actor that learns on every `delay`-th update."""

    _graph_ignore = ("updates",)

    def __init__(self, delay=1, width=4):
        super().__init__()
        self.critic = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, width), nn.Tanh())
        self.target = copy.deepcopy(self.critic).requires_grad_(False).eval()
        self.actor = nn.Linear(3, 1)
        self.register_buffer("coefficient", torch.tensor(1.0))
        self.delay, self.updates, self.phase = delay, 0, "both"

    def forward(self, td):
        x = td["x"]
        error = self.critic(x) - 0.5 * self.target(x + torch.randn_like(x)) - td["next", "reward"]
        out = TensorDict(loss_critic=error.square().mean(), td_error=error.abs().sum(-1))
        if self.phase == "both":
            out["loss_actor"] = self.coefficient * (self.actor(x) - 1).square().mean()
        out["bias"] = self.actor.bias
        return out

    def advance(self):
        self.set_extra_state(self.updates + 1)

    def get_extra_state(self):
        return self.updates

    def set_extra_state(self, updates):
        self.updates, self.phase = updates, "critic" if updates % self.delay else "both"


class Polyak:
    def __init__(self, loss):
        self.loss, self.count = loss, loss.coefficient.new_zeros(())

    def step(self):
        self.count = self.count + 1
        pairs = zip(self.loss.target.parameters(), self.loss.critic.parameters(), strict=True)
        for target, online in pairs:
            target.data.lerp_(online, 0.25)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Term(nn.Module):
    """A loss given as a function of one weight and the batch."""

    def __init__(self, function, weight=None):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(3) if weight is None else weight)

    def forward(self, td):
        return self.function(self.weight, td)


def batch(size=8, device="cpu"):
    content = {"x": torch.randn(size, 3), "next": {"reward": torch.randn(size, 1)}}
    return TensorDict(content, [size]).to(device)


def adam(loss):
    return optim.Adam(loss.parameters(), 0.01)


def learner_of(loss, make=adam, **options):
    updater = Polyak(loss) if isinstance(loss, Loss) else None
    return Learner(loss, make(loss), target_updater=updater, **options)


class ByHand:
    def __init__(self, loss, make=adam, max_grad_norm=None):
        self.loss, self.optimizer, self.limit = loss, make(loss), max_grad_norm or torch.inf
        self.updater = Polyak(loss)

    def step(self, td):
        out = self.loss(td)
        self.loss.zero_grad()
        sum(value for key, value in out.items() if key.startswith("loss")).backward()
        out = out.detach().clone()
        out["grad_norm"] = nn.utils.clip_grad_norm_(self.loss.parameters(), self.limit)
        for optimizer in self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]:
            optimizer.step()
        with torch.no_grad():
            self.updater.step()
        self.loss.advance()
        return out


def train(learner, updates=6, between=lambda learner, update: None, seed=1):
    torch.manual_seed(seed)
    outputs = []
    for update in range(updates):
        outputs.append(learner.step(batch(device=learner.loss.coefficient.device)).to_dict())
        between(learner, update)
    return outputs, learner.loss.state_dict(), torch.rand(1)


def groups(loss):
    return [
        {"params": loss.critic.parameters(), "weight_decay": 0.1, "betas": (0.5, 0.9)},
        {"params": loss.actor.parameters(), "lr": 0.05, "eps": 0.1, "amsgrad": True},
    ]


class Doubled(optim.Adam):
    def step(self):
        super().step()
        super().step()


def hooked(loss):
    optimizer = adam(loss)
    optimizer.register_step_pre_hook(lambda *_: loss.actor.bias.grad.zero_() is None or None)
    return optimizer


OPTIMIZERS = {
    "Adam": adam,
    "Adam with groups": lambda loss: optim.Adam(groups(loss), 0.01),
    "AdamW with groups": lambda loss: optim.AdamW(groups(loss), 0.01),
    "maximize": lambda loss: optim.Adam(loss.parameters(), 0.01, maximize=True, weight_decay=0.1),
    "tensor lr": lambda loss: optim.Adam(loss.parameters(), torch.tensor(0.02)),
    "SGD": lambda loss: optim.SGD(loss.parameters(), 0.1, momentum=0.9),
    "RMSprop": lambda loss: optim.RMSprop(loss.parameters(), 0.01),
    "subclass": lambda loss: Doubled(loss.parameters(), 0.01),
    "hooked": hooked,
    "two Adams": lambda loss: [adam(loss.critic), optim.AdamW(loss.actor.parameters())],
    "Adam and SGD": lambda loss: [adam(loss.critic), optim.SGD(loss.actor.parameters())],
}


def each_mode(names, compiled):
    """Each optimiser eagerly and compiled. Those that take another's road are slow compiled."""
    cases = [(name, False) for name in names]
    cases += [
        pytest.param(n, "strict", marks=[pytest.mark.slow] * (n not in compiled)) for n in names
    ]
    return pytest.mark.parametrize(("name", "compile"), cases)


@each_mode(OPTIMIZERS, ["AdamW with groups", "maximize", "hooked", "Adam and SGD"])
def test_updates_equal_a_hand_written_loop(name, compile):
    loss = Loss(delay=1 if name == "hooked" else 2)
    reference = ByHand(copy.deepcopy(loss), OPTIMIZERS[name], max_grad_norm=3.0)
    learner = learner_of(loss, OPTIMIZERS[name], max_grad_norm=3.0, compile=compile)
    got = train(learner)
    assert_close(got, train(reference))
    norms = [out["grad_norm"] for out in got[0]]
    assert min(norms) < 3.0 < max(norms) or name == "hooked"
    if not isinstance(learner.optimizer, list):
        assert_close(*(each.optimizer.state_dict()["state"] for each in (learner, reference)))
    assert (learner.updates, learner.compiled) == (6, bool(compile))
    assert (learner.compile_seconds > 0) == bool(compile)
    assert all(parameter.grad is None for parameter in loss.parameters())
    assert not any(value.requires_grad for value in got[0][0].values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("cudagraph", [False, True])
def test_schedules_need_one_compilation(device, cudagraph, captures):
    def run(learner):
        schedule = optim.lr_scheduler.OneCycleLR(learner.optimizer, 0.05, total_steps=21)

        def between(learner, update):
            schedule.step()
            learner.loss.coefficient.fill_(update / 10)

        return train(learner, 20, between)

    loss = Loss().to(device)
    expected = run(ByHand(copy.deepcopy(loss), max_grad_norm=1.0))
    learner = learner_of(loss, max_grad_norm=1.0, compile="strict", cudagraph=cudagraph)
    assert_close(run(learner), expected)
    assert learner.compilations == 1


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)])
def test_scale_lr_starts_from_the_first_rates_after_a_reload_too(rate):
    def make():
        return learner_of(Loss(), lambda loss: optim.Adam(groups(loss), copy.deepcopy(rate)))

    first, second = make(), make()
    first.scale_lr(0.5)
    second.load_state_dict(first.state_dict())
    second.scale_lr(0.1)
    rates = [float(group["lr"]) for group in second.optimizer.param_groups]
    assert rates == pytest.approx([0.001, 0.005])
    with pytest.raises(ValueError, match="factor"):
        second.scale_lr(-1)


@pytest.mark.parametrize("name", ["loss", "optimizer", "target_updater", "compile", "cudagraph"])
def test_what_a_graph_is_built_on_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match=name):
        setattr(learner_of(Loss()), name, None)


def test_a_learning_rate_of_zero_stops_the_weights(compile):
    learner = learner_of(Loss(), compile=compile)
    train(learner, 2)
    learner.optimizer.param_groups[0]["lr"] = 0
    before = copy.deepcopy(list(learner.loss.critic.parameters()))
    train(learner, 2)
    assert all(map(torch.equal, learner.loss.critic.parameters(), before))


def test_later_changes_to_the_optimiser_and_the_clipping_take_effect(compile):
    def between(learner, update):
        optimizer = learner.optimizer
        if update == 0:
            learner.loss.actor.requires_grad_(True)
            optimizer.add_param_group({"params": learner.loss.actor.parameters()})
        if update == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if update == 2:
            optimizer.param_groups[0]["weight_decay"] = 0.5
            learner.max_grad_norm = learner.limit = 0.1
        if update == 3:
            learner.loss.critic[0].requires_grad_(False)
        if update == 4:
            optimizer.register_step_post_hook(lambda *_: learner.loss.actor.bias.data.fill_(7))

    loss, make = Loss(), lambda loss: adam(loss.critic)
    loss.actor.requires_grad_(False)
    expected = train(ByHand(copy.deepcopy(loss), make), 7, between)
    assert_close(train(learner_of(loss, make, compile=compile), 7, between), expected)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.t(), lambda w: w[:, ::2]])
def test_odd_strides_of_weights_and_gradients_do_not_matter(view, compile):
    def function(weight, td):
        return TensorDict(loss=(weight.t() * td["x"][: weight.shape[1], :1]).sum() + weight.sum())

    weight = view(torch.randn(4, 4))
    reference, loss = Term(function, weight.clone()), Term(function, weight)
    learner, optimizer = learner_of(loss, compile=compile), adam(reference)
    for td in (batch(), batch()):
        learner.step(td)
        optimizer.zero_grad()
        reference(td)["loss"].backward()
        optimizer.step()
    assert_close(loss.weight, reference.weight)


def test_a_gradient_of_rounding_noise_raises_no_false_alarm():
    def function(weight, td):  # A softmax ignores a shift, so the true gradient is zero.
        return TensorDict(loss=1e3 * (td["x"] + weight[0]).log_softmax(-1)[:, 0].sum())

    learner = learner_of(Term(function, torch.zeros(1)), compile="strict")
    learner.step(batch(64))
    assert learner.compiled


@pytest.mark.parametrize("precision", ["float64", "bfloat16"])
def test_other_precisions_agree_with_eager(precision):
    dtype = torch.float64 if precision == "float64" else torch.float32
    loss, td, runs = Loss().to(dtype), batch().to(dtype), []
    for compile in (False, "strict"):
        torch.manual_seed(1)
        learner = learner_of(copy.deepcopy(loss), compile=compile)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            runs.append([learner.step(td)["loss_actor"] for _ in range(4)])
    tolerance = 1e-12 if precision == "float64" else 0.01
    torch.testing.assert_close(*runs, rtol=tolerance, atol=0)
    assert runs[0][-1] < 0.95 * runs[0][0]


def test_the_loss_sees_the_batch_as_it_was_given(compile):
    def function(weight, td):
        assert (td.batch_size, td.names) == ((2, 5), [None, "time"])
        assert td["agents"].batch_size == (2, 5, 4)
        return TensorDict(loss=(td["agents", "x"] * weight).mean(), stats={"n": td["unused"].sum()})

    agents = TensorDict(x=torch.randn(2, 5, 4, 3), batch_size=[2, 5, 4])
    td = TensorDict(agents=agents, unused=torch.ones(2, 5), batch_size=[2, 5])
    td.names = [None, "time"]
    with torch.no_grad():
        out = learner_of(Term(function), compile=compile).step(td)
    assert_close(out["loss"], agents["x"].mean())
    assert out["stats", "n"] == 10
    assert set(out.keys()) == {"loss", "stats", "grad_norm"}


def test_an_untraceable_loss_warns_once_and_learns_the_same():
    class Peeking(Loss):
        def forward(self, td):
            return super().forward(td if td["x"].sum() > 0 else td.apply(torch.neg))

    loss = Peeking()
    expected, learner = train(ByHand(copy.deepcopy(loss))), learner_of(loss, compile=True)
    with pytest.warns(RuntimeWarning, match="The learner's update cannot be compiled") as caught:
        assert_close(train(learner), expected)
    assert (len(caught), learner.compiled) == (1, False)


def everything(learner):
    state = learner.state_dict()
    return state | {"optimizers": [each["state"] for each in state["optimizers"]]}


@pytest.mark.parametrize("name", ["Adam", "SGD"])
@pytest.mark.parametrize(("updates", "key"), [(0, ("next", "reward")), (2, "x")])
def test_a_non_finite_loss_changes_nothing(name, updates, key, compile):
    learner, bad = learner_of(Loss(), OPTIMIZERS[name], compile=compile), batch()
    train(learner, updates)
    bad[key][3] = torch.inf
    before = everything(learner)
    with pytest.raises(FloatingPointError, match=r'"loss_critic" is (inf|nan)'):
        learner.step(bad)
    torch.testing.assert_close(everything(learner), before, rtol=0, atol=0)
    assert learner.step(batch())["grad_norm"].isfinite()


def test_a_non_finite_gradient_changes_nothing(compile):
    loss = Term(lambda weight, td: TensorDict(loss=(weight - 1).sqrt().sum()))
    with pytest.raises(FloatingPointError, match='gradient of "loss" is inf'):
        learner_of(loss, compile=compile).step(batch())
    assert loss.weight.tolist() == [1, 1, 1]


def test_a_step_off_the_cpu_reads_no_value_on_the_host(monkeypatch):
    monkeypatch.setattr("rlkit.training.learner.update._CHECK_EVERY", 6)
    # Reading a meta tensor raises.
    learner = learner_of(Loss(delay=2).to("meta"), max_grad_norm=1.0, compile="strict")
    schedule = optim.lr_scheduler.ExponentialLR(learner.optimizer, 0.9)
    train(learner, 5, lambda *_: schedule.step())
    assert (learner.compiled, learner.compilations) == (True, 2)
    with pytest.raises(RuntimeError, match="meta"):  # The periodic check is the first to look.
        train(learner, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_gpu_skips_a_bad_update_and_reports_it_at_the_periodic_check(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    learner, bad = learner_of(Loss().to(device), compile="strict"), batch(device=device)
    bad["next", "reward"][0] = torch.nan
    learner.step(bad)
    train(learner, 98)
    with pytest.raises(FloatingPointError, match=r'"loss_critic".*1 of the last 100'):
        train(learner, 1)
    assert learner.updates == learner.target_updater.count == 99
    assert all(parameter.isfinite().all() for parameter in learner.loss.parameters())


@each_mode(["Adam with groups", "SGD", "two Adams"], ["Adam with groups"])
def test_a_restored_learner_continues_the_same(name, compile):
    first, second = (learner_of(Loss(delay=2), OPTIMIZERS[name], compile=compile) for _ in "12")
    train(first, 3)
    train(second, 2)
    state, tensors = first.state_dict(), []
    expected = train(first, 4, seed=2)
    text = json.dumps(state, default=lambda t: tensors.append(t) or {"tensor": len(tensors) - 1})
    hook = lambda node: tensors[node["tensor"]] if "tensor" in node else node  # noqa: E731
    second.load_state_dict(json.loads(text, object_hook=hook))
    assert_close(train(second, 4, seed=2), expected)
    assert second.updates == second.target_updater.count == 7
    assert second.compilations == (2 if compile else 0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.update(learner_of(Loss(width=5)).state_dict()), r"critic.1.weight.*\(5, 3\)"),
        (lambda s: s.update(learner_of(Loss(), OPTIMIZERS["SGD"]).state_dict()), "is SGD"),
        (lambda s: s.pop("loss"), r"lacks \['loss'\]"),
        (lambda s: s["optimizers"].append({}), "a list of 2"),
        (lambda s: s["optimizers"][0]["state"]["0"].update(exp_avg=torch.ones(9)), "exp_avg"),
        (lambda s: s.update(updates="many"), "many"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message):
    learner = learner_of(Loss())
    train(learner, 1)
    state = learner.state_dict()
    train(learner, 1)
    spoil(state)
    before = everything(learner)
    with pytest.raises(ValueError, match=message):
        learner.load_state_dict(state)
    torch.testing.assert_close(everything(learner), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda w, td: TensorDict(cost=w.sum()), KeyError, '"cost", but no entry'),
        (lambda w, td: TensorDict(loss_q=w * 2), ValueError, r'"loss_q" has shape \(3,\)'),
        (lambda w, td: w.sum(), TypeError, "returned a Tensor"),
        (lambda w, td: TensorDict(loss=w.sum().detach()), ValueError, "No gradient"),
        (lambda w, td: td["absent"], KeyError, "absent"),
    ],
)
def test_a_bad_loss_is_named_without_a_fallback_warning(function, error, message, compile):
    learner = learner_of(Term(function), compile=bool(compile))
    with pytest.raises(error, match=message):
        learner.step(batch())
    assert (learner.updates, len(learner.optimizer.state)) == (0, 0)


def test_bad_parts_are_named():
    loss, lazy = Loss(), nn.Sequential(nn.LazyLinear(1))
    with pytest.raises(ValueError, match=r"does not hold actor\.weight, actor\.bias,"):
        Learner(loss, adam(loss.critic))
    with pytest.raises(ValueError, match=r"0\.weight.*lazy"):
        Learner(lazy, adam(lazy))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        Learner(len, adam(loss))
    with pytest.raises(TypeError, match="torch optimiser"):
        Learner(loss, optim.Adam)
    with pytest.raises(ValueError, match="max_grad_norm"):
        Learner(loss, adam(loss), max_grad_norm=0)
    with pytest.raises(TypeError, match=r"step\(\)"):
        Learner(loss, adam(loss), target_updater=0.005)
    with pytest.raises(TypeError, match="TensorDict"):
        Learner(loss, adam(loss)).step({"x": torch.ones(8, 3)})


def test_entries_that_are_no_tensors_still_reach_the_loss():
    class Moody(torch.nn.Linear):
        def forward(self, td):
            return TensorDict(loss=self.bias.sum() * 0 + (td.get("mode", None) is not None))

    loss = Moody(1, 1).requires_grad_(True)
    learner = Learner(loss, torch.optim.Adam(loss.parameters()), compile=True)
    with pytest.warns(RuntimeWarning, match='"mode", which is not a tensor'):
        assert learner.step(TensorDict(mode="big"))["loss"] == 1
    with pytest.raises(AttributeError):
        learner.optimizer = torch.optim.SGD(loss.parameters(), 0)
