# %% [markdown]
# # 3. Replay buffers: storages, priorities, slices and frames stored once
#
# Off-policy methods keep their experience and learn from it many times. That saves frames, and it
# mixes moments from many episodes into one batch, where neighbouring steps would be nearly alike.
#
# A `ReplayBuffer` is two independent choices. A **storage** decides where the rows live, and a
# **sampler** decides which ones you get. We go through both, and end by shrinking a buffer of
# images to about a seventh of its size, without changing a bit of what it returns.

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
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from rlkit.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
)
from rlkit.envs import CatFrames, MapTransform, StepCounter, TransformedEnv, make_env
from rlkit.training import save

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)

# %% [markdown]
# ## Storages
#
# Our data is 250 random steps of four CartPoles. A `StepCounter` numbers the steps of each episode,
# so that we can see later where a row came from.
#
# `LazyTensorStorage` keeps one tensor for each key. It is lazy in that the first write tells it the
# keys and shapes, so there is nothing to declare. When it is full, the oldest rows go first. The
# rows stay on the CPU, where memory is plentiful, and `device` says where samples arrive.

# %%
env = TransformedEnv(make_env("CartPole-v1", 4, backend="gymnasium", seed=SEED), StepCounter())
data = env.rollout(250, break_when_any_done=False)

buffer = ReplayBuffer(LazyTensorStorage(600), batch_size=32, device=device)
buffer.extend(data)
sample = buffer.sample()
print(f"wrote {data.numel()} rows and kept {len(buffer)}")
print("a sample:", sample.batch_size, "on", sample["observation"].device)
print("from the slots", sample["index"][:8].tolist(), "...")

# %% [markdown]
# `LazyMemmapStorage` keeps the same tensors in files, for buffers that are larger than memory.
# Nothing else changes: with equal seeds, the two give equal samples.

# %%
samples = []
for storage in LazyTensorStorage(1000), LazyMemmapStorage(1000):
    with ReplayBuffer(storage, batch_size=32, seed=SEED) as buffer:
        buffer.extend(data)
        samples.append(buffer.sample())
assert (samples[0] == samples[1]).all()

# %% [markdown]
# ## Priorities
#
# The rows that teach the most are often rare. Here they are the few in which the pole falls, for no
# other row shows that anything can go wrong. A `PrioritizedSampler` draws a row in proportion to
# its priority to the power α. In training, the priority is the row's latest error, which every
# off-policy loss reports:
#
#     buffer.update_priority(sample["index"], out["td_error"])
#
# We set priorities by hand, 20 for a fall and 1 for the rest.
#
# Drawing falls more often has a price: a critic would conclude that poles fall more often than they
# do. So each row comes with a `"priority_weight"`, which losses multiply its error by. With β = 1
# the weights undo the bias completely, and with β = 0 not at all.

# %%
buffer = ReplayBuffer(LazyTensorStorage(1000), PrioritizedSampler(alpha=1.0, beta=1.0))
slots = buffer.extend(data)
fell = data["next", "terminated"].squeeze(-1)
buffer.update_priority(slots, torch.where(fell, 20.0, 1.0))

sample = buffer.sample(50_000)
drawn, weight = sample["next", "terminated"].squeeze(-1).float(), sample["priority_weight"]
falls = {
    "in the data": fell.float().mean().item(),
    "in samples": drawn.mean().item(),
    "in samples, weighted": ((weight * drawn).sum() / weight.sum()).item(),
}

_, (left, right) = plt.subplots(1, 2, figsize=(11, 3), layout="constrained")
counts = sample["index"].bincount(minlength=1000)[slots[0]]
left.bar(range(250), counts.tolist(), width=1, color=["C3" if end else "C0" for end in fell[0]])
left.set(title="Draws of the first env's rows. Falls are red", xlabel="step")
right.bar_label(right.bar(list(falls), list(falls.values())), fmt="%.3f")
right.set(title="The share of rows that are falls", ylim=(0, 0.6))
plt.show()

assert falls["in samples"] > 5 * falls["in the data"]
assert abs(falls["in samples, weighted"] - falls["in the data"]) < 0.005

# %% [markdown]
# ## Slices
#
# A recurrent network or a planner learns from runs of steps. A run must not cross from one episode
# into the next, from one env into another, or from the newest row into the oldest. The buffer
# tracks all three, also across writes, and a `SliceSampler` draws only runs that are whole. The
# batch size still counts steps, so 96 steps come as `[8 slices, 12 steps]`.

# %%
buffer = ReplayBuffer(LazyTensorStorage(600), SliceSampler(slice_len=12), batch_size=96)
for part in data.split(10, dim=1):  # As a collector would deliver it.
    buffer.extend(part)
slices = buffer.sample()
step_counts = slices["step_count"].squeeze(-1)

plt.figure(figsize=(7, 3))
plt.imshow(step_counts, cmap="Blues", aspect="auto", vmax=2 * step_counts.max())
for row, numbers in enumerate(step_counts.tolist()):
    for column, number in enumerate(numbers):
        plt.text(column, row, number, ha="center", va="center")
plt.gca().set(xlabel="time", ylabel="slice", title="Each step's number within its episode")
plt.show()

assert slices["observation"][:, 1:].equal(slices["next", "observation"][:, :-1])

# %% [markdown]
# The same bookkeeping gives **n-step targets**, which carry news of a reward back several steps in
# one update. With `n_step=3`, a row's `"next"` is three steps later, its reward is the discounted
# sum of the three, and `("next", "discount")` tells the loss what to multiply the next value by.
# Near an episode's end there are fewer steps to take.

# %%
buffer = ReplayBuffer(LazyTensorStorage(1000), n_step=3, gamma=0.9)
buffer.extend(data)
sample = buffer.sample(1000)
taken = sample["next", "step_count"] - sample["step_count"]
for steps in taken.unique():
    reward, discount = (sample["next", key][taken == steps][0] for key in ("reward", "discount"))
    print(f"{steps} steps: reward {reward:.2f}, discount {discount:.3f}")

# %% [markdown]
# ## Frames stored once
#
# One image does not show motion, so agents that learn from pixels see a stack of the last four. A
# transition holds two such stacks, and seven of its eight frames were already in the transition
# before. For a million Atari transitions that is 56 GB in place of 7.
#
# To have some images, we paint the tip of a pendulum with a small transform, and stack them with
# `CatFrames`.


# %%
class Paint(MapTransform):
    def map(self, observation):
        up, across = observation[..., 0, None, None], observation[..., 1, None, None]
        grid = torch.linspace(-1.3, 1.3, 64, device=observation.device)
        distance = (grid - across).square() + (grid[:, None] + up).square()
        return (255 * (-30 * distance).exp()).to(torch.uint8).unsqueeze(-3)


pendulums = make_env("Pendulum-v1", 4, backend="gymnasium", seed=SEED, max_episode_steps=50)
env = TransformedEnv(pendulums, Paint(["observation"], ["pixels"]), CatFrames(4, dim=-3))
video = env.rollout(60 if QUICK else 250, break_when_any_done=False)

fastest = video.flatten()[video["observation"][..., 2].abs().argmax()]
_, axes = plt.subplots(2, 1, figsize=(7, 4), layout="constrained")
for axis, key in zip(axes, ["pixels", ("next", "pixels")], strict=True):
    axis.imshow(torch.cat(list(fastest[key]), dim=1), cmap="gray")
    axis.set(title=f"{key}: three frames are in both stacks", xticks=[], yticks=[])
    axis.vlines([64, 128, 192], 0, 63, color="white")
plt.show()

# %% [markdown]
# `store_once` names the keys whose frames should be shared. The buffer shares a frame only if its
# bytes are equal to one that it has, so resets and last observations come out right with no help
# from you. We fill a buffer of each kind, compare their samples, and weigh their checkpoints.

# %%
kilobytes, samples = {}, {}
for label, keys in ("plain", []), ("stored once", ["pixels"]):
    buffer = ReplayBuffer(
        LazyTensorStorage(video.numel()), batch_size=256, store_once=keys, seed=SEED, device=device
    )
    buffer.extend(video)
    samples[label] = buffer.sample()
    with tempfile.TemporaryDirectory() as folder:
        save(folder, buffer=buffer)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    kilobytes[label] = size / len(buffer) / 1000
    print(f"{label:12} {kilobytes[label]:.1f} kB a transition")

assert (samples["plain"] == samples["stored once"]).all()
assert kilobytes["plain"] > 6 * kilobytes["stored once"]

# %% [markdown]
# The samples are the same, bit for bit. All of these options combine: a buffer on disk can store
# frames once and give prioritized n-step slices. Tutorial 4 puts buffers to work.
