"""PPO in one file of eager PyTorch, on EnvPool: `python benchmarks/baselines/ppo.py`.

It is what a careful researcher writes without a library: preallocated storage, fused Adam, no
argument validation, true final observations at time limits and no filler steps.
"""

import time

import envpool
import numpy as np
import torch
from torch import nn


def mlp(inputs, outputs, gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs, space):
        super().__init__()
        self.discrete = hasattr(space, "n")
        outputs = space.n if self.discrete else space.shape[0]
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.log_std = None if self.discrete else nn.Parameter(torch.full((outputs,), -0.5))

    def distribution(self, observation):
        out = self.actor(observation)
        if self.discrete:
            return torch.distributions.Categorical(logits=out, validate_args=False)
        normal = torch.distributions.Normal(out, self.log_std.exp(), validate_args=False)
        return torch.distributions.Independent(normal, 1, validate_args=False)


class Moments:
    def __init__(self, shape):
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    def update(self, x):
        self.count += len(x)
        share, delta = len(x) / self.count, x.mean(0) - self.mean
        self.mean = self.mean + share * delta
        self.var = (1 - share) * (self.var + share * delta**2) + share * x.var(0)

    def scale(self, x):
        return np.clip(x / np.sqrt(self.var + 1e-8), -10, 10)


def train(
    env_id="CartPole-v1", *, frames=100_000, num_envs=8, steps=32, epochs=20, minibatch_size=256,
    lr=1e-3, gamma=0.98, lmbda=0.8, anneal_clip=True, normalize=False, seed=0,
):  # fmt: skip
    """Returns the frames, the updates, the seconds of training and the last training returns."""
    torch.manual_seed(seed)
    threads = {"num_threads": 1} if env_id.startswith("CartPole") else {}  # Quicker for its steps.
    envs = envpool.make_gymnasium(env_id, num_envs=num_envs, seed=seed, **threads)
    width, space = envs.observation_space.shape[0], envs.action_space
    agent = Agent(width, space)
    adam = torch.optim.Adam(agent.parameters(), lr, eps=1e-5, fused=True)
    seen, discounted = Moments(width), Moments(())

    def observe(raw):
        if normalize:
            seen.update(raw)
            raw = seen.scale(raw - seen.mean)
        return torch.as_tensor(raw, dtype=torch.float32)

    observations, afters = torch.zeros(2, steps, num_envs, width)
    actions = torch.zeros(
        steps, num_envs, *space.shape, dtype=torch.long if agent.discrete else None
    )
    log_probs = torch.zeros(steps, num_envs)
    rewards, dones, terminals = np.zeros((3, steps, num_envs), np.float32)
    totals, running, finished, updates = np.zeros(num_envs), np.zeros(num_envs), [], 0
    size = steps * num_envs
    batches, start = -(-frames // size), time.perf_counter()
    observation = observe(envs.reset()[0])

    for batch in range(batches):
        with torch.no_grad():
            for t in range(steps):
                distribution = agent.distribution(observation)
                action = distribution.sample()
                observations[t], actions[t] = observation, action
                log_probs[t], sent = distribution.log_prob(action), action.numpy()
                sent = sent if agent.discrete else sent.clip(space.low, space.high)
                raw, reward, terminals[t], truncated, _ = envs.step(sent)
                totals += reward
                if normalize:
                    running = gamma * running + reward
                    discounted.update(running)
                    reward = discounted.scale(reward)
                rewards[t], dones[t] = reward, np.logical_or(terminals[t], truncated)
                afters[t] = observation = observe(raw)
                if len(ended := dones[t].nonzero()[0]):  # Their next step is their reset.
                    finished += totals[ended].tolist()
                    totals[ended] = running[ended] = 0
                    observation[ended] = observe(envs.step(sent[ended], ended)[0])
            values, next_values = (agent.critic(x)[..., 0].numpy() for x in (observations, afters))
        gains = rewards + gamma * (1 - terminals) * next_values - values
        for t in reversed(range(steps - 1)):
            gains[t] += gamma * lmbda * (1 - dones[t]) * gains[t + 1]
        data = observations, actions, log_probs, torch.tensor(gains), torch.tensor(gains + values)
        data = [column.flatten(0, 1) for column in data]

        remaining = 1 - batch / batches
        adam.param_groups[0]["lr"], clip = lr * remaining, 0.2 * (remaining if anneal_clip else 1)
        for _ in range(epochs):
            for rows in torch.randperm(size).split(minibatch_size):
                x, action, old, gain, target = (column[rows] for column in data)
                gain = (gain - gain.mean()) / (gain.std() + 1e-8)
                ratio = (agent.distribution(x).log_prob(action) - old).exp()
                loss = -torch.min(ratio * gain, ratio.clamp(1 - clip, 1 + clip) * gain).mean()
                loss = loss + 0.5 * (agent.critic(x)[:, 0] - target).square().mean()
                adam.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
                adam.step()
                updates += 1
    return batches * size, updates, time.perf_counter() - start, finished[-20:]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(train())
