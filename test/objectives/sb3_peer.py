"""One update of an algorithm of sb3-contrib beside a loss, on the same weights, rows and noise."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlkit.specs import Bounded

UNIT = Bounded(-1.0, 1.0, (2,))


class Spaces(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)


def make_peer(name, policy_kwargs, **options):
    """Its rate is zero, so its actor's term sees the critics as ours does."""
    kind = getattr(pytest.importorskip("sb3_contrib"), name)
    from stable_baselines3.common.logger import Logger

    policy_kwargs = {"net_arch": [8, 8], "activation_fn": nn.Tanh, **policy_kwargs}
    options |= {"learning_rate": 0.0, "buffer_size": 1, "gamma": 0.9, "ent_coef": "auto_0.3"}
    peer = kind("MlpPolicy", Spaces(), policy_kwargs=policy_kwargs, device="cpu", **options)
    peer.set_logger(Logger(None, []))
    return peer


def actor_parts(peer, read):
    """`read` of each weight of its actor, whose head has means and log-stds apart."""
    *body, mean, mean_bias, log_std, log_std_bias = map(read, peer.actor.parameters())
    return [*body, torch.cat([mean, log_std]), torch.cat([mean_bias, log_std_bias])]


@torch.no_grad()
def copy_weights(ours, theirs):
    for target, source in zip(ours.parameters(), theirs, strict=True):
        target.copy_(source)


def assert_same_update(loss, peer, batch, monkeypatch, critic_factor=1.0):
    """Compare the terms and their gradients. The peer's critic term is times that factor."""
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    noise = torch.randn(batch["action"].shape)
    monkeypatch.setattr(torch, "randn", lambda *shape, **where: noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *a, **k: noise)
    after, gradients = batch["next"], {}
    rows = ReplayBufferSamples(
        batch["observation"],
        batch["action"],
        after["observation"],
        after["terminated"].float(),
        after["reward"],
    )
    monkeypatch.setattr(peer.replay_buffer, "sample", lambda *a, **k: rows)

    def keep(*_):  # The actor's term adds to them afterwards.
        gradients["critics"] = [critic_factor * p.grad for p in peer.critic.parameters()]

    with peer.critic.optimizer.register_step_pre_hook(keep):
        peer.train(1, len(batch))
    logged = peer.logger.name_to_value
    out = loss(batch)
    expected = {
        "loss_qvalue": critic_factor * logged["train/critic_loss"],
        "loss_actor": logged["train/actor_loss"],
        "loss_alpha": logged["train/ent_coef_loss"],
    }
    assert {name: out[name].item() for name in expected} == pytest.approx(expected, rel=1e-3)
    weights = [*loss.critics.parameters(), *loss.actor.parameters(), loss.log_alpha]
    theirs = [*gradients["critics"], *actor_parts(peer, lambda p: p.grad)]
    ours = torch.autograd.grad(sum(out[name] for name in expected), weights)
    assert_close(ours, (*theirs, peer.log_ent_coef.grad[0]), atol=2e-4, rtol=2e-3)
