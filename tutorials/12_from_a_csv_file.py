# %% [markdown]
# # 12. From a CSV file to an exported policy
#
# You have a spreadsheet of what a controller did and what that earned, and no simulator. We turn it
# into a dataset, learn a better controller, estimate how much better it is, and export it. Each
# step is also a shell command, given beside it.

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

import matplotlib.pyplot as plt
import numpy as np
import torch

from rlkit.data import episode_returns, load_table, save_dataset
from rlkit.recipes import bc, iql, load_policy
from rlkit.training import estimate_return, export_policy

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
scratch = tempfile.TemporaryDirectory()  # Name a folder of your own to keep the results.
folder = Path(scratch.name)

# %% [markdown]
# ## The log
#
# A pump fills a tank from which customers draw. Each hour pays best at a level of 50, but the
# operators aim at 40, and not steadily. Their unsteadiness is what makes learning possible: a log
# in which the same state always gets the same action says nothing about any other.
#
# With a log of your own, skip this cell. We use the tank again only at the very end, as a check.

# %%
rng = np.random.default_rng(SEED)
DAYS, HOURS = 20 if QUICK else 200, 24


def run_tank(controller, days):
    """The columns of so many days, each as [day, hour]."""
    level, hours = rng.uniform(20, 80, days), []
    for _ in range(HOURS):
        demand = rng.uniform(0, 10, days)
        flow = np.clip(controller(level, demand), 0, 20)
        after = level + flow - demand
        hours.append([level, demand, flow, 10 - abs(after - 50)])
        level = after
    return dict(zip(["level", "demand", "flow", "profit"], np.stack(hours, -1), strict=True))


def operators(level, demand):
    return demand + 0.3 * (40 - level) + rng.normal(0, 3, len(level))


columns = {"day": np.arange(DAYS).repeat(HOURS), **run_tank(operators, DAYS)}
with open(folder / "log.csv", "w", newline="") as file:
    rows = zip(*(column.ravel().round(2) for column in columns.values()), strict=True)
    csv.writer(file).writerows([columns, *rows])
print(*(folder / "log.csv").read_text().splitlines()[:4], sep="\n")

# %% [markdown]
# ## Convert
#
# Say which columns the controller saw, which it set, and which to maximise. The file cannot tell
# why a day ends, so we say that too: `"terminated"` if nothing after it counts, and `"truncated"`
# if only the recording stopped.
#
#     rlkit convert log.csv --observation level demand --action flow --reward profit \
#         --episode day --episode-end terminated --out data

# %%
data = load_table(
    folder / "log.csv",
    observation=["level", "demand"],
    action=["flow"],
    reward="profit",
    episode="day",
    episode_end="terminated",
)
save_dataset(data, folder / "data")
print(f"{len(data):,} steps. A day earned {episode_returns(data).mean():.0f} on average.")

# %% [markdown]
# ## Train and judge
#
# No env is named. The bounds of the flow and the sizes of the networks come from the data, and its
# units do not matter. Behaviour cloning copies the operators, and is the baseline. IQL prefers the
# logged actions that turned out well.
#
# Each run ends with **fitted Q evaluation**: critics learn from the log what this policy would go
# on to earn, and are checked on days that they have not seen. The estimate and the logged return
# are discounted alike, so they can be compared.
#
#     rlkit train iql --dataset data --out iql

# %%
common = {"dataset": str(folder / "data"), "seed": SEED, "progress": False}
if QUICK:
    common |= {"updates": 10, "estimate_updates": 10, "compile": False}
results = {
    "bc": bc.train(bc.defaults(out=str(folder / "bc"), **common)),
    "iql": iql.train(iql.defaults(out=str(folder / "iql"), **common)),
}

# %% [markdown]
# `estimate_return` judges any function in the same way. Here is a rule that nobody has tried: pump
# at full power. The log cannot know what that does, and the estimate says so.

# %%
results["full power"] = estimate_return(
    lambda td: td.set("action", torch.full((len(td), 1), 20.0)),
    data,
    updates=10 if QUICK else None,
    compile=not QUICK,
)

plt.figure(figsize=(7, 2.5), layout="constrained")
for name, result in results.items():
    low, value, high = (result[f"estimated_return{end}"] for end in ("_low", "", "_high"))
    print(f"{name}: {value:.0f}, from {low:.0f} to {high:.0f}.", *result["estimate_doubts"])
    color = "C0" if result["estimate_trusted"] else "C3"
    plt.errorbar(value, name, xerr=[[value - low], [high - value]], fmt="o", color=color)
logged = results["iql"]["logged_return"]
plt.axvline(logged, color="gray", linestyle="--", label="the log")
plt.xlabel("estimated return of a day. Red cannot be trusted")
plt.legend()
plt.show()

# %% [markdown]
# ## Use and export
#
# `predict` takes a row by the names of its columns. The exported file runs without rlkit, and takes
# a batch of rows in the order that we gave. A name that ends in `.onnx` gives ONNX.
#
#     rlkit export iql --format onnx

# %%
policy, config = load_policy(folder / "iql")
print("At a level of 45 and a demand of 3, pump", policy.predict({"level": 45, "demand": 3}))

description = export_policy(policy, folder / "policy.pt2")
for port in description["inputs"] + description["outputs"]:
    print(port["name"], port["columns"])

# %% [markdown]
# Since we made this tank up, we can do what you could not: run the exported file on it, and see
# whether the estimate was right.

# %%
exported = torch.export.load(folder / "policy.pt2").module()


def learned(level, demand):
    rows = torch.tensor(np.stack([level, demand], 1), dtype=torch.float32)
    return exported(observation=rows)["action"][:, 0].detach().numpy()


earned = (run_tank(learned, 1000)["profit"] @ config.gamma ** np.arange(HOURS)).mean()
estimated = results["iql"]["estimated_return"]
print(f"Logged {logged:.0f}, estimated {estimated:.0f}, and on the real tank {earned:.0f}.")

assert not results["full power"]["estimate_trusted"]
assert QUICK or (earned > 2 * logged and abs(estimated - earned) < 0.25 * (earned - logged))
