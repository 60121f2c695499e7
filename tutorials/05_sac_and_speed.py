# %% [markdown]
# # 5. SAC, and making it fast: profiling, compiling and CUDA graphs
#
# Soft actor-critic learns continuous control from few frames, because it makes many updates for
# each of them. So the time goes into updates, and with networks as small as RL's, an update is
# mostly not arithmetic. We measure where the time does go, remove most of it with `compile=True`,
# and check that the result is still the same algorithm.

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
from collections import Counter
from contextlib import contextmanager

import matplotlib.pyplot as plt
import torch
from torch.profiler import ProfilerActivity, profile

from rlkit.collectors import Collector, evaluate
from rlkit.data import LazyTensorStorage, ReplayBuffer
from rlkit.envs import RewardSum, TransformedEnv, make_env
from rlkit.modules import MLP, StochasticActor, ValueOperator
from rlkit.objectives import SACLoss, SoftUpdate
from rlkit.training import Learner

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## SAC
#
# SAC maximises reward plus α times the policy's entropy, so it keeps exploring wherever that costs
# little. `SACLoss` has three terms:
#
# - **The critics** learn Q(s, a) ← r + γ (min Q′(s′, a′) − α log π(a′ | s′)). Q′ are copies that
#   `SoftUpdate` drags slowly behind. There are two, and the lower counts, because an actor seeks
#   out whatever a critic overrates.
# - **The actor** maximises min Q(s, a) − α log π(a | s) over its own samples.
# - **The temperature** α adapts, to hold the entropy at a target.
#
# Each term reaches only its own networks, so one backward pass and one optimiser serve all three.

# %%
GAMMA, LR = 0.98, 3e-3
env = TransformedEnv(
    make_env("Pendulum-v1", 16, backend="gymnasium", seed=SEED, device=device), RewardSum()
)


def make_learner(**options):
    torch.manual_seed(SEED)  # Every learner starts from the same weights.
    actor = StochasticActor(MLP(3, 2, [64, 64]), env.action_spec)
    critics = [
        ValueOperator(MLP(3 + 1, 1, [64, 64]), in_keys=["observation", "action"]) for _ in range(2)
    ]
    loss = SACLoss(actor, critics, gamma=GAMMA).to(device)
    optimizer = torch.optim.Adam(loss.parameters(), LR)
    return actor, Learner(loss, optimizer, target_updater=SoftUpdate(loss, tau=0.02), **options)


# %% [markdown]
# A compiled update is made for one set of keys and shapes. We store only the keys that the loss
# reads, so that these first random steps look like the policy's later ones.

# %%
KEYS = ["observation", "action", "is_init"]
KEYS += [("next", key) for key in ("observation", "reward", "terminated", "done")]

buffer = ReplayBuffer(
    LazyTensorStorage(50_000), batch_size=128, n_step=3, gamma=GAMMA, device=device, seed=SEED
)
buffer.extend(env.rollout(64, break_when_any_done=False).select(*KEYS))
sample = buffer.sample()

# %% [markdown]
# ## Measure first
#
# Torch's profiler lists every operation of one update. A GPU works behind Python's back, so our
# clock waits for it before it reads the time.


# %%
def clock():
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(learner):
    """The median time of an update, which a few slow ones do not disturb."""
    times = []
    for _ in range(3 if QUICK else 100):
        start = clock()
        learner.step(sample)
        times.append(clock() - start)
    return 1000 * torch.tensor(times).median().item()


_, eager = make_learner()
eager_losses = torch.stack([eager.step(sample)["loss_qvalue"] for _ in range(5)])

with profile(activities=[ProfilerActivity.CPU]) as profiler:
    eager.step(sample)
calls = Counter(event.name for event in profiler.events() if event.name.startswith("aten::"))
products = calls["aten::mm"] + calls["aten::addmm"]
times = {"eager": milliseconds(eager)}
print(f"An update takes {times['eager']:.2f} ms.")
print(f"It calls {calls.total()} operators, of which {products} are matrix products.")

# %% [markdown]
# Nearly all of those calls handle a few hundred numbers. Each spends longer in Python, in autograd
# and in allocating its result than in computing it. A faster processor for the arithmetic would not
# help, and a GPU alone tends to make it slower. What helps is to make fewer calls.
#
# ## Compile
#
# With `compile=True`, the `Learner` records the loss, the backward pass, Adam and the target update
# as one graph, and turns that into one function of machine code. Small operations are fused, and
# Python is gone from between them.
#
# Speed is worthless if the maths has changed. rlkit checks each new graph against eager code, and
# both draw the same random numbers. So from equal seeds, the two learners should agree.

# %%
actor, compiled = make_learner(compile=True)
compiled_losses = torch.stack([compiled.step(sample)["loss_qvalue"] for _ in range(5)])
print(f"compiled: {compiled.compiled}, in {compiled.compile_seconds:.0f} s")
print("eager:   ", eager_losses.cpu())
print("compiled:", compiled_losses.cpu())
assert torch.allclose(eager_losses, compiled_losses, rtol=1e-2)

times["compiled"] = milliseconds(compiled)

# %% [markdown]
# ## CUDA graphs
#
# On a GPU, compiled code still launches its kernels one at a time, and a launch takes longer than a
# kernel this small. A CUDA graph records the launches once and replays them all with one call. It
# needs inputs at fixed addresses, fresh noise for each replay and no reading of values by Python.
# The `Learner` sees to that, and captures every compiled update on a GPU unless you pass
# `cudagraph=False`. If you have a GPU, this cell shows what the capture is worth.

# %%
if device == "cuda":
    times["compiled, without a CUDA graph"] = milliseconds(
        make_learner(compile=True, cudagraph=False)[1]
    )

plt.figure(figsize=(8, 2))
plt.bar_label(plt.barh(list(times), list(times.values())), fmt=" %.2f")
plt.gca().set(xlabel=f"milliseconds an update, on {device}")
plt.margins(x=0.1)
plt.show()

saved = (times["eager"] - times["compiled"]) / 1000
if compiled.compiled and saved > 0:
    print(f"Compiling pays for itself after {compiled.compile_seconds / saved:.0f} updates.")

# %% [markdown]
# A real run has hundreds of thousands of updates.
#
# ## Train, and see where the time goes now
#
# We go on with the compiled learner. Changing the learning rate costs nothing, nor does changing
# the value of any tensor. A new batch shape would compile again. `replay` draws many samples and
# updates on each, and on a CPU that loop is inside the compiled program too.

# %%
FRAMES = 3_200 if QUICK else 16_000
UPDATES = 1 if QUICK else 32  # For each batch of 64 frames.
collector = Collector(env, actor, frames_per_batch=64, total_frames=FRAMES)
seconds, curve = Counter(), []


@contextmanager
def timed(part):
    start = clock()
    yield
    seconds[part] += clock() - start


with timed("all"):
    for batch in collector:
        with timed("buffer"):
            buffer.extend(batch.select(*KEYS))
        with timed("updates"):
            compiled.replay(buffer, UPDATES)
        compiled.optimizer.param_groups[0]["lr"] = LR * (1 - collector.frames / FRAMES)

        finished = batch["next", "episode_reward"][batch["next", "done"]]
        if len(finished):
            curve.append((collector.frames, finished.mean().item()))
seconds["collecting"] = seconds.pop("all") - seconds.total()

_, (left, right) = plt.subplots(1, 2, figsize=(11, 3), layout="constrained")
left.plot(*zip(*curve, strict=True), marker="o")
left.set(title="Training episodes", xlabel="frames", ylabel="return")
right.bar(list(seconds), list(seconds.values()))
right.axhline(
    compiled.updates * times["eager"] / 1000, color="C3", label="eager updates, estimated"
)
right.set(title="Where the time went", ylabel="seconds")
right.legend()
plt.show()

# %% [markdown]
# Always speed up the tallest bar. If it is collecting, step more envs at once, take EnvPool, or
# give the `Collector` its own `compile=True`. `rlkit train sac Pendulum-v1 --profile` compiles both
# and prints such a breakdown for any recipe.

# %%
score = evaluate(env, actor, episodes=16 if QUICK else 64, seed=SEED + 1)["return"].mean()
print(f"Return {score:.0f}, where random actions get about -1200.")
print(f"Compiled updates ran at {times['eager'] / times['compiled']:.1f} times the eager speed.")

assert QUICK or score > -250
