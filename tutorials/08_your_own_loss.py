# %% [markdown]
# # 8. Your own loss: DDPG from scratch, compiled by the `Learner`
#
# A new algorithm is usually a new loss and nothing else. In rlkit a loss is an `nn.Module` with a
# short contract:
#
# - It takes a batch of transitions, and leaves that batch alone.
# - It returns a TensorDict. The entries whose names start with `loss` are summed and minimised.
# - One backward pass on that sum gives each network the gradient that it should have.
#
# Keep it, and buffers, target updates, checkpoints and compiling all work with your loss. We write
# the deep deterministic policy gradient from plain networks, test it, compile it and train it.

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
import copy
import os

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.func import functional_call

from rlkit.collectors import Collector, evaluate
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import RescaleAction, RewardSum, TransformedEnv, make_env
from rlkit.modules import MLP, AdditiveGaussianModule, ValueOperator
from rlkit.objectives import DDPGLoss, LossModule, SoftUpdate
from rlkit.training import Learner

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## The loss
#
# DQN takes the best of a few actions. With continuous actions there are too many to try, so DDPG
# trains an actor μ to find the best one, by climbing the critic's slope:
#
# $$L_Q = \big(Q(s, a) - r - \gamma\, Q'(s', \mu'(s'))\big)^2 \qquad L_\mu = -Q(s, \mu(s))$$
#
# Q′ and μ′ are slowly moving copies. Three details decide whether it works:
#
# 1. **Only `terminated` stops the bootstrap.** With `done`, every time limit would look like the
#    end of the world.
# 2. **The actor's term must not train the critic**, or the critic would learn to praise everything.
#    The gradient has to pass through the critic to the action, so `no_grad` will not do. We call
#    the critic with detached weights.
# 3. **An n-step sample brings its own discount**, which replaces γ.
#
# `LossModule` adds one thing that we need: `target_pairs` tells a `SoftUpdate` what to move.


# %%
class MyDDPG(LossModule):
    def __init__(self, actor, critic, gamma):
        super().__init__()
        self.actor, self.critic, self.gamma = actor, critic, gamma
        self.target_actor = copy.deepcopy(actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(critic).requires_grad_(False)

    def target_pairs(self):
        return [(self.actor, self.target_actor), (self.critic, self.target_critic)]

    def forward(self, batch):
        state, after = batch["observation"], batch["next"]
        with torch.no_grad():
            future = self.target_critic(
                after["observation"], self.target_actor(after["observation"])
            )
            discount = after.get("discount", self.gamma) * ~after["terminated"]
            target = after["reward"] + discount * future
        error = self.critic(state, batch["action"]) - target

        frozen = {name: weight.detach() for name, weight in self.critic.named_parameters()}
        value = functional_call(self.critic, frozen, (state, self.actor(state)))
        return TensorDict(
            loss_value=error.square().mean(), loss_actor=-value.mean(), q=value.mean().detach()
        )


GAMMA = 0.98
actor = nn.Sequential(MLP(3, 1, [64, 64]), nn.Tanh())
critic = MLP(3 + 1, 1, [64, 64])  # An MLP joins its inputs.
loss = MyDDPG(actor, critic, GAMMA).to(device)

# %% [markdown]
# ## Test it before you train it
#
# A wrong loss often still learns, only worse, so a rising curve proves little. Tests that take a
# second prove more. We need some data. `RescaleAction` lets the actor's tanh span the pendulum's
# torques.

# %%
pendulums = make_env("Pendulum-v1", 16, backend="gymnasium", seed=SEED, device=device)
env = TransformedEnv(pendulums, RewardSum(), RescaleAction(-1.0, 1.0))

KEYS = ["observation", "action", "is_init"]
KEYS += [("next", key) for key in ("observation", "reward", "terminated", "done")]
buffer = ReplayBuffer(
    LazyTensorStorage(50_000), batch_size=128, n_step=3, gamma=GAMMA, device=device
)
buffer.extend(env.rollout(64, break_when_any_done=False).select(*KEYS))

sample = buffer.sample()
sample["next", "terminated"][::4] = True  # A pendulum never terminates, but the test should.

# %% [markdown]
# First, does each term reach its own network and no other? Second, does it agree with an
# implementation written apart, here rlkit's?


# %%
def reaches(term, network):
    gradients = torch.autograd.grad(loss(sample)[term], [*network.parameters()], allow_unused=True)
    return any(gradient is not None for gradient in gradients)


assert reaches("loss_actor", actor)
assert reaches("loss_value", critic)
assert not reaches("loss_actor", critic)
assert not reaches("loss_value", actor)

policy = TensorDictModule(actor, in_keys=["observation"], out_keys=["action"])
reference = DDPGLoss(policy, ValueOperator(critic, in_keys=["observation", "action"]), gamma=GAMMA)
for term in "loss_value", "loss_actor":
    ours, theirs = loss(sample)[term], reference(sample)[term]
    print(f"{term}: {ours.item():.5f} and {theirs.item():.5f}")
    assert torch.allclose(ours, theirs, atol=1e-5)

# %% [markdown]
# ## What can be compiled
#
# The `Learner` compiles by running your `forward` once and recording the tensor operations. So the
# one rule is that Python must not look at a tensor's value: no `if` on a tensor, no `.item()` and
# no `x[mask]`. A recording would keep whichever branch it happened to see.
#
# rlkit notices if you break the rule. `compile=True` then warns and runs eagerly, and
# `compile="strict"` raises. Here is a variant that breaks it. `clamp` or `torch.where` would say
# the same thing in tensor operations.


# %%
class Branching(MyDDPG):
    def forward(self, batch):
        out = super().forward(batch)
        if out["loss_value"] > 100:
            out["loss_value"] = out["loss_value"] / 10
        return out


def make_learner(loss, compile):
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    return Learner(loss, optimizer, target_updater=SoftUpdate(loss, tau=0.02), compile=compile)


try:
    make_learner(Branching(actor, critic, GAMMA), compile="strict").step(sample)
except RuntimeError as error:
    complaint = str(error)
print(complaint)

# %% [markdown]
# ## Train
#
# Our loss keeps the rule, so its forward pass, backward pass, Adam and the target update become one
# graph. The first update compiles it, which takes a few seconds. A deterministic actor
# does not explore, so a module after it adds noise while collecting.

# %%
FRAMES = 3_200 if QUICK else 16_000
learner = make_learner(loss, compile=True)
noisy = TensorDictSequential(policy, AdditiveGaussianModule(env.action_spec, sigma_init=0.2))
collector = Collector(env, noisy.to(device), frames_per_batch=64, total_frames=FRAMES)

curve = []
for batch in collector:
    buffer.extend(batch.select(*KEYS))
    for _ in range(1 if QUICK else 32):
        learner.step(buffer.sample())
    learner.optimizer.param_groups[0]["lr"] = 3e-3 * (1 - collector.frames / FRAMES)
    finished = batch["next", "episode_reward"][batch["next", "done"]]
    if len(finished):
        curve.append((collector.frames, finished.mean().item()))
print(
    f"{learner.updates} updates. Compiled: {learner.compiled}, in {learner.compile_seconds:.0f} s"
)

# %% [markdown]
# The pendulum's state is only an angle and a speed, so we can draw all that the networks know. The
# critic has a ridge, along which the pendulum has just the energy to coast to the top. The actor
# pushes with full force towards that ridge from both sides.

# %%
angle, speed = torch.meshgrid(
    torch.linspace(-torch.pi, torch.pi, 81), torch.linspace(-8, 8, 81), indexing="xy"
)
states = torch.stack([angle.cos(), angle.sin(), speed], dim=-1).to(device)
with torch.no_grad():
    maps = {"Q(s, μ(s))": critic(states, actor(states)), "μ(s)": actor(states)}

_, (left, *others) = plt.subplots(1, 3, figsize=(13, 3.3), layout="constrained")
left.plot(*zip(*curve, strict=True), marker="o")
left.set(title="Training episodes", xlabel="frames", ylabel="return")
for axis, (title, values), colors in zip(others, maps.items(), ["viridis", "RdBu"], strict=True):
    plt.colorbar(axis.pcolormesh(angle, speed, values.squeeze(-1).cpu(), cmap=colors))
    axis.set(title=title, xlabel="angle from upright", ylabel="speed")
plt.show()

# %%
score = evaluate(env, policy, episodes=16 if QUICK else 64, seed=SEED + 1)["return"].mean()
print(f"Return {score:.0f}, where random actions get about -1200.")

assert QUICK or score > -300

# %% [markdown]
# To go further, give the loss a second critic and take the lower of the two targets. That is the
# first of the three changes that turn DDPG into TD3.
