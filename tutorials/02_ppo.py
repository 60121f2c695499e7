# %% [markdown]
# # 2. PPO from parts, with a normaliser that is saved and reloaded
#
# Proximal policy optimisation repeats three things. It acts for a while, works out which actions
# turned out better than expected, and makes those likelier, but only by a little. In rlkit each is
# one part: a `Collector`, the estimator `GAE`, and a `ClipPPOLoss` in a `Learner`. The loop that
# joins them is yours.
#
# We train a pendulum to swing up. Then we save the policy, and see why its weights alone would not
# be enough.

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


install(SOURCE, extras=["envpool>=1.2,<2"])

# %%
import os
import tempfile

import matplotlib.pyplot as plt
import torch
from torch import nn

from rlkit.collectors import Collector, evaluate
from rlkit.data import minibatches
from rlkit.envs import ClipAction, RewardSum, TransformedEnv, VecNorm, make_env
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import GAE, ClipPPOLoss
from rlkit.training import Learner, load, save

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## The env and its transforms
#
# The pendulum's motor is too weak to lift it, so it must swing back and forth first. Each of 200
# steps costs more the further it is from upright. Random torques score about −1,200, and a good
# policy about −150. PPO uses each frame only briefly and needs many, so we take EnvPool, which
# steps a whole batch of simulators in C++.
#
# Transforms change what passes between the env and the policy. Their order matters:
#
# - `ClipAction` keeps torques in range. The transition keeps the unclipped one, since that is the
#   one whose probability PPO needs.
# - `RewardSum` adds up each episode's rewards. It comes before the normaliser, to see true ones.
# - `VecNorm` standardises observations by their running mean and deviation, and scales rewards.
#   Networks learn best from numbers near 1, whatever units the simulator uses.
#
# The actor gives the mean of a Normal distribution, whose width is learned apart. Its small last
# layer makes it start with no opinion.

# %%
GAMMA = 0.95  # A swing takes some twenty steps, so there is no need to look much further.


def make_raw_env(num_envs):
    return make_env("Pendulum-v1", num_envs, backend="envpool", seed=SEED, device=device)


def make_collector(total_frames=None):
    norm = VecNorm(["observation", "reward"], gamma=GAMMA)
    env = TransformedEnv(make_raw_env(32), ClipAction(), RewardSum(), norm)
    net = MLP(3, 1, [64, 64], activation=nn.Tanh, orthogonal_gain=0.01)
    actor = StochasticActor(net, env.action_spec, "normal", log_std_init=0.0).to(device)
    return Collector(env, actor, frames_per_batch=32 * 50, total_frames=total_frames)


FRAMES = 6_400 if QUICK else 128_000
collector = make_collector(FRAMES)
actor = collector.policy

# %% [markdown]
# ## Advantages and the loss
#
# A critic V(s) predicts the discounted return from a state. The surprise of one step is
# δ = r + γ V(s′) − V(s), and `GAE` adds up the surprises that followed an action, fading by γλ a
# step. That sum is the action's **advantage**. `GAE` reads the flags itself: here every episode
# ends by a time limit, so it still counts V(s′) on the last step.
#
# `ClipPPOLoss` raises the probability of actions with a positive advantage, and lowers the others.
# Once a probability has moved by 20%, that action gives no more gradient. This is what makes it
# safe to go over one batch several times. The loss also fits the critic.
#
# A `Learner` does one update: the loss, the backward pass, clipping and the optimiser.

# %%
critic = ValueOperator(MLP(3, 1, [64, 64], activation=nn.Tanh, orthogonal_gain=1.0)).to(device)
gae = GAE(gamma=GAMMA, lmbda=0.9, value_network=critic).to(device)
loss = ClipPPOLoss(actor, critic, clip_epsilon=0.2, normalize_advantage=True, entropy_coeff=0.0)
optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3, eps=1e-5)
learner = Learner(loss, optimizer, max_grad_norm=0.5)

# %% [markdown]
# ## The loop
#
# Each batch is `[32 envs, 50 steps]`, and episodes run on from one batch into the next. Advantages
# need the steps in order, so they come first. After that the rows can be shuffled.

# %%
curve, diagnostics = [], []
for batch in collector:
    for minibatch in minibatches(gae(batch), size=320, epochs=8):
        out = learner.step(minibatch)
    optimizer.param_groups[0]["lr"] = 2e-3 * (1 - collector.frames / FRAMES)

    finished = batch["next", "episode_reward"][batch["next", "done"]]
    if len(finished):
        curve.append((collector.frames, finished.mean().item()))
    diagnostics.append((collector.frames, out["clip_fraction"].item(), out["entropy"].item()))

frames, clipped, entropy = zip(*diagnostics, strict=True)
_, axes = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
axes[0].plot(*zip(*curve, strict=True))
axes[1].plot(frames, clipped)
axes[2].plot(frames, entropy)
for axis, title in zip(axes, ["Return", "Share of actions clipped", "Entropy"], strict=True):
    axis.set(title=title, xlabel="frames")
    axis.locator_params(nbins=5)
plt.show()

# %% [markdown]
# The two plots on the right are the first to look at when PPO fails. If a third of the actions or
# more stay clipped, the updates are too large. If the entropy collapses before the return has
# risen, the policy stopped exploring too soon.
#
# ## Saving and reloading
#
# The actor has only ever seen standardised observations, so the normaliser's statistics are as much
# a part of the policy as its weights. `inference_policy()` freezes both into one module, which
# takes raw observations and gives the env's actions. That is the thing to save.
#
# To load it, build the same parts again, as another program would, and fill them in. A checkpoint
# holds only tensors and plain values, so loading one runs no code.

# %%
trained = collector.inference_policy()
reloaded = make_collector().inference_policy()  # Untrained, for now.

with tempfile.TemporaryDirectory() as folder:
    save(folder, policy=trained)
    load(folder, policy=reloaded)

for name, value in reloaded.state_dict().items():
    if name.endswith(("mean", "var", "weight", "log_std")):
        print(f"{name:30}", tuple(value.shape))

# %% [markdown]
# To resume training rather than to act, save `collector=collector, learner=learner` as well.
#
# ## Does the normaliser matter?
#
# We score three policies on the same episodes of raw observations. The last is a common mistake:
# the right weights, without the statistics. It raises no error, and just plays worse.

# %%
test_env = TransformedEnv(make_raw_env(50), ClipAction())  # Only the bare actor needs the clip.
policies = {"trained": trained, "reloaded": reloaded, "weights alone": actor}
returns = {
    label: evaluate(test_env, policy, episodes=50, seed=SEED + 1)["return"]
    for label, policy in policies.items()
}

_, axes = plt.subplots(1, 2, figsize=(12, 3), sharey=True, layout="constrained")
for axis, label in zip(axes, ["reloaded", "weights alone"], strict=True):
    test_env.set_seed(SEED + 1)
    with torch.no_grad():
        height = test_env.rollout(200, policies[label])["observation"][:12, :, 0]
    axis.plot(height.T.cpu(), color="C0", alpha=0.5)
    axis.set(title=f"{label}: return {returns[label].mean():.0f}", xlabel="step")
axes[0].set_ylabel("height of the tip (1 is upright)")
plt.show()

# %%
for label, values in returns.items():
    print(f"{label:14} {values.mean():.0f}")

assert torch.allclose(returns["reloaded"], returns["trained"])
assert QUICK or returns["reloaded"].mean() > -400

# %% [markdown]
# The reloaded policy repeats the trained one, episode for episode.
#
# `rlkit train ppo Pendulum-v1` runs this same loop with logs, checkpoints and compiled code. PPO
# throws each batch away after use. Tutorial 3 is about keeping them.
