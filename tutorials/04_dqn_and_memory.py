# %% [markdown]
# # 4. DQN, then a recurrent policy
#
# Deep Q-learning learns Q(s, a), the return to expect from taking action a in state s and playing
# well afterwards. Its policy is to take the action with the highest Q. It learns by making Q agree
# with itself one step later:
#
# $$Q(s, a) \leftarrow r + \gamma \max_{a'} Q(s', a')$$
#
# We first train it on CartPole. Then we give it a task that no function of the present observation
# can solve, and add a memory.

# %%
# @title Install rlkit, if it is missing
# @markdown A git URL, or the path of a wheel or of a clone. Your torch stays as it is.
SOURCE = ""  # @param {type:"string"}


def install(source, extras):
    import importlib.metadata
    import importlib.util
    import re
    import subprocess
    import sys
    from pathlib import Path

    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    found = getattr(importlib.util.find_spec("rlkit"), "origin", None)
    if "rlkit" in versions or (found and not Path(found).with_name("graphs").is_dir()):
        raise RuntimeError(
            "An unrelated package with the name rlkit is in the way. Ours is rlkit-torch. "
            "Remove the other, as by `pip uninstall rlkit`, and restart Python."
        )
    wanted = [each for each in extras if not importlib.util.find_spec(re.match(r"\w+", each)[0])]
    if not found:
        source = source.strip()
        if source and Path(source).expanduser().exists():
            source = Path(source).expanduser().resolve().as_uri()
        elif "://" not in source:  # pip would look a bare name up on PyPI.
            raise ValueError(
                "rlkit is not installed. Set SOURCE to its git URL, such as https://..., or to "
                f"the path of its wheel or of a clone. {source!r} is none of these."
            )
        elif not source.startswith("git+") and not source.endswith(".whl"):
            source = f"git+{source}"
        source = source.replace("git+file:///", "git+file://localhost/")  # Older pips need a host.
        wanted.append(f"rlkit-torch @ {source}")
    if wanted:
        print("Installing", *wanted)
        kept = [f"{name}=={versions[name]}" for name in ("torch", "numpy") if name in versions]
        command = [sys.executable, "-m", "pip", "install", "--quiet", *wanted, *kept]
        pip = subprocess.run(command, capture_output=True, text=True)
        if pip.returncode:
            raise RuntimeError(f"pip failed, with {kept} held fixed:\n{pip.stdout}{pip.stderr}")
        importlib.invalidate_caches()


install(SOURCE, extras=[])

# %%
import os

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.colors import CenteredNorm
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from rlkit.collectors import Collector, evaluate
from rlkit.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from rlkit.envs import GymEnv, RewardSum, SerialEnv, TransformedEnv, make_env
from rlkit.modules import MLP, EGreedyModule, GRUModule, QValueActor
from rlkit.objectives import DQNLoss, HardUpdate
from rlkit.training import Learner

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## The algorithm
#
# The rule above is unstable on its own. Each part of this function mends one of its faults:
#
# | Fault | Part |
# |---|---|
# | A greedy policy never tries what it underrates | `EGreedyModule` acts at random, less and less |
# | Neighbouring steps are nearly alike | A `ReplayBuffer` mixes old and new |
# | The target moves with each update | It comes from a copy, which `HardUpdate` refreshes |
# | The largest of noisy estimates is too high | `double_dqn`: one net picks, the other scores |
#
# Exploration is a module that follows the Q-network. It acts only while a collector runs it, so
# there is no ε to turn off for evaluation.

# %%
GAMMA = 0.99


def train(env, q_network, buffer, frames, lr):
    """Train `q_network` in place, and return the frames and returns of the episodes played."""
    explore = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=frames // 5)
    policy = TensorDictSequential(q_network, explore).to(device)
    loss = DQNLoss(q_network, gamma=GAMMA, double_dqn=True)
    optimizer = torch.optim.Adam(loss.parameters(), lr)
    updater = HardUpdate(loss, period=50)
    learner = Learner(loss, optimizer, max_grad_norm=10.0, target_updater=updater)
    env = TransformedEnv(env, RewardSum())
    collector = Collector(env, policy, frames_per_batch=128, total_frames=frames)

    episodes = []
    for batch in collector:
        buffer.extend(batch)
        explore.step(batch.numel())
        for _ in range(12):
            learner.step(buffer.sample())
        optimizer.param_groups[0]["lr"] = lr * max(0, 1 - collector.frames / frames)
        finished = batch["next", "episode_reward"][batch["next", "done"]]
        episodes += [(collector.frames, value) for value in finished.tolist()]
    return np.array(episodes)


# %% [markdown]
# ## CartPole
#
# `QValueActor` wraps a network with one output for each action, and takes the best. The buffer
# gives 20-step targets. The mistake that ends a CartPole episode is a slow drift, made long before
# the end, and one-step targets would take many updates to carry the news back that far.

# %%
env = make_env("CartPole-v1", 16, backend="gymnasium", seed=SEED, device=device)
q_network = QValueActor(MLP(4, 2, [64, 64]), env.action_spec)
buffer = ReplayBuffer(
    LazyTensorStorage(50_000), batch_size=128, n_step=20, gamma=GAMMA, device=device
)
episodes = train(env, q_network, buffer, frames=1_024 if QUICK else 50_000, lr=2e-3)

cartpole = evaluate(env, q_network, episodes=32, seed=SEED + 1)["return"].mean()
print(f"CartPole: {cartpole:.0f} of 500")

# %% [markdown]
# The second picture asks the network what it has learned. A module takes any batch shape, so we can
# hand it a whole grid of made-up states.

# %%
angle, spin = torch.meshgrid(
    torch.linspace(-0.2, 0.2, 41), torch.linspace(-1.5, 1.5, 41), indexing="xy"
)
states = torch.stack([0 * angle, 0 * angle, angle, spin], dim=-1)
with torch.no_grad():
    values = q_network(TensorDict(observation=states, batch_size=[41, 41]).to(device))
preference = values["action_value"].diff().squeeze(-1).cpu()

_, (left, right) = plt.subplots(1, 2, figsize=(11, 3.3), layout="constrained")
left.scatter(*episodes.T, s=6)
left.set(title="Training episodes, with exploration", xlabel="frames", ylabel="return")
image = right.pcolormesh(angle, spin, preference, cmap="coolwarm", norm=CenteredNorm())
right.set(title="Q(push right) − Q(push left)", xlabel="the pole's angle", ylabel="its spin")
plt.colorbar(image)
plt.show()

# %% [markdown]
# It pushes towards the side that the pole is falling to, as the controller of tutorial 1 did.
#
# ## A task that needs memory
#
# In this maze a sign at the entrance points left or right. The agent is then carried down a
# corridor, and at the junction it must turn as the sign said. That earns 1, and the wrong turn −1.
# The junction looks the same either way, so without a memory the best return is 0.
#
# It is an ordinary Gymnasium env, as one of your own might be.

# %%
LENGTH = 6


class Maze(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (2,))  # The sign, and the way gone.
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.steps = self.np_random.integers(2), 0
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        turned = self.steps == LENGTH
        reward = (1.0 if action == self.side else -1.0) if turned else 0.0
        return np.float32([0, self.steps / LENGTH]), reward, turned, False, {}


maze = SerialEnv(16, lambda: GymEnv(Maze()), device=device)
maze.set_seed(SEED)

# %% [markdown]
# ## A recurrent Q-network
#
# Two things change, and `train` is not one of them.
#
# **The network** gets a `GRUModule` in front. It reads its state from the TensorDict and writes the
# new one under `"next"`. From there the collector carries it to the following step, as it does an
# observation, and clears it when an episode starts.
#
# **The sampler** must give runs of steps. When a batch has a dimension named `"time"`, the module
# runs along it, so the gradient can flow from the junction back to the sign. Our slices are whole
# episodes. With longer episodes, a slice starts from the state that was stored with its first step.

# %%
networks = {
    "no memory": QValueActor(MLP(2, 2, [32]), maze.action_spec),
    "GRU": TensorDictSequential(
        GRUModule(2, 32), QValueActor(MLP(32, 2, [32]), maze.action_spec, in_keys=["features"])
    ),
}
curves = {}
for label, network in networks.items():
    sampler = SliceSampler(slice_len=LENGTH)
    buffer = ReplayBuffer(LazyTensorStorage(10_000), sampler, 32 * LENGTH, device=device)
    curves[label] = train(maze, network, buffer, frames=512 if QUICK else 8_000, lr=5e-3)

# %% [markdown]
# To see the memory at work, we follow its state down the corridor. It has 32 numbers, and we draw
# the one that differs most between the two signs at the junction.

# %%
with torch.no_grad():
    walks = maze.rollout(LENGTH, networks["GRU"]).cpu()
sign, memory = walks["observation"][:, 0, 0], walks["features"]
unit = (sign @ (memory[:, -1] - memory[:, -1].mean(0))).abs().argmax()

_, (left, right) = plt.subplots(1, 2, figsize=(11, 3.3), layout="constrained")
for label, curve in curves.items():
    smooth = np.convolve(curve[:, 1], np.ones(64) / 64, mode="valid")
    left.plot(curve[63:, 0], smooth, label=label)
left.set(title="Training episodes, mean of 64", xlabel="frames", ylabel="return")
left.legend()
for value, label in (-1, "the sign said left"), (1, "the sign said right"):
    right.plot(memory[sign == value, :, unit].mean(0), marker="o", label=label)
right.set(title="One unit of the GRU's state", xlabel="step. The sign is seen only at 0")
right.legend()
plt.show()

# %%
returns = {
    label: evaluate(maze, network, episodes=320, seed=SEED + 1)["return"].mean()
    for label, network in networks.items()
}
for label, value in returns.items():
    print(f"Maze, {label}: {value:.2f}")

assert returns["no memory"] < 0.3
assert QUICK or returns["GRU"] > 0.9
assert QUICK or cartpole > 200

# %% [markdown]
# The recurrent agent takes the right turn, and the other can only guess. The same modules work with
# other losses: `rlkit train ppo ENV --recurrent lstm` is PPO with a memory.
