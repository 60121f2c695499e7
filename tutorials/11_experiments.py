# %% [markdown]
# # 11. Is my change better? Copy a recipe, sweep it and compare
#
# PPO clips its probability ratio, so that many passes over one batch cannot carry the policy far
# from the one that gathered it. Does that matter? We copy the recipe, take the clipping out of its
# loss, train both versions on two tasks with several seeds, and let the statistics answer.
#
# The same steps serve for any change of yours. Each is also a shell command, given beside it.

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

from rlkit.cli import main
from rlkit.experiments import compare, sweep

QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
scratch = tempfile.TemporaryDirectory()  # Name a folder of your own to keep the results.
folder = Path(scratch.name)

# %% [markdown]
# ## Copy
#
# A recipe is one file: its settings, the networks and the training loop.
#
#     rlkit new unclipped --from ppo

# %%
recipe = folder / "unclipped.py"
main(["new", str(recipe), "--from", "ppo"])
source = recipe.read_text("utf-8")
print(source[source.index("def train") :])

# %% [markdown]
# ## Change the loss
#
# You would do this in an editor. We add a loss whose objective is the plain ratio times the
# advantage, and let `train` use it. It inherits the critic's loss and the entropy bonus.

# %%
LOSS = '''
class UnclippedLoss(ClipPPOLoss):
    """PPO's objective without the clipping."""

    def objective(self, rows, policy, advantage):
        ratio = policy.log_ratio().exp()
        return {"loss_objective": -rows.mean(ratio * advantage)}

'''
source = source.replace("= ClipPPOLoss(", "= UnclippedLoss(")
recipe.write_text(source.replace("\ndef train(", f"{LOSS}\ndef train("), "utf-8")

# %% [markdown]
# ## Sweep
#
# Two seeds of one algorithm often differ more than two algorithms do, so each version gets five on
# each task. Both get the same settings and the same number of frames. The sweep keeps every core
# busy, and if you interrupt it, running the cell again goes on where it stopped.
#
#     rlkit sweep ppo,unclipped.py CartPole-v1,Acrobot-v1 --seeds 0 1 2 3 4 --out runs \
#         --frames 20000 --num-envs 8 --steps 64 --epochs 20 --lr 3e-3 --eval-episodes 10

# %%
settings = {"frames": 20_000, "num_envs": 8, "steps": 64, "epochs": 20, "lr": 3e-3}
settings |= {"eval_episodes": 10}
if QUICK:
    settings |= {"frames": 512, "epochs": 2, "max_episode_steps": 20, "eval_episodes": 1}
    settings |= {"backend": "gymnasium", "compile": False, "check": False}

tasks, seeds = ["CartPole-v1", "Acrobot-v1"], range(1 if QUICK else 5)
outcomes = sweep(["ppo", recipe], tasks, seeds=seeds, out=folder / "runs", **settings)

# %% [markdown]
# ## Compare
#
# `compare` groups the runs by their code and settings. For each version it gives the interquartile
# mean (IQM), which is the mean of the middle half of the scores and so ignores a lucky or an
# unlucky seed. It also gives the probability that a run of ours scores above a run of the baseline.
#
#     rlkit compare runs

# %%
comparison = compare(folder / "runs")
print(comparison)

# %%
comparison.save(folder)
plt.figure(figsize=(14, 8))
plt.imshow(plt.imread(folder / "compare.png"))
plt.axis("off")
plt.show()

# %% [markdown]
# Read the intervals before the means. If the interval of the probability holds 0.5, these runs do
# not tell the two apart. Five seeds are the fewest for which `compare` gives a verdict at all. To
# add more, raise their number and run the sweep again: it trains only the new ones.

# %%
ours = comparison["overall", "unclipped.py"]
print(f"Without clipping, a run beats one of PPO with probability {ours.improvement.value:.2f}.")

assert [outcome.error for outcome in outcomes] == [None] * 4 * len(seeds)
assert QUICK or ours.improvement.value < 0.5

# %% [markdown]
# The answer holds for these settings: with one pass over each batch there would be little to clip.
# `grid={"epochs": [1, 5, 20]}` in place of the fixed `epochs` would show where clipping begins to
# pay. If you edit the recipe again, its next runs form a new group, beside the earlier ones.
