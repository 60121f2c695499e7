"""Deep Q-learning, with C51, QR-DQN and the rest of Rainbow: `rlkit train dqn ENV`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlkit.collectors import Collector
from rlkit.modules import DuelingHead, EGreedyModule, QValueActor, make_noisy
from rlkit.objectives import (
    DistributionalDQNLoss,
    DQNLoss,
    HardUpdate,
    QRDQNLoss,
    SoftUpdate,
    TargetUpdater,
)
from rlkit.recipes import OffPolicyConfig, RecurrentConfig
from rlkit.training import Callback, Run, world_size


@dataclass(kw_only=True)
class Config(RecurrentConfig):
    """DQN. The defaults depend on the env."""

    algorithm = "dqn"
    data_parallel = True
    action_kinds = ("discrete",)
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # The family's are for continuous actions.

    frames: int = 100_000
    num_envs: int = 8
    steps: int = 8
    lr: float = 1e-3
    anneal_lr: bool = True
    max_grad_norm: float | None = 10.0
    hidden_sizes: tuple[int, ...] = (128, 128)
    init_random_frames: int = 1000
    updates_per_frame: float = 0.25
    batch_size: int = 128
    n_step: int = 1
    """Rewards in a target. More than one also count what exploration and older policies cost."""
    double_dqn: bool = True
    """Let the online network choose the next action, which the target network scores."""
    dueling: bool = True
    """Split Q into a value and advantages."""
    noisy: bool = False
    """Explore by learned noise in the linear layers, in place of ε."""
    noisy_sigma: float = 0.5
    """The first size of that noise."""
    target_period: int | None = 50
    """Updates between copies to the target network. With None, it follows by tau."""
    eps_end: float = 0.05
    """The last probability of a random action. The first is 1."""
    eps_fraction: float = 0.2
    """The share of the run over which it falls."""
    loss_function: Literal["l2", "smooth_l1"] = "l2"
    """The error of plain DQN: squared, or Huber's."""
    distribution: Literal[None, "c51", "qr"] = None
    """Learn the distribution of returns, as probabilities on a grid or as quantiles."""
    num_atoms: int = 51
    """The points of C51's grid."""
    v_min: float | None = None
    """Its lowest discounted return, in the env's units. By default it follows the returns."""
    v_max: float | None = None
    """Its highest."""
    num_quantiles: int = 10
    """The quantiles of QR-DQN."""

    @property
    def support(self) -> tuple[float | None, float | None]:
        return self.v_min, self.v_max

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("target_period", "eps_fraction", "num_atoms", "num_quantiles")
        self.check_positive("noisy_sigma")
        if self.target_period and self.tau != OffPolicyConfig.tau:
            raise ValueError(
                f"tau={self.tau} would have no effect, as the target network is copied every "
                f"target_period={self.target_period} updates. Set target_period to None."
            )

    @classmethod
    def defaults_at(cls, frames: int) -> dict[str, Any]:
        """A short run makes more of each frame, and a long one takes smaller steps."""
        ratio = 0.5 if frames < 75_000 else 0.25 if frames < 500_000 else 0.125
        return {"updates_per_frame": ratio, "lr": cls.lr_at(frames, 1e-3)}


_TUNED: dict[str, dict[str, Any]] = {
    "Atari": {
        "steps": 4, "lr": 1e-4, "anneal_lr": False, "adam_eps": 1.5e-4,
        "updates_per_frame": 0.25, "batch_size": 32, "n_step": 3, "target_period": 2000,
        "eps_end": 0.01, "eps_fraction": 0.1, "loss_function": "smooth_l1", "num_quantiles": 200,
        "init_random_frames": 80_000, "save_buffer": False, "normalize_rewards": False,
        "dueling": False,
    },
    # A small network and a short schedule, for a CPU.
    "Pong": {
        "frames": 240_000, "channels": (16, 32, 32), "standardize_images": True, "lr": 3e-4,
        "hidden_sizes": (256,), "init_random_frames": 5000, "buffer_size": 100_000, "n_step": 8,
        "target_period": 250, "updates_per_frame": 0.125, "eps_fraction": 0.12,
    },
}  # fmt: skip


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    config = Config.tuned(env, _TUNED, **changes)
    for name in ("eps_end", "eps_fraction") if config.noisy else ("noisy_sigma",):
        if name in changes and changes[name] != getattr(Config.tuned(env, _TUNED), name):
            raise ValueError(
                f"{name}={changes[name]} would have no effect with noisy={config.noisy}, since "
                "noisy layers explore in place of ε. Leave it out."
            )
    return config


def make_collector(config: Config) -> Collector:
    """The env, and an untrained Q-network that is noisy or followed by ε-greedy exploration."""
    env = config.make_training_env()
    spec: Any = env.action_spec
    inputs, atoms = config.network_inputs(env), 1
    options: dict[str, Any] = {}
    if config.distribution == "c51":
        atoms = config.num_atoms
        ends = (-10.0, 10.0) if None in config.support else config.support  # Until data has come.
        options["support"] = torch.linspace(*ends, atoms)  # type: ignore[arg-type]
    elif config.distribution == "qr":
        atoms = options["num_quantiles"] = config.num_quantiles

    stages: list[Any]
    if config.dueling:
        *hidden, width = config.hidden_sizes
        trunk = config.make_network(inputs, width, hidden_sizes=hidden, activate_last=True)
        head = DuelingHead(width, spec.n, num_atoms=atoms)
        stages = [
            TensorDictModule(trunk, list(inputs), ["features"]),
            QValueActor(head, spec, in_keys=["features"], **options),
        ]
    else:
        net = config.make_network(inputs, spec.n * atoms)
        stages = [QValueActor(net, spec, in_keys=list(inputs), **options)]
    if config.noisy:
        make_noisy(nn.ModuleList(stages), sigma_init=config.noisy_sigma)
    else:
        frames = max(1, round(config.eps_fraction * config.frames))
        stages.append(EGreedyModule(spec, eps_end=config.eps_end, annealing_num_steps=frames))
    return config.make_collector(env, TensorDictSequential(*stages))


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        config.check_learns()
        env = collector.env
        policy = config.without_memory(collector.policy)
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        options: dict[str, Any] = {"gamma": config.gamma, "double_dqn": config.double_dqn}
        loss: Any
        if config.distribution == "c51":
            loss = DistributionalDQNLoss(policy, **options)
        elif config.distribution == "qr":
            loss = QRDQNLoss(policy, **options)
        else:
            loss = DQNLoss(policy, loss_function=config.loss_function, **options)
        loss = config.with_memory(loss, collector.policy)
        updater: TargetUpdater
        if config.target_period:
            updater = HardUpdate(loss, period=config.target_period)
        else:
            updater = SoftUpdate(loss, tau=config.tau)
        learner = config.make_learner(loss, target_updater=updater)
        scales = config.make_scales(collector, loss)

        for batch in run.batches(collector, learner, buffer=buffer, scales=scales):
            buffer.extend(batch, keys)
            scales.follow(buffer, collector.frames)
            if not config.noisy:
                policy[-1].step(batch.numel() * world_size())  # ε falls with the frames.
            config.schedule_lr(learner, run.remaining)
            config.schedule_beta(buffer, run.remaining)
            if (updates := config.updates_due(collector.frames) - learner.updates) > 0:
                run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
        if not config.save_buffer:
            run.drop("buffer")
        return run.finish()
