# %% [markdown]
# # 6. Your own batched env and transform
#
# If your simulator is a few equations, write it in torch, for a whole batch at once. One object
# then steps thousands of envs for little more than the price of one, on a CPU or a GPU.
#
# Our task is a river crossing. A boat must reach a dock on the far bank, and in midstream the
# current is faster than the boat. We write the env, test it, add two transforms of our own, and
# train a pilot.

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
import time

import matplotlib.pyplot as plt
import torch
from torch import nn

from rlkit.collectors import Collector, evaluate
from rlkit.data import minibatches
from rlkit.envs import (
    ClipAction,
    EnvBase,
    MapTransform,
    StepCounter,
    Transform,
    TransformedEnv,
    check_env_specs,
)
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss
from rlkit.specs import Bounded, Unbounded
from rlkit.testing import CountingEnv, check_transform
from rlkit.training import Learner

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## The env
#
# An env gives its specs, which describe one env without the batch, and two methods. Four habits
# make it **tensor-native**, which `native = True` declares, so that rlkit can compile it:
#
# 1. **Declare state with `register_state`.** `_reset` can then start every row afresh and ignore
#    its mask. rlkit keeps the new values only in the rows that ended.
# 2. **Index from the end**, as in `x[..., 0]`, so that any batch shape works.
# 3. **Use `torch.where`, never `if`**, since the answer differs from row to row.
# 4. **Draw noise from `self.rng`**, so that a seed repeats an episode.
#
# The river is 100 m wide and flows along y. The dock is at (100, 0), and a step is 4 seconds.


# %%
def current(x):
    """Metres a second: still at the banks, and fastest in the middle."""
    return 1.5 * torch.sin(torch.pi * x / 100)


class River(EnvBase):
    native = True

    def __init__(self, batch_size=(), device="cpu"):
        position, velocity = Unbounded(2), Bounded(-1.0, 1.0, 2)
        super().__init__(position, velocity, batch_size=batch_size, device=device)
        self.register_state("position", position)

    def _reset(self, mask):
        y = torch.rand(self.position[..., :1].shape, generator=self.rng, device=self.device)
        self.position = torch.cat([torch.zeros_like(y), 80 * y - 60], dim=-1)
        return {"observation": self.position}

    def _step(self, td):
        x, y = self.position.split(1, dim=-1)
        across, along = td["action"].split(1, dim=-1)
        x, y = (x + 4 * across).clamp(0, 100), y + 4 * (along + current(x))
        self.position = torch.cat([x, y], dim=-1)
        distance = torch.hypot(x - 100, y)
        docked = distance < 8
        reward = torch.where(docked, 1.0, -distance / 1000)
        return {"observation": self.position, "reward": reward, "terminated": docked}


check_env_specs(River(batch_size=(8,), device=device))

# %% [markdown]
# `check_env_specs` runs the env and compares all that comes out with the specs. Run it on every env
# that you write. Here is a classic slip that it catches: a reward of shape `[8]` in place of
# `[8, 1]`. Subtracted from a value, it would broadcast to `[8, 8]` and spoil training in silence.


# %%
class FlatReward(River):
    def _step(self, td):
        result = super()._step(td)
        return {**result, "reward": result["reward"].squeeze(-1)}


try:
    check_env_specs(FlatReward(batch_size=(8,)))
except ValueError as error:
    complaint = str(error)
print(complaint)

# %% [markdown]
# ## What a batch buys
#
# A step costs some dozens of torch calls, whatever the size of the batch. Until the arithmetic
# itself begins to count, more envs are nearly free.

# %%
sizes, rates = [1, 8, 64, 512, 4096], []
for size in sizes:
    env = River(batch_size=(size,), device=device)
    env.rollout(2)  # The first call is slower.
    start = time.perf_counter()
    frames = env.rollout(5 if QUICK else 200, break_when_any_done=False).cpu().numel()
    rates.append(frames / (time.perf_counter() - start))

plt.figure(figsize=(6, 3))
plt.loglog(sizes, rates, marker="o")
plt.gca().set(xlabel="envs in the batch", ylabel=f"frames a second, on {device}")
plt.show()

# %% [markdown]
# ## Two transforms
#
# Keep an env to the physics, and put the rest into transforms. They can be reused on other envs,
# and those that a policy depends on are saved and exported with it.
#
# For a function of one tensor, subclass `MapTransform`. Ours turns metres into numbers near 1,
# which suit a network. It writes them to a new key, so that we still have metres for plotting.
#
# For anything else, subclass `Transform` and override the hooks that you need. `Inertia` makes the
# boat answer its helm slowly. It has state, which is registered as an env's is. The pilot needs to
# know that state, so the transform also adds it to the observations, and says so in the specs.


# %%
class FromDock(MapTransform):
    def map(self, position):
        x, y = position.unbind(-1)
        return torch.stack([x - 100, y], dim=-1) / 50


class Inertia(Transform):
    native = True

    def transform_specs(self, specs):
        spec = Unbounded(specs.action["action"].shape)
        self.register_state("velocity", spec)
        return specs.replace(observation=specs.observation.set("velocity", spec))

    def on_reset(self, td, mask):
        self.velocity = torch.zeros_like(self.velocity)
        return td.set("velocity", self.velocity)

    def on_action(self, td):
        self.velocity = self.velocity.lerp(td["action"], 0.5)
        return td.set("action", self.velocity)

    def on_step(self, next_td):
        return next_td.set("velocity", self.velocity)


# %% [markdown]
# The usual bug in a transform with state is that one env's reset disturbs its neighbours.
# `check_transform` looks for it: one transform around a batch must give the same data as one inside
# each member. `CountingEnv` is a test env whose episodes end at different times.

# %%
check_transform(Inertia, lambda: CountingEnv((2, 5), action_spec=Bounded(-1.0, 1.0, 2), echo=True))

# %% [markdown]
# ## Train a pilot
#
# Observations pass through the transforms from first to last, and actions from last to first. So
# `ClipAction` sees an action before `Inertia` does. `StepCounter` adds the time limit. The rest is
# the PPO of tutorial 2, except that the networks read two keys.


# %%
def make_river(num_envs):
    river = River(batch_size=(num_envs,), device=device)
    offset = FromDock(["observation"], ["offset"])
    env = TransformedEnv(river, StepCounter(80), offset, Inertia(), ClipAction())
    env.set_seed(SEED)
    return env


env, keys = make_river(128), ["offset", "velocity"]
net = MLP(4, 2, [64, 64], activation=nn.Tanh, orthogonal_gain=0.01)
actor = StochasticActor(net, env.action_spec, "normal", in_keys=keys, log_std_init=-0.5)
critic = ValueOperator(MLP(4, 1, [64, 64], activation=nn.Tanh), in_keys=keys)
loss = ClipPPOLoss(actor, critic, normalize_advantage=True, entropy_coeff=0.0).to(device)
gae = GAE(gamma=0.98, lmbda=0.9, value_network=critic).to(device)
learner = Learner(loss, torch.optim.Adam(loss.parameters(), 2e-3), max_grad_norm=0.5)

curve = []
collector = Collector(env, actor, frames_per_batch=5_120, total_frames=10_240 if QUICK else 300_000)
for batch in collector:
    for minibatch in minibatches(gae(batch), size=640, epochs=4):
        learner.step(minibatch)
    finished = batch["next", "step_count"][batch["next", "done"]]
    if len(finished):
        curve.append((collector.frames, finished.float().mean().item()))

# %% [markdown]
# For comparison, here is the obvious plan, which is to head straight for the dock.


# %%
def head_for_dock(td):
    return td.set("action", -td["offset"] / td["offset"].abs().amax(-1, keepdim=True))


pilots = {"head for the dock": head_for_dock, "learned": actor}
_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(*zip(*curve, strict=True))
left.set(title="Training episodes", xlabel="frames", ylabel="steps, of at most 80")

x, y = torch.meshgrid(torch.linspace(0, 100, 11), torch.linspace(-70, 70, 8), indexing="xy")
right.quiver(x, y, 0 * x, current(x), color="0.8")
for color, (label, pilot) in zip(["C1", "C0"], pilots.items(), strict=True):
    with torch.no_grad():
        trips = make_river(6).rollout(80, pilot, break_when_any_done=False).cpu()
    for trip in trips:
        first = trip["next", "done"].flatten().cumsum(0) == 0
        (line,) = right.plot(*trip["observation"][first].T, color=color)
    line.set_label(label)
right.add_patch(plt.Circle((100, 0), 8, color="C2"))
right.set(title="Crossings", xlabel="metres", aspect="equal")
right.legend()
plt.show()

# %%
lengths = {}
for label, pilot in pilots.items():
    lengths[label] = evaluate(make_river(200), pilot, episodes=200, seed=SEED + 1)["length"].float()
    docked = (lengths[label] < 80).float().mean()
    print(f"{label:18} docks {docked:.0%} of the time, in {lengths[label].mean():.1f} steps")

assert QUICK or (lengths["learned"] < 80).float().mean() > 0.9
assert QUICK or lengths["learned"].mean() < lengths["head for the dock"].mean()

# %% [markdown]
# The learned pilot allows for the current before it has been carried off, and arrives sooner.
#
# For a longer run, pass `compile=True` to the `Collector`. Since we kept the four habits, the
# river, its resets, the transforms and the policy then become one graph.
