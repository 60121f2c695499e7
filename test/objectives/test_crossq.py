"""CrossQ with batch renormalisation in its networks, which the battery's lack."""

from functools import partialmethod

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close

from rlkit.modules import MLP, BatchRenorm, GRUModule, StochasticActor, ValueOperator
from rlkit.objectives import CrossQLoss
from rlkit.testing import check_loss

from .off_policy_parts import BOTH, nudge, transitions
from .sb3_peer import UNIT, actor_parts, assert_same_update, copy_weights, make_peer


def make_loss(**options):
    def net(inputs, outputs):
        return MLP(inputs, outputs, [8, 8], activation=nn.Tanh, batch_renorm=True)

    critics = [ValueOperator(net(5, 1), BOTH) for _ in range(2)]
    return CrossQLoss(StochasticActor(net(3, 4), UNIT), critics, **options)


def norms(module):
    return [layer for layer in module.modules() if isinstance(layer, BatchRenorm)]


@pytest.mark.parametrize("warmup", [100, 0])
def test_updates_and_running_statistics_equal_sb3_contribs(warmup, monkeypatch):
    # It takes the unbiased variance, and adds its ε elsewhere once it renormalises.
    monkeypatch.setattr(torch.Tensor, "var", partialmethod(torch.Tensor.var, correction=0))
    eps = 1e-3 if warmup else 1e-9
    options = {"renorm_warmup_steps": warmup - 1, "batch_norm_eps": eps}
    peer = make_peer("CrossQ", options, policy_delay=1)
    nudge(peer.critic), nudge(peer.actor.latent_pi)
    loss = make_loss(gamma=0.9, alpha_init=0.3, actor_delay=1)
    copy_weights(loss.actor, actor_parts(peer, torch.detach))
    copy_weights(loss.critics, peer.critic.parameters())
    for layer in norms(loss):
        layer.warmup, layer.eps = warmup, eps
    for _ in range(2):
        batch = transitions(UNIT, 32)
        batch["next", "terminated"].zero_()  # It lets terminal observations into the statistics.
        with monkeypatch.context() as patch:
            assert_same_update(loss, peer, batch, patch, critic_factor=2.0)
    theirs = [*peer.actor.buffers(), *peer.critic.buffers()]
    assert_close([buffer for layer in norms(loss) for buffer in layer.buffers()], theirs)


def test_the_public_check_passes_and_there_are_no_targets():
    loss = make_loss()
    check_loss(loss, transitions(UNIT), compile=False)
    assert loss.target_pairs() == []
    assert [key for key in loss.state_dict() if "target_critics" in key] == []


def test_critics_train_on_one_joint_batch_and_the_actor_only_in_its_own_step():
    loss, calls = make_loss(actor_delay=2), []
    for name, network in ("actor", loss.actor), ("critic", loss.critics[0]):
        norms(network)[0].register_forward_pre_hook(
            lambda layer, x, name=name: calls.append((name, x[0][..., 0].numel(), layer.training))
        )
    for _ in range(2):
        loss(transitions(UNIT, 16))
        loss.advance()
    critic_step = [("actor", 16, False), ("critic", 32, True)]
    assert calls == [*critic_step, ("actor", 16, True), ("critic", 16, False), *critic_step]
    assert [norms(each)[0].num_batches_tracked for each in (loss.actor, loss.critics)] == [1, 2]


def test_a_terminal_observation_stays_out_of_the_statistics():
    results = []
    for terminal in 0.0, torch.nan:
        torch.manual_seed(0)
        loss, batch = make_loss(), transitions(UNIT)
        ended = batch["next", "terminated"][:, 0]
        batch["next", "observation"][ended] = terminal
        results.append((dict(loss(batch)), loss.state_dict()))
    assert ended.any()
    assert_close(*results, rtol=0, atol=0)


def test_with_torchs_batch_norm_the_error_is_that_of_one_joined_batch(monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *shape, **where: torch.zeros(*shape))
    net = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1))

    class Joined(nn.Sequential):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, -1))

    actor, batch = StochasticActor(MLP(3, 4), UNIT), transitions(UNIT)
    for td in batch, batch["next"]:
        td["observation"] = torch.rand(16, 3)
    batch["next", "terminated"].zero_()
    options = {"gamma": 0.5, "alpha_init": 0.0, "fixed_alpha": True}
    loss = CrossQLoss(actor, ValueOperator(Joined(net), BOTH), **options)
    rows = [torch.cat([td[key] for key in BOTH], -1) for td in (batch, actor(batch["next"].copy()))]
    q, next_q = net(torch.cat(rows)).squeeze(-1).chunk(2)
    assert_close(loss(batch)["td_error"], (q - 0.5 * next_q).abs().detach())


def test_a_recurrent_critic_reads_the_next_state_from_its_own_memory(monkeypatch):
    memory, head = GRUModule(3, 4), ValueOperator(MLP(6, 1), ["features", "action"])
    critic, actor = TensorDictSequential(memory, head), StochasticActor(MLP(3, 4), UNIT)
    steps = transitions(UNIT, 6).refine_names("time")
    steps["is_init"] = torch.arange(6)[:, None] == 0
    for flag in "done", "terminated":
        steps["next", flag].zero_()
    steps["next", "observation"][:-1] = steps["observation"][1:]
    monkeypatch.setattr(torch, "randn", lambda *shape, **where: torch.zeros(*shape))
    with torch.no_grad():
        q = critic(actor(steps).copy())["state_action_value"][:, 0]
    loss = CrossQLoss(actor, critic, gamma=0.5, alpha_init=0.0, fixed_alpha=True)
    expected = steps["next", "reward"][:-1, 0] + 0.5 * q[1:] - q[:-1]
    assert_close(loss(steps)["td_error"][:-1], expected.abs())
