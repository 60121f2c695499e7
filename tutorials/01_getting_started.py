# %% [markdown]
# # 1. Getting started
#
# Reinforcement learning code passes a lot of tensors around: observations, actions, rewards, flags,
# log-probabilities. Many of its bugs come from two of them being one step out of line. In rlkit
# they travel together in one `TensorDict`, in one layout that every env, buffer and loss agrees on.
#
# This tutorial teaches that layout. You will read an env's specs, take a step, write a policy,
# gather rollouts and score the policy. Nothing is trained yet.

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

import matplotlib.pyplot as plt
import torch
from tensordict.nn import TensorDictModule, set_interaction_type

from rlkit.collectors import evaluate
from rlkit.envs import GymEnv, make_env, step_mdp
from rlkit.modules import MLP, StochasticActor

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## An env and its specs
#
# In CartPole you push a cart left or right to keep a pole upright. Each step earns 1, until the
# pole tilts by 12°, the cart leaves the track or 500 steps have passed. `GymEnv` wraps any
# Gymnasium env, and delivers its tensors on the device that you name.
#
# **Specs** say what an env sends and takes: the shape, dtype and range of each entry. They let you
# size a network before you have any data, and they let the env refuse a wrong action at once.

# %%
env = GymEnv("CartPole-v1", device=device)
print("observations:", env.observation_spec)
print("action:", env.action_spec)
print("five random actions:", env.action_spec.rand(5))
print("is 2 an action?", env.action_spec.is_in(torch.tensor(2)))

# %% [markdown]
# ## One step
#
# `reset` returns a TensorDict: a dictionary of tensors that share their leading dimensions. You
# write an `"action"` into it, and `step` adds what followed under the key `"next"`. The result is a
# **transition**, with time t at the root and time t + 1 under `"next"`. The reward is there too,
# because it follows from the action.

# %%
td = env.reset(seed=SEED)
td["action"] = torch.tensor(1, device=device)  # Push to the right.
transition = env.step(td)
for key, value in transition.items(include_nested=True, leaves_only=True):
    print(f"{key!s:26}", value.cpu())

# %% [markdown]
# A tuple is a nested key, as in `transition["next", "reward"]`. There are three flags, because an
# episode can end in two ways that a learner must not confuse:
#
# | Flag | Means | The value of the future is |
# |---|---|---|
# | `terminated` | The task ended: the pole fell | Zero |
# | `truncated` | We stopped looking: time ran out | Whatever the next state is worth |
# | `done` | Either, so the env needs a reset | |
#
# To go on, `step_mdp` makes `"next"` the new root.

# %%
td = step_mdp(transition)
assert td["observation"].equal(transition["next", "observation"])

# %% [markdown]
# ## Rollouts
#
# `rollout` is that loop. It stacks the transitions along a dimension named `"time"`, and acts at
# random unless you give it a policy. Indexing a TensorDict indexes all its tensors at once, so they
# cannot slip against each other.

# %%
random_episode = env.rollout(500)
print("batch size:", random_episode.batch_size, random_episode.names)
print("observations:", random_episode["observation"].shape)
print("the pole fell on the last step:", random_episode[-1]["next", "terminated"].item())

# %% [markdown]
# ## A policy
#
# A policy is anything that takes a TensorDict and writes an action into it. `TensorDictModule`
# makes one from a function or a network of plain tensors: you name the keys that it reads and
# writes. This one is a classic controller, which pushes the cart under the falling pole and leans
# the pole towards the middle of the track.


# %%
def balance(observation):
    position, velocity, angle, spin = observation.unbind(-1)
    return (angle + 0.3 * spin + 0.02 * position + 0.05 * velocity > 0).long()


controller = TensorDictModule(balance, in_keys=["observation"], out_keys=["action"])
controlled_episode = env.rollout(500, controller)

plt.figure(figsize=(8, 3))
for label, episode in ("random", random_episode), ("controller", controlled_episode):
    plt.plot(episode["next", "observation"][:150, 2].rad2deg().cpu(), label=label)
plt.axhspan(-12, 12, color="0.93", zorder=0, label="still upright")
plt.gca().set(xlabel="step", ylabel="the pole's angle (degrees)")
plt.legend()
plt.show()

# %% [markdown]
# A policy that can learn has a network inside. `StochasticActor` picks a distribution that fits the
# action's spec, here a categorical one over two logits. It also writes the log-probability of its
# choice. Whatever a policy writes stays in the rollout, which is how a loss finds it later.
#
# The actor samples when it is asked to, as collectors do in training. Otherwise it takes its
# likeliest action.

# %%
net = MLP(env.observation_spec["observation"].shape[-1], env.action_spec.n, [64, 64])
actor = StochasticActor(net, env.action_spec).to(device)

with torch.no_grad(), set_interaction_type("random"):
    sampled = env.rollout(5, actor)
print("actions:", sampled["action"].tolist())
print("their probabilities:", sampled["action_log_prob"].exp().cpu().numpy().round(2))

# %% [markdown]
# ## Many envs at once
#
# A network costs about as much for eight observations as for one, so training steps a batch of
# envs. Their rollout is `[envs, time]`, and the policies above work on it unchanged. With
# `break_when_any_done=False`, an env whose episode ends is reset while the others go on.

# %%
envs = make_env("CartPole-v1", num_envs=8, backend="gymnasium", seed=SEED, device=device)
data = envs.rollout(100, break_when_any_done=False).cpu()
done = data["next", "done"].squeeze(-1)

plt.figure(figsize=(8, 3))
angles = data["next", "observation"][..., 2].rad2deg()
plt.imshow(angles, aspect="auto", cmap="coolwarm", vmin=-15, vmax=15)
plt.colorbar(label="the pole's angle (degrees)")
rows, steps = done.nonzero().T
plt.scatter(steps, rows, color="black", marker="x")
plt.gca().set(xlabel="step", ylabel="env", title="Random actions. A cross ends an episode")
plt.show()

# %% [markdown]
# Look at what is stored around a cross. Under `"next"` is the true last observation, with the pole
# beyond 12°. The reset observation appears only at the root of the following step, where
# `"is_init"` marks it. So every row is a real transition, and none leads from a fallen pole to an
# upright one.

# %%
ending, following = data[:, :-1][done[:, :-1]], data[:, 1:][done[:, :-1]]
assert (ending["next", "observation"][:, 2].rad2deg().abs() > 12).all()
assert (following["observation"][:, 2].rad2deg().abs() < 3).all()
assert following["is_init"].all()
print(f"{len(ending)} episodes ended, and each kept its last observation")

# %% [markdown]
# ## Scoring a policy
#
# It is tempting to run a batch until enough episodes have finished. But the first to finish are the
# short ones, which here are the bad ones. `evaluate` gives each env a fixed share of the episodes
# instead, and returns one row for each.

# %%
returns = {}
for label, policy in ("random", None), ("untrained actor", actor), ("controller", controller):
    returns[label] = evaluate(envs, policy, episodes=8 if QUICK else 40, seed=SEED)["return"].mean()
    print(f"{label:16} {returns[label]:.1f}")

assert returns["random"] < 50
assert returns["controller"] > 475

# %% [markdown]
# The controller balances the pole for as long as the task allows. It took knowledge of the physics
# to write it. In tutorial 2, a network finds a good policy from rewards alone.
