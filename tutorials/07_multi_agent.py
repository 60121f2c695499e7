# %% [markdown]
# # 7. Multi-agent training with nested keys in a `ParallelEnv`
#
# Three boats are lost in fog. One of two harbours is open, and they cannot see which. A lighthouse
# can, but all it can do is show one of two lamps. Nobody has agreed what the lamps mean. Can they
# invent a signal, from rewards alone?
#
# rlkit has no separate classes for several agents. Agents that are alike form a **group**: a nested
# TensorDict with one more batch dimension. The usual actors, estimators and losses do the rest,
# once you tell them the keys.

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


install(SOURCE, extras=["vmas>=1.5,<2"])

# %%
import os
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn

from rlkit.collectors import Collector, evaluate
from rlkit.data import minibatches
from rlkit.envs import EnvBase, ParallelEnv, VmasEnv, check_env_specs, step_mdp
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss
from rlkit.recipes import load_policy, mappo
from rlkit.specs import Bounded, Categorical, Composite, Unbounded
from rlkit.training import Learner

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## An env with two groups
#
# | Group | Agents | Sees | Does | Earns |
# |---|---|---|---|---|
# | `"boats"` | 3 | Its position and the lamp | Moves | Its own progress to the open harbour |
# | `"lighthouse"` | 1 | Which harbour is open | Picks a lamp | The boats' mean reward |
#
# A `Composite` spec with a shape is a group. `"state"`, at the root, is the whole truth, which no
# boat may see. We will give it to the critics.
#
# This env is written as most simulators are: one world at a time, in plain Python with `if`. It
# cannot be batched as the river of tutorial 6 was. For a PettingZoo env, `PettingZooEnv` makes the
# same layout.
#
# The price of this style is that the env is not compiled with the policy.

# %%
BOATS, STEPS = 3, 10
HARBOURS = np.float32([[-1, 1], [1, 1]])


def groups(name, boats, lighthouse):
    return Composite(
        boats=Composite({name: boats}, shape=BOATS),
        lighthouse=Composite({name: lighthouse}, shape=1),
    )


class Fog(EnvBase):
    def __init__(self):
        observations = groups("observation", Unbounded((BOATS, 3)), Unbounded((1, 1)))
        super().__init__(
            observations.set("state", Unbounded(2 + 2 * BOATS)),
            groups("action", Bounded(-1.0, 1.0, (BOATS, 2)), Categorical(2, (1,))),
            groups("reward", Unbounded((BOATS, 1)), Unbounded((1, 1))),
        )

    def _reset(self, mask):
        self.open = torch.randint(2, (), generator=self.rng).item()
        self.boats = torch.rand(BOATS, 2, generator=self.rng).numpy() - np.float32([0.5, 1])
        self.lamp, self.steps = 0, 0
        return self.observe()

    def _step(self, td):
        before = self.distances()
        self.boats = self.boats + 0.25 * td["boats", "action"].numpy()
        if self.steps == 0:  # The first choice stays lit, as -1 or 1.
            self.lamp = 2 * td["lighthouse", "action"].item() - 1
        self.steps += 1
        progress = before - self.distances()
        return {
            **self.observe(),
            ("boats", "reward"): progress,
            ("lighthouse", "reward"): progress.mean(0, keepdim=True),
            "terminated": torch.tensor([self.steps == STEPS]),
        }

    def distances(self):
        return torch.from_numpy(np.linalg.norm(self.boats - HARBOURS[self.open], axis=1)[:, None])

    def observe(self):
        side = 2.0 * self.open - 1
        return {
            ("boats", "observation"): torch.tensor(
                [[*xy, self.lamp] for xy in self.boats.tolist()]
            ),
            ("lighthouse", "observation"): torch.tensor([[side]]),
            "state": torch.tensor([side, self.steps / STEPS, *self.boats.ravel().tolist()]),
        }


check_env_specs(Fog())

# %% [markdown]
# ## Worker processes
#
# Python runs one such simulator at a time, so to use several cores we need several processes.
# `ParallelEnv` spreads a batch of envs over a few workers, which exchange actions and results
# through shared memory. It pays when a step is slow. Ours is so quick that `SerialEnv`, which gives
# the same data in this process, would do as well.
#
# The workers cannot import a class from a notebook's cell, so rlkit sends it to them whole, with
# the globals that it uses. In a script, no `if __name__ == "__main__"` is needed either.
#
# Note the batch sizes: each group has the envs, the time, and then its agents.

# %%
env = ParallelEnv(32, Fog, num_workers=2, device=device)
env.set_seed(SEED)

data = env.rollout(STEPS)
print("root:      ", data.batch_size)
print("boats:     ", data["boats"].batch_size)
print("lighthouse:", data["lighthouse"].batch_size)
print("a policy must write", env.action_keys)

# %% [markdown]
# ## An actor and a critic for each group
#
# To a network, the dimension of the agents is just more batch. So one network serves all the boats,
# each with its own observation, and learns from the experience of all three.
#
# For any one agent the world is confusing: the same action earns more or less for reasons that it
# cannot see. The remedy of multi-agent PPO is to let the **critic** see `"state"`. That is no
# cheating, because critics are used only in training. Each actor still acts on its own observation.
#
# `set_keys` points an estimator or a loss at its group's entries.


# %%
class CentralNet(MLP):
    """A value for each agent, from its own observation and the state that all share."""

    def forward(self, observation, state):
        return super().forward(observation, state.unsqueeze(-2).expand(*observation.shape[:-1], -1))


def make_parts(group, outputs):
    observation = (group, "observation")
    seen, state = (env.observation_spec[key].shape[-1] for key in (observation, "state"))
    net = MLP(seen, outputs, [32, 32], activation=nn.Tanh, orthogonal_gain=0.01)
    actor = StochasticActor(
        net, env.action_spec, in_keys=[observation], action_key=(group, "action")
    )
    critic = ValueOperator(
        CentralNet(seen + state, 1, [64], activation=nn.Tanh),
        in_keys=[observation, "state"],
        out_keys=[(group, "state_value")],
    )
    keys = {name: (group, name) for name in ("reward", "advantage", "value_target")}
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=critic).set_keys(**keys)
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True).set_keys(**keys)
    return actor.to(device), gae.to(device), loss.to(device)


# A boat's net gives two means and two widths, and the lighthouse's a logit for each lamp.
boats, boats_gae, boats_loss = make_parts("boats", 4)
lighthouse, lighthouse_gae, lighthouse_loss = make_parts("lighthouse", 2)
policy = TensorDictSequential(boats, lighthouse)

# %% [markdown]
# ## Training
#
# A `Learner` minimises every entry whose name starts with `loss`, in nested results too. So a small
# module that calls both losses trains both groups in one update.


# %%
class Team(nn.ModuleDict):
    def forward(self, batch):
        return TensorDict({group: loss(batch) for group, loss in self.items()})


team = Team({"boats": boats_loss, "lighthouse": lighthouse_loss})
learner = Learner(team, torch.optim.Adam(team.parameters(), 3e-3), max_grad_norm=1.0)
collector = Collector(env, policy, frames_per_batch=640, total_frames=640 if QUICK else 16_000)

history = []
for batch in collector:
    for minibatch in minibatches(lighthouse_gae(boats_gae(batch)), size=320, epochs=4):
        learner.step(minibatch)

    side, lamp = batch["lighthouse", "observation"].flatten(), batch["lighthouse", "action"]
    shares = [lamp.flatten()[side == value].float().mean().item() for value in (-1, 1)]
    earned = STEPS * batch["next", "boats", "reward"].mean().item()
    history.append([collector.frames, earned, *shares])

frames, earned, west, east = np.transpose(history)
_, (left, right) = plt.subplots(1, 2, figsize=(11, 3), layout="constrained")
left.plot(frames, earned)
left.set(title="A boat's progress in an episode", xlabel="frames")
right.plot(frames, west, label="the west harbour is open")
right.plot(frames, east, label="the east harbour is open")
right.set(title="How often the lighthouse picks lamp 1", xlabel="frames")
right.legend()
plt.show()

# %% [markdown]
# At first the lamps mean nothing. Then some chance bias pays a little, the boats begin to heed it,
# and that makes it pay more. Which lamp comes to mean which harbour depends on the seed.
#
# ## Is it really the signal?
#
# To be sure, we cut the link, with a lighthouse that picks its lamp at random.


# %%
def garbled(td):
    td = policy(td)
    return td.set(("lighthouse", "action"), torch.randint_like(td["lighthouse", "action"], 2))


arrived = {}
_, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for axis, (label, each) in zip(axes, {"learned": policy, "garbled": garbled}.items(), strict=True):
    with torch.no_grad():
        trips = torch.cat([env.rollout(STEPS, each).cpu() for _ in range(1 if QUICK else 8)])
    paths = trips["next", "boats", "observation"][..., :2].numpy()  # [trips, time, boats, 2]
    harbour = (trips["state"][:, 0, 0] > 0).long().numpy()
    gaps = np.linalg.norm(paths[:, -1] - HARBOURS[harbour, None], axis=-1)
    arrived[label] = (gaps < 0.4).mean()

    for path, index in zip(paths[:12], harbour, strict=False):
        axis.plot(path[..., 0], path[..., 1], color=f"C{index}", alpha=0.6)
    for index, centre in enumerate(HARBOURS):
        axis.add_patch(plt.Circle(centre, 0.4, color=f"C{index}", alpha=0.25))
    axis.set(title=f"{label}: a path has the colour of its open harbour", aspect="equal")
plt.show()

# %% [markdown]
# `evaluate` keeps each agent's return apart under `"returns"`. Closing the env ends its workers.

# %%
scores = evaluate(env, policy, episodes=32, seed=SEED + 1)
env.close()
print("each boat's return:", scores["returns", "boats", "reward"].mean(0))
for label, share in arrived.items():
    print(f"With the {label} signal, {share:.0%} of the boats reach the open harbour.")

assert arrived["garbled"] < 0.7
assert QUICK or arrived["learned"] > 0.9

# %% [markdown]
# With the signal garbled, the boats sail just as surely, and half of them to the wrong harbour.
# `rlkit train mappo Navigation-v0` is this algorithm as a recipe, for any number of groups.
#
# ## Many worlds at once, with VMAS
#
# [VMAS](https://github.com/proroklab/VectorizedMultiAgentSimulator) is the opposite of our fog: it
# steps all its worlds as tensors, so it needs no workers. `VmasEnv` gives its scenarios the same
# layout, and the recipes know them as `vmas/SCENARIO`. In `navigation`, four robots must each reach
# the goal of their own colour without colliding. This time we let the recipe train them.

# %%
size = {"frames": 16, "num_envs": 2, "steps": 8, "compile": False} if QUICK else {"frames": 48_000}
limit = 4 if QUICK else 100
with tempfile.TemporaryDirectory() as out:
    config = mappo.defaults(
        "vmas/navigation", out=out, seed=SEED, eval_episodes=20, max_episode_steps=limit, **size
    )
    summary = mappo.train(config)
    robots, _ = load_policy(out)

world = VmasEnv("navigation")
td, pictures = world.reset(seed=SEED), [world.render()]
for _ in range(limit):
    with torch.no_grad():
        step = world.step(robots(td))
    pictures.append(world.render())
    if step["next", "done"].item():
        break
    td = step_mdp(step)

_, axes = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for axis, time in zip(axes, np.linspace(0, len(pictures) - 1, 4).astype(int), strict=True):
    axis.imshow(pictures[time])
    axis.set(title=f"step {time}", xticks=[], yticks=[])
plt.show()

chance = evaluate(VmasEnv("navigation", 20, max_episode_steps=limit), seed=SEED)["return"].mean()
print(f"A return of {summary['eval_return']:.1f}, where random actions get {chance:.1f}.")
assert QUICK or summary["eval_return"] > 3

# %% [markdown]
# The large discs are the robots. `TensorVectorEnv` adapts other simulators of this kind, such as
# Isaac Lab and ManiSkill.
