# %% [markdown]
# # 9. Offline RL: collect, audit, train, export
#
# Often an agent may not experiment: all you have is a log of what other controllers did, some of
# them badly. Offline RL learns from such a log alone. We make one, check it, learn a policy from
# it, and export that policy to a file that runs without rlkit.
#
# So far we have built everything from parts. Here we use **recipes**, which are those same loops
# with tuned settings, logs and checkpoints. Each step is also a shell command, given beside it.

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
import csv
import os
import tempfile
from pathlib import Path

import gymnasium
import matplotlib.pyplot as plt
import torch

from rlkit.data import audit, load_dataset
from rlkit.recipes import bc, collect_dataset, dqn, iql, load_policy
from rlkit.training import export_policy

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
scratch = tempfile.TemporaryDirectory()  # Name a folder of your own to keep the results.
folder = Path(scratch.name)

# %% [markdown]
# ## Collect
#
# First we need someone to record, so we train a DQN on CartPole. `defaults` gives a recipe's
# settings for an env, with our changes, and `train` fills a run folder. These runs are too short
# for compiling to pay.
#
#     rlkit train dqn CartPole-v1 --frames 30000 --out teacher

# %%
common = {"seed": SEED, "device": device, "backend": "gymnasium", "compile": False}
common |= {"progress": False, "eval_episodes": 2 if QUICK else 20}

teacher = folder / "teacher"
frames = 1_100 if QUICK else 30_000
summary = dqn.train(dqn.defaults("CartPole-v1", frames=frames, out=str(teacher), **common))
print(f"The teacher scores {summary['eval_return']:.0f} of 500.")

# %% [markdown]
# The log has equal numbers of steps from three sources: the teacher, the same network before it was
# trained, and random actions. A dataset is one flat TensorDict of transitions in the usual layout.
# `load_dataset` also reads Minari, D4RL-style HDF5 and `.npz` files, and `from_episodes` takes
# arrays of your own.
#
#     rlkit collect teacher teacher:untrained teacher:random --deterministic \
#         --frames 30000 --out log

# %%
sources = {"teacher": teacher, "untrained": f"{teacher}:untrained", "random": f"{teacher}:random"}
frames = 900 if QUICK else 30_000
collect_dataset(sources.values(), folder / "log", frames=frames, deterministic=True, seed=SEED)
data = load_dataset(folder / "log")

_, axes = plt.subplots(1, 3, figsize=(12, 3), sharex=True, sharey=True, layout="constrained")
for number, (axis, name) in enumerate(zip(axes, sources, strict=True)):
    part = data[data["source"] == number]
    mean_return = part["next", "reward"].sum() / part["next", "done"].sum()
    angle, spin = part["observation"][:2000, 2:].numpy().T
    axis.scatter(angle, spin, c=part["action"][:2000], cmap="coolwarm", vmin=0, vmax=1, s=4)
    axis.set(title=f"{name}: return {mean_return:.0f}", xlabel="the pole's angle")
axes[0].set_ylabel("its spin. Red pushes right")
plt.show()

# %% [markdown]
# ## Audit
#
# An online agent can recover from bad data by gathering more. An offline agent cannot, and the
# common faults of a log raise no error: they only teach something false. `audit` looks for them.
#
# Our log should be clean. To see a finding, we spoil a copy as many hand-written loggers do. They
# record what a vector env returns, which at an episode's end is already the next episode's first
# observation.
#
#     rlkit audit log

# %%
assert audit(data) == []

spoiled = data.clone()
spoiled["next", "observation"][:-1] = data["observation"][1:]
findings = audit(spoiled)
for finding in findings:
    print(f"{finding.kind}: {finding.message}")

# %% [markdown]
# ## Train
#
# **Behaviour cloning** predicts the logged action. It is the first thing to try, but it copies the
# bad controllers as faithfully as the good one.
#
# Plain Q-learning uses the rewards, but has another trouble. It seeks the action with the highest
# Q, which tends to be one that the log never tried and the network happens to overrate. Online, the
# agent would try it and be corrected. Offline, the error feeds on itself.
#
# **Implicit Q-learning** never asks about an action outside the log. It takes a state's value to be
# that of the better actions logged there, and `expectile` says how much better. Then it clones the
# log, with more weight on the actions that beat that value. `temperature` says how much more.
#
# The env is used only to draw the curves and for the final score.
#
#     rlkit train iql CartPole-v1 --dataset log --out iql

# %%
common |= {"dataset": str(folder / "log"), "updates": 20 if QUICK else 2_000}
common |= {"curve_points": 1 if QUICK else 4, "curve_episodes": 2 if QUICK else 5}
values = {"expectile": 0.7, "temperature": 10.0, "gamma": 0.95, "tau": 0.05, "reward_scale": 0.1}
summaries = {
    "bc": bc.train(bc.defaults("CartPole-v1", out=str(folder / "bc"), **common)),
    "iql": iql.train(iql.defaults("CartPole-v1", out=str(folder / "iql"), **values, **common)),
}
logged = summaries["iql"]["dataset_return"]

plt.figure(figsize=(7, 3))
for name, summary in summaries.items():
    print(f"{name}: {summary['eval_return']:.0f}")
    lines = (folder / name / "metrics.csv").read_text().splitlines()
    rows = [row for row in csv.DictReader(lines) if row["eval_return"]]
    updates, returns = ([float(row[key]) for row in rows] for key in ("updates", "eval_return"))
    plt.plot(updates, returns, marker="o", label=name)
plt.axhline(logged, color="gray", linestyle="--", label="the log's mean episode")
plt.gca().set(xlabel="updates", ylabel="return")
plt.legend()
plt.show()

# %% [markdown]
# Read each curve against the dashed line. Cloning can beat the log too, since random actions cancel
# out when it takes its likeliest one. So always run it: it is the baseline that a method with
# rewards has to beat, and in runs this short the order of the two can depend on the seed.
#
# ## Export
#
# `export_policy` writes the network and its normaliser into one `torch.export` file, or into ONNX
# if the name ends in `.onnx`. It checks the file against the policy before it keeps it.
#
#     rlkit export iql

# %%
policy, config = load_policy(folder / "iql", device="cpu")
description = export_policy(policy, folder / "policy.pt2", config.make_env(1))
for port in description["inputs"] + description["outputs"]:
    print(port["name"], port["dtype"], ["batch", *port["shape"]])

# %% [markdown]
# The last cell is what you would ship. It uses only torch and Gymnasium.

# %%
exported = torch.export.load(folder / "policy.pt2").module()
game, lengths = gymnasium.make("CartPole-v1"), []
for episode in range(2 if QUICK else 10):
    observation, _ = game.reset(seed=SEED + episode)
    steps, done = 0, False
    while not done:
        action = exported(observation=torch.from_numpy(observation)[None])["action"]
        observation, _, terminated, truncated, _ = game.step(action.item())
        steps, done = steps + 1, terminated or truncated
    lengths.append(steps)

score = sum(lengths) / len(lengths)
print(f"The exported policy scores {score:.0f}. The log's episodes averaged {logged:.0f}.")

assert "reset-leak" in [finding.kind for finding in findings]
assert QUICK or score > 2 * logged

# %% [markdown]
# Two thirds of the log were useless as examples, and nobody told IQL which. The recipes `td3bc`,
# `cql`, `bear` and `plas` keep to the data in other ways, and take the same dataset flags.
