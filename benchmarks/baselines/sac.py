"""SAC in one file of eager PyTorch, on Gymnasium: `python benchmarks/baselines/sac.py`.

It is what a careful researcher writes without a library: a preallocated buffer, fused Adam, no
critic gradients from the actor's loss, and bootstraps at time limits.
"""

import copy
import math
import time

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def mlp(inputs, width, outputs):
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def act(actor, observation):
    """An action from -1 to 1, and its log-probability."""
    mean, log_std = actor(observation).chunk(2, -1)
    noise, log_std = torch.randn_like(mean), log_std.clamp(-20, 2)
    raw = mean + log_std.exp() * noise
    squash = 2 * (math.log(2) - raw - F.softplus(-2 * raw))
    log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - squash
    return raw.tanh(), log_prob.sum(-1, keepdim=True)


def values(critics, observation, action):
    both = torch.cat([observation, action], -1)
    return [critic(both) for critic in critics]


def agent(seen, chosen, width, lr, gamma, tau, device):
    """The actor, and a function that updates all networks on a sample."""
    actor = mlp(seen, width, 2 * chosen).to(device)
    critics = nn.ModuleList(mlp(seen + chosen, width, 1) for _ in range(2)).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=device, requires_grad=True)
    actor_weights = [*actor.parameters(), log_alpha]
    critic_weights, target_weights = list(critics.parameters()), list(targets.parameters())
    actor_adam = torch.optim.Adam(actor_weights, lr, fused=True)
    critic_adam = torch.optim.Adam(critic_weights, lr, fused=True)

    def update(sample):
        now, taken, reward, after, terminal = sample.split([seen, chosen, 1, seen, 1], -1)
        with torch.no_grad():
            alpha, (action, log_prob) = log_alpha.exp(), act(actor, after)
            soft = torch.min(*values(targets, after, action)) - alpha * log_prob
            target = reward + gamma * (1 - terminal) * soft
        critic_adam.zero_grad()
        sum(F.mse_loss(q, target) for q in values(critics, now, taken)).backward()
        critic_adam.step()

        action, log_prob = act(actor, now)
        loss = (alpha * log_prob - torch.min(*values(critics, now, action))).mean()
        loss = loss - log_alpha * (log_prob.detach().mean() - chosen)
        actor_adam.zero_grad()
        loss.backward(inputs=actor_weights)
        actor_adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(target_weights, critic_weights, tau)

    return actor, update


def train(
    env_id="Pendulum-v1", *, frames=20_000, init_random_frames=100, width=256, batch_size=256,
    lr=1e-3, gamma=0.99, tau=0.005, seed=0, device="cpu",
):  # fmt: skip
    """Returns the frames, the updates, the seconds of training and the last training returns."""
    torch.manual_seed(seed)
    env = gymnasium.make(env_id)
    seen, chosen, scale = (
        env.observation_space.shape[0],
        *env.action_space.shape,
        env.action_space.high,
    )
    actor, update = agent(seen, chosen, width, lr, gamma, tau, device)
    buffer, rng = np.zeros((frames, 2 * seen + chosen + 2), np.float32), np.random.default_rng(seed)
    total, finished, updates, start = 0.0, [], 0, time.perf_counter()
    observation = env.reset(seed=seed)[0]

    for frame in range(frames):
        if frame < init_random_frames:
            action = rng.uniform(-1, 1, chosen).astype(np.float32)
        else:
            with torch.no_grad():
                shown = torch.as_tensor(observation, dtype=torch.float32, device=device)
                action = act(actor, shown)[0].cpu().numpy()
        after, reward, terminated, truncated, _ = env.step(action * scale)
        buffer[frame] = *observation, *action, reward, *after, terminated
        observation, total = after, total + reward
        if terminated or truncated:
            finished.append(float(total))
            observation, total = env.reset()[0], 0.0
        if frame >= init_random_frames:
            update(torch.from_numpy(buffer[rng.integers(frame + 1, size=batch_size)]).to(device))
            updates += 1
    return frames, updates, time.perf_counter() - start, finished[-10:]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(train())
