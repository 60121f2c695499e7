"""Updates in a native loop against the same updates one by one."""

import copy
import gc
import itertools
import os
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn, optim

from rlkit.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, minibatches
from rlkit.graphs import loops
from rlkit.modules import MLP, Actor, ValueOperator
from rlkit.objectives import SoftUpdate, TD3Loss
from rlkit.specs import Bounded
from rlkit.training import Learner

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


class Own(nn.Module):
    """A user's loss with noise, statistics that change in place, and a buffer that it rebinds."""

    def __init__(self, first=nn.LayerNorm, noise=0.1):
        super().__init__()
        self.net = nn.Sequential(first(3), nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(3))
        self.weight, self.noise = 1.0, noise

    def forward(self, td):
        x = td["observation"] - self.mean.lerp_(td["observation"].mean(0), 0.1)
        x = x + self.noise * torch.randn_like(x) if self.noise else x
        error = self.net(x) - td["next", "reward"]
        self.average = 0.9 * self.average + 0.1 * error.detach().mean()
        loss = self.weight * (error - self.average).square().mean()
        return TensorDict(loss=loss, td_error=error.detach().abs().squeeze(-1))


def own(compile, **options):
    torch.manual_seed(0)
    loss = Own(**options)
    return Learner(loss, optim.Adam(loss.parameters(), 0.01), max_grad_norm=0.5, compile=compile)


def td3(compile):
    """Its actor learns on every third update, so it has two programs."""
    torch.manual_seed(0)
    actor = Actor(MLP(3, 1, [8]), Bounded(-1.0, 1.0, (1,)))
    critics = [ValueOperator(MLP(4, 1, [8]), in_keys=["observation", "action"]) for _ in range(2)]
    loss = TD3Loss(actor, critics, actor_delay=3)
    optimizer = optim.Adam(loss.parameters(), 0.01)
    return Learner(loss, optimizer, target_updater=SoftUpdate(loss, tau=0.1), compile=compile)


def data(*shape):
    torch.manual_seed(1)
    ended = torch.rand(*shape, 1) < 0.1
    after = {"observation": torch.randn(*shape, 3), "reward": torch.randn(*shape, 1)}
    after |= {"terminated": ended, "done": ended}
    content = {"observation": after["observation"].roll(1, -2), "action": torch.rand(*shape, 1)}
    return TensorDict(content | {"next": after, "is_init": ended.roll(1, -2)}, shape)


def outcome(learner, outputs):
    state = learner.state_dict()
    return outputs.to_dict(), state["loss"], state["updates"], torch.rand(1)


def one_by_one(learner, batches):
    """The latest of each output. TD3's last update has no term for its actor."""
    return TensorDict({key: v for batch in batches for key, v in learner.step(batch).items()})


@pytest.mark.parametrize("make", [own, td3])
def test_steps_equal_single_updates(make, native_turns):
    eager, looped, single = make(False), make("strict"), make("strict")
    expected = outcome(eager, one_by_one(eager, data(20, 16)))
    same_code = outcome(single, one_by_one(single, data(20, 16)))
    native_turns.clear()
    got = outcome(looped, looped.steps(data(20, 16)))
    assert_close(got, expected)
    torch.testing.assert_close(got, same_code, rtol=0, atol=0)
    assert sum(native_turns) >= 18
    assert max(native_turns) > 1


def test_a_program_with_an_operator_that_torch_runs_takes_its_updates_one_by_one(native_turns):
    eager, compiled = (own(mode, first=nn.BatchNorm1d) for mode in (False, "strict"))
    expected = outcome(eager, one_by_one(eager, data(5, 16)))
    assert_close(outcome(compiled, compiled.steps(data(5, 16))), expected)
    assert (compiled.compiled, native_turns) == (True, [])


@pytest.mark.parametrize(("size", "seq_len"), [(16, None), (25, None), (16, 4)])
def test_epochs_equal_a_loop_over_minibatches(size, seq_len, native_turns):
    class Flat(Own):
        def forward(self, td):
            return super().forward(td.reshape(-1))

    def make(compile):
        torch.manual_seed(0)
        return Learner(loss := Flat(noise=0), optim.Adam(loss.parameters(), 0.01), compile=compile)

    eager, looped = make(False), make("strict")
    batches = minibatches(data(4, 16), size, 3, seq_len=seq_len)
    expected = outcome(eager, one_by_one(eager, batches))
    assert_close(outcome(looped, looped.epochs(data(4, 16), size, 3, seq_len=seq_len)), expected)
    assert max(native_turns) > 1


@pytest.mark.parametrize(
    "options", [{}, {"n_step": 3, "gamma": 0.9}, {"sampler": PrioritizedSampler}], ids=str
)
def test_replay_equals_a_loop_of_samples_updates_and_priorities(options):
    def filled():
        made = {name: value() if callable(value) else value for name, value in options.items()}
        buffer = ReplayBuffer(LazyTensorStorage(100), batch_size=8, seed=0, **made)
        buffer.extend(data(100))
        return buffer

    eager, buffer = own(False), filled()
    for _ in range(12):
        sample = buffer.sample()
        sample["next", "reward"] = 0.5 * sample["next", "reward"]
        outputs = eager.step(sample)
        if "sampler" in options:
            buffer.update_priority(sample["index"], outputs["td_error"])
    expected = outcome(eager, outputs), buffer.sample()["index"]
    looped, buffer = own("strict"), filled()
    outputs = looped.replay(buffer, 12, reward_scale=0.5)
    assert_close((outcome(looped, outputs), buffer.sample()["index"]), expected)


def test_what_changes_between_two_loops_takes_effect():
    def run(learner):
        batches = data(6, 16)
        changes = [
            lambda: learner.optimizer.param_groups[0].update(lr=0.1),
            lambda: setattr(learner.loss, "weight", 3.0),
            lambda: setattr(learner, "max_grad_norm", 0.1),
            lambda: learner.loss.load_state_dict(Own().state_dict()),
            lambda: setattr(learner.loss.net[1].weight, "data", torch.randn(3, 8).t()),
            lambda: setattr(learner.loss, "average", torch.ones(3)[1]),
            lambda: learner.load_state_dict(learner.state_dict()),
            learner.loss.eval,
        ]
        learner.steps(batches)
        return [change() is NotImplemented or learner.steps(batches)["loss"] for change in changes]

    assert_close(run(own("strict")), run(own(False)))


@pytest.mark.parametrize("update", [Learner.steps, lambda learner, td: learner.step(td[0])])
def test_freezing_and_thawing_a_layer_take_effect(update):
    def run(learner):
        weights, layer = [], learner.loss.net[1]
        for trained in (False, True, False, True):
            layer.requires_grad_(trained)
            for _ in range(2):
                update(learner, data(3, 16))
            weights.append(layer.weight.detach().clone())
        return weights

    got = run(own("strict"))
    assert_close(got, run(own(False)))
    assert [a.equal(b) for a, b in itertools.pairwise(got)] == [False, True, False]


def test_a_prioritized_buffer_asks_for_td_errors():
    loss, buffer = Own(), ReplayBuffer(LazyTensorStorage(9), PrioritizedSampler(), 4)
    loss.register_forward_hook(lambda module, batch, outputs: outputs.exclude("td_error"))
    buffer.extend(data(9))
    with pytest.raises(KeyError, match='needs the loss to return "td_error"'):
        Learner(loss, optim.Adam(loss.parameters())).replay(buffer, 2)


def test_a_loop_overwrites_nothing_that_a_caller_holds():
    learner, batches = own("strict"), data(4, 16)
    held = learner.steps(batches), learner.loss.average, batches
    before = copy.deepcopy(held)
    learner.steps(batches)
    assert (held[0] == before[0]).all()
    assert held[1] == before[1] != learner.loss.average
    assert (batches == before[2]).all()


def test_a_loop_ends_at_a_non_finite_update_with_those_before_it_applied():
    looped, eager, batches = own("strict"), own(False), data(10, 16)
    batches["next", "reward"][6, 0] = torch.nan
    for learner in (looped, eager):
        torch.manual_seed(2)
        with pytest.raises(FloatingPointError, match='"loss"'):
            learner.steps(batches)
    assert looped.updates == eager.updates == 6
    assert_close(looped.loss.state_dict(), eager.loss.state_dict())


def test_ctrl_c_leaves_a_whole_number_of_updates_that_are_all_counted(monkeypatch):
    def interrupted(self, turn, count):
        run(self, turn, count)
        raise KeyboardInterrupt  # Python delivers a signal once the native call has returned.

    learner, run = own("strict"), loops.Part.run
    monkeypatch.setattr(loops.Part, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        learner.steps(data(500, 16))
    counts = {int(state["step"]) for state in learner.optimizer.state.values()}
    assert counts == {learner.updates}
    assert 1 < learner.updates < 500


def test_a_backward_pass_through_weights_that_a_loop_has_changed_is_refused():
    learner, batches = own("strict"), data(3, 16)
    learner.steps(batches)
    stale = learner.loss.net[3](torch.randn(8, requires_grad=True))
    learner.steps(batches)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()


def test_steps_refuses_what_holds_no_batches():
    for bad in (data(0, 16), TensorDict(), [data(16)]):
        with pytest.raises(ValueError, match="first dimension counts the batches"):
            own(False).steps(bad)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads Linux's figures")
def test_memory_is_flat_over_a_million_updates():
    def resident():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    learner, batches = own("strict"), data(50, 16)
    sizes = []
    for _ in range(5):
        for _ in range(4000):
            learner.steps(batches)
        for batch in batches.unbind(0) * 100:
            learner.step(batch)
        sizes.append(resident())
    assert learner.updates > 1_000_000
    assert sizes[-1] - sizes[0] < 2_000_000
