"""MAPPO on VMAS in TorchRL, with the networks of rlkit's recipe. It normalises nothing."""

import time

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import VmasEnv
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators


class Central(MLP):
    def forward(self, seen):
        everyone = seen.flatten(-2).unsqueeze(-2).expand(*seen.shape[:-1], -1)
        return super().forward(torch.cat([seen, everyone], -1))


def train(scenario, frames, num_envs, steps, epochs, minibatch_size, lr, gamma, lmbda):
    """Returns the frames, the updates and the seconds of training."""
    env = VmasEnv(scenario, num_envs=num_envs, max_steps=100, clamp_actions=True, seed=0)
    seen, action = ("agents", "observation"), env.action_key
    agents, width = env.observation_spec[seen].shape[-2:]
    outputs = env.full_action_spec[action].shape[-1]
    layers = {"num_cells": [64, 64], "activation_class": nn.Tanh}
    net = nn.Sequential(MLP(width, outputs, **layers), AddStateIndependentNormalScale(outputs))
    parameters = {name: ("agents", name) for name in ("loc", "scale")}
    actor = ProbabilisticActor(
        TensorDictModule(net, [seen], list(parameters.values())),
        in_keys=parameters,
        out_keys=[action],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    value = ("agents", "state_value")
    critic = TensorDictModule(Central(width * (1 + agents), 1, **layers), [seen], [value])
    loss = ClipPPOLoss(
        actor,
        critic,
        entropy_coeff=0.003,
        normalize_advantage=True,
        normalize_advantage_exclude_dims=(-2,),
        functional=False,
    )
    flags = {name: ("agents", name) for name in ("done", "terminated")}
    loss.set_keys(reward=env.reward_key, action=action, value=value, **flags)
    loss.make_value_estimator(ValueEstimators.GAE, gamma=gamma, lmbda=lmbda)
    adam = torch.optim.Adam(loss.parameters(), lr, eps=1e-5, fused=True)
    collector = Collector(env, actor, frames_per_batch=num_envs * steps, total_frames=frames)

    collected, updates, start = 0, 0, time.perf_counter()
    for batch in collector:
        for name, key in flags.items():
            shape = batch["next", *env.reward_key].shape
            batch["next", *key] = batch["next", name].unsqueeze(-1).expand(shape)
        with torch.no_grad():
            rows = loss.value_estimator(batch).reshape(-1).exclude("next", ("agents", "info"))
        for _ in range(epochs):
            for indices in torch.randperm(len(rows)).split(minibatch_size):
                terms = loss(rows[indices])
                adam.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
                adam.step()
                updates += 1
        collected += len(rows)
    seconds = time.perf_counter() - start
    collector.shutdown()
    return collected, updates, seconds
