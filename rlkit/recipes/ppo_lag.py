"""PPO under a limit on the cost of an episode: `rlkit train ppo-lag ENV`."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from rlkit.collectors import Collector
from rlkit.modules import ValueOperator
from rlkit.objectives import GAE, GradientMultiplier, PIDMultiplier, PPOLagrangianLoss
from rlkit.recipes import OnPolicyConfig, observed
from rlkit.training import Callback, Run, all_gather


@dataclass(kw_only=True)
class Config(OnPolicyConfig):
    """PPO-Lagrangian. The defaults depend on the env."""

    algorithm = "ppo-lag"
    data_parallel = True

    steps: int = 256
    epochs: int = 10
    """Passes over each batch."""
    minibatch_size: int = 128
    """Frames in each update."""
    lmbda: float = 0.95
    """GAE's λ, for rewards and for costs."""
    clip_epsilon: float = 0.2
    """How far the probability ratio may move."""
    cost_limit: float = 25.0
    """The highest mean cost of an episode, undiscounted."""
    window: int = 16
    """The latest episodes, whose mean cost moves the multiplier."""
    multiplier: Literal["pid", "gradient"] = "pid"
    """How it moves."""
    multiplier_lr: float = 0.035
    """The step of the gradient multiplier."""
    kp: float = 0.1
    """The PID multiplier's gain on the smoothed excess cost."""
    ki: float = 0.01
    """Its gain on the sum of the excesses."""
    kd: float = 0.0
    """Its gain on their rise."""
    smoothing: float = 0.5
    """The weight of the past in the smoothed excess."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("epochs", "minibatch_size")


_CHEETAH = {
    "speed_limit": 3.2, "lr": 6e-4, "log_std_init": -1.0, "gamma": 0.98, "lmbda": 0.9, "window": 8,
}  # fmt: skip
_TUNED: dict[str, dict[str, Any]] = {
    "PointCircle": {
        "frames": 400_000, "num_envs": 32, "steps": 100, "epochs": 4, "minibatch_size": 400,
        "lr": 2e-3, "gamma": 0.95, "lmbda": 0.9, "cost_limit": 10.0, "window": 32,
    },
    "HalfCheetah-v4": _CHEETAH,
    "HalfCheetah-v5": _CHEETAH,
}  # fmt: skip


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_collector(config: Config) -> Collector:
    """The env, its transforms and an untrained actor."""
    env = config.make_training_env()
    if "cost" not in env.reward_keys:
        env.close()
        raise ValueError(
            f"ppo-lag needs a cost, which {config.env} does not report. If its info has one, name "
            "it with --cost-key. Or use PointCircle-v0, or a MuJoCo task with --speed-limit."
        )
    return config.make_collector(env, config.make_actor(env, observed(env)))


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        actor: Any = collector.policy
        inputs = observed(collector.env)
        critic = config.make_critic(inputs)
        cost_net = config.make_network(inputs, 1, orthogonal_gain=1.0)
        pid = PIDMultiplier(kp=config.kp, ki=config.ki, kd=config.kd, smoothing=config.smoothing)
        gradient = GradientMultiplier(lr=config.multiplier_lr)
        loss = PPOLagrangianLoss(
            actor,
            critic,
            ValueOperator(cost_net, in_keys=list(inputs), out_keys=["cost_value"]),
            cost_limit=config.cost_limit,
            multiplier=pid if config.multiplier == "pid" else gradient,
            window=config.window,
            clip_epsilon=config.clip_epsilon,
            **config.loss_options,
        )
        learner = config.make_learner(loss)
        horizon = {"gamma": config.gamma, "lmbda": config.lmbda}
        gae = GAE(**horizon, value_network=critic)
        estimate = run.compiled(nn.Sequential(gae, loss.cost_estimator(**horizon)))

        for batch in run.batches(collector, learner):
            config.schedule_lr(learner, run.remaining)
            cost = loss.update_multiplier(batch, all_gather).item()
            known = {"train_cost": cost} if loss.episodes else {}
            rows = estimate(batch)
            run.log(learner.epochs(rows, config.minibatch_size, config.epochs), **known)
        return run.finish()
