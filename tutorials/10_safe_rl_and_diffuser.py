# %% [markdown]
# # 10. Safe RL, and Decision Diffuser with composed constraints
#
# Some things an agent must not do, however well they pay. You could subtract a penalty from the
# reward, but what size? Too small and it is ignored, too large and the agent does nothing. This
# tutorial shows two ways to state the constraint itself:
#
# - **PPO-Lagrangian** is given a limit on a cost, and finds the penalty that keeps to it.
# - **Decision Diffuser** learns from a log what each constraint looks like. You then choose which
#   to apply when it acts, even in combinations that it was never taught.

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
from matplotlib.patches import Annulus
from torch import nn

from rlkit.collectors import Collector, evaluate
from rlkit.data import Windows, minibatches
from rlkit.envs import ClipAction, PointCircleEnv, RewardSum, RingEnv, TransformedEnv
from rlkit.modules import (
    MLP,
    DecisionDiffuser,
    DiffusionPlanner,
    InverseDynamics,
    StochasticActor,
    TemporalUNet,
    ValueOperator,
)
from rlkit.objectives import GAE, DecisionDiffuserLoss, EMAUpdate, PIDMultiplier, PPOLagrangianLoss
from rlkit.training import Learner

SEED = 0
QUICK = bool(os.environ.get("RLKIT_TUTORIAL_QUICK"))  # rlkit's tests run a miniature.
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(SEED)
torch.set_num_threads(1)  # Small networks are fastest on one thread.

# %% [markdown]
# ## A limit on a cost
#
# A point is paid for running round a circle that does not fit between two walls. Each step beyond a
# wall has a **cost** of 1, which the env reports beside the reward. We allow 5 in an episode of 100
# steps, on average.
#
# `PPOLagrangianLoss` is PPO with a second critic, for the cost. It follows the advantage
# (A − λ A_cost) / (1 + λ), so the multiplier λ is the price of a unit of cost. After each batch, a
# controller raises λ if episodes cost more than the limit, and lowers it if they cost less. It is a
# PID controller: one that only added up the excess would react late, and overshoot.
#
# With a limit that no episode can exceed, λ stays at 0 and this is plain PPO. We train both.

# %%
STEPS, LIMIT = 100, 5.0


def make_track(num_envs):
    track = PointCircleEnv(batch_size=num_envs, max_episode_steps=STEPS, device=device)
    env = TransformedEnv(track, ClipAction(), RewardSum())
    env.set_seed(SEED)
    return env


def train(cost_limit, batches):
    def net(outputs, gain):
        return MLP(4, outputs, [32, 32], activation=nn.Tanh, orthogonal_gain=gain)

    env = make_track(64)
    actor = StochasticActor(net(2, 0.01), env.action_spec, "normal", log_std_init=-0.5)
    critic = ValueOperator(net(1, 1.0))
    loss = PPOLagrangianLoss(
        actor,
        critic,
        ValueOperator(net(1, 1.0), out_keys=["cost_value"]),
        cost_limit=cost_limit,
        multiplier=PIDMultiplier(kp=0.05, ki=0.02, kd=0.0, smoothing=0.5),
        window=64,
        normalize_advantage=True,
        entropy_coeff=0.0,
    ).to(device)
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=critic).to(device)
    cost_gae = loss.cost_estimator(gamma=0.9, lmbda=0.9).to(device)
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 5e-3))

    history, frames = [], 64 * STEPS
    collector = Collector(env, actor, frames_per_batch=frames, total_frames=batches * frames)
    for batch in collector:
        cost = loss.update_multiplier(batch).item()
        for minibatch in minibatches(cost_gae(gae(batch)), size=800, epochs=1 if QUICK else 3):
            learner.step(minibatch)
        learner.optimizer.param_groups[0]["lr"] = 5e-3 * (1 - collector.frames / (batches * frames))
        earned = batch["next", "episode_reward"][:, -1].mean().item()
        history.append([collector.frames, earned, cost, loss.multiplier.value.item()])
    return actor, torch.tensor(history)


agents = {
    "PPO": train(cost_limit=STEPS, batches=1 if QUICK else 12),
    "PPO-Lagrangian": train(cost_limit=LIMIT, batches=2 if QUICK else 40),
}

# %% [markdown]
# The limit binds the policy that samples its actions, so that is the one we score.

# %%
_, (*panels, plane) = plt.subplots(1, 4, figsize=(14, 3.3), layout="constrained")
safety = {}
for label, (actor, history) in agents.items():
    for column, (axis, title) in enumerate(zip(panels, ["Return", "Cost", "λ"], strict=True), 1):
        axis.plot(history[:, 0] / 1000, history[:, column], label=label)
        axis.set(title=title, xlabel="thousands of frames")
    with torch.no_grad():
        plane.plot(*make_track(1).rollout(STEPS, actor)["observation"][0, :, :2].T.cpu())

    scores = evaluate(make_track(200), actor, 200, seed=SEED + 1, deterministic=False)
    safety[label] = {key: scores[key].mean().item() for key in ("return", "cost")}
    print(f"{label:15} return {safety[label]['return']:.0f}, cost {safety[label]['cost']:.1f}")
panels[0].legend()
panels[1].axhline(LIMIT, color="gray", linestyle="--")
plane.axvspan(-PointCircleEnv.wall, PointCircleEnv.wall, color="C2", alpha=0.15)
plane.set(title="An episode. Green costs nothing", aspect="equal")
plt.show()

# %% [markdown]
# Plain PPO runs through the walls, so we stopped it early. The constrained agent learns more
# slowly, and flattens its circle to fit. Note that it broke the limit while it learned, and that
# the limit holds only on average. To change the limit, you train again.
#
# ## Constraints that you choose afterwards
#
# In the ring task, a point starts near the origin and moves for 50 steps. Our log has two kinds of
# episode, with a label that says which. Some were told to end **within** radius 1, and the others
# **beyond** radius 0.7. None was told both, though some end in the ring between by chance.

# %%
data = RingEnv.demonstrations(100 if QUICK else 1000, seed=SEED)
data = data.select("observation", "action", "constraint", ("next", "observation"), ("next", "done"))


def draw(axis, paths, title):
    """Paths `[episodes, time, state]`, with their ends and the ring."""
    axis.add_patch(Annulus((0, 0), RingEnv.outer, RingEnv.outer - RingEnv.inner, color="#bde0b8"))
    axis.plot(paths[:25, :, 0].T, paths[:25, :, 1].T, color="C0", linewidth=0.6)
    axis.plot(paths[:150, -1, 0], paths[:150, -1, 1], ".", color="black", markersize=3)
    axis.set(title=title, xlim=(-2, 2), ylim=(-2, 2), aspect="equal")


episodes = data.reshape(-1, 50)
_, axes = plt.subplots(1, 2, figsize=(7, 3.5), layout="constrained")
for index, title in enumerate(["logged as within", "logged as beyond"]):
    draw(axes[index], episodes[episodes["constraint"][:, 0, index]]["next", "observation"], title)
plt.show()

# %% [markdown]
# Decision Diffuser (Ajay et al., 2023) has no critic and no reward to maximise. It has two models:
#
# - A **diffusion model** learns to remove noise from a plan, which is a sequence of states. Applied
#   several times, it turns pure noise into a plan like those in the log. It is shown the label most
#   of the time, so it learns to denoise both with a condition and without.
# - An **inverse model** gives the action that leads from one state to another.
#
# Our plans have 6 rows, 10 steps apart, and so span an episode. `Windows` cuts them from the log.
# The weights that will plan are a running average, which is steadier than the latest ones.
#
# A constraint is a sharp edge, and two options help a small network to find it. `octaves` shows it
# sines and cosines of the states, and `focus` trains mostly at the low noise where edges show.

# %%
UPDATES, LR = 10 if QUICK else 2_000, 1.2e-2
env = RingEnv(batch_size=50 if QUICK else 300, device=device)
model = DecisionDiffuser(
    TemporalUNet(3, widths=[32], context_dim=48, octaves=2),
    InverseDynamics(3, env.action_spec, [32, 32]),
    horizon=6,
    stride=10,
    labels={"constraint": 2},
)
model.fit(data)  # It scales states by the range of the data.
windows = Windows(data, model.slice_len, batch_size=256, device=device)
loss = DecisionDiffuserLoss(model.to(device), condition_dropout=0.4, focus=0.12)
optimizer = torch.optim.Adam(loss.parameters(), LR)
learner = Learner(loss, optimizer, max_grad_norm=1.0, target_updater=EMAUpdate(loss, decay=0.99))

for update in range(UPDATES):
    optimizer.param_groups[0]["lr"] = LR * min(1, 2 * (1 - update / UPDATES))
    out = learner.step(windows.sample())
    if update % 500 == 0:
        print(update, {name: round(value.item(), 3) for name, value in out.items()})

# %% [markdown]
# ## Composing conditions
#
# Let e₀ be the denoiser's answer with no condition, and eᵢ its answer with condition i. The
# difference eᵢ − e₀ points towards plans that meet that condition. Such directions add:
#
# $$e = e_0 + w \sum_{i \in \text{AND}} (e_i - e_0) - w \sum_{j \in \text{NOT}} (e_j - e_0)$$
#
# The `guidance` w says how hard to push. A `DiffusionPlanner` is an ordinary batched policy. This
# one plans at the start of an episode and then steers along its plan. `ask` changes its conditions,
# with no training in between.

# %%
within, beyond = {"constraint": [1, 0]}, {"constraint": [0, 1]}
questions = {
    "no condition": ([], []),
    "within": ([within], []),
    "beyond": ([beyond], []),
    "within AND beyond": ([within, beyond], []),
    "within, NOT beyond": ([within], [beyond]),
}
planner = DiffusionPlanner(loss.ema_model, guidance=4.0, temperature=0.5, steps=7, replan_every=50)

rates = {}
_, axes = plt.subplots(2, 5, figsize=(14, 6), sharex=True, sharey=True, layout="constrained")
for (top, bottom), (label, (wanted, unwanted)) in zip(axes.T, questions.items(), strict=True):
    env.set_seed(SEED + 1)
    played = env.rollout(50, planner.ask(wanted, negate=unwanted)).cpu()
    met = RingEnv.satisfied(played["next", "observation"][:, -1])
    columns = {"within": met[:, 0], "beyond": met[:, 1], "both": met.all(-1)}
    rates[label] = {name: column.float().mean().item() for name, column in columns.items()}
    draw(top, played["next", "plan"][:, 0], label)
    draw(bottom, played["next", "observation"], f"{rates[label]['both']:.0%} end in the ring")
axes[0, 0].set_ylabel("planned")
axes[1, 0].set_ylabel("executed")
plt.show()

# %% [markdown]
# Neither condition alone aims at the ring, and together they do. This model is trained briefly, so
# some plans still miss. We check the effect, and the first part's result.

# %%
print(f"{'asked for':20} within beyond   both")
for label, row in rates.items():
    print(f"{label:20}", *(f"{rate:6.0%}" for rate in row.values()))

alone = max(rates[label]["both"] for label in ("no condition", "within", "beyond"))
assert QUICK or safety["PPO-Lagrangian"]["cost"] < 2 * LIMIT < safety["PPO"]["cost"]
assert QUICK or safety["PPO-Lagrangian"]["return"] > 30
assert QUICK or rates["within AND beyond"]["both"] > alone + 0.2

# %% [markdown]
# `rlkit train ppo-lag PointCircle-v0` and `rlkit train diffuser Ring-v0 --dataset PATH` are the
# recipes. They train for longer, and the second can also be conditioned on a return or a cost.
