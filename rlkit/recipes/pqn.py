"""Parallelised Q-learning, with no replay buffer and no target network: `rlkit train pqn ENV`."""

from dataclasses import dataclass
from typing import Any

from tensordict.nn import TensorDictSequential

from rlkit.collectors import Collector
from rlkit.envs import EnvBase, Transform
from rlkit.modules import EGreedyModule, QValueActor
from rlkit.objectives import PQNLoss, QLambdaEstimator
from rlkit.recipes import OnlineConfig, is_quantity, observed, running_norm
from rlkit.specs import Categorical
from rlkit.training import Callback, Run, world_size


@dataclass(kw_only=True)
class Config(OnlineConfig):
    """PQN."""

    algorithm = "pqn"
    data_parallel = True

    frames: int = 500_000
    num_envs: int = 32
    steps: int = 32
    lr: float = 1e-3
    anneal_lr: bool = True
    max_grad_norm: float | None = 10.0
    hidden_sizes: tuple[int, ...] = (64, 64)
    epochs: int = 4
    """Passes over each batch."""
    minibatch_size: int = 128
    """Frames in each update."""
    lmbda: float = 0.65
    """The λ of the targets. Above 0, they count what exploration costs."""
    eps_end: float = 0.0
    """The last probability of a random action. The first is 1. Only at 0 does that cost vanish."""
    eps_fraction: float = 0.5
    """The share of the run over which it falls."""
    normalize_observations: bool = True
    """Standardise observations, other than images, by running statistics."""
    normalize_rewards: bool = True
    """Scale rewards by the running standard deviation of the return."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("epochs", "minibatch_size", "eps_fraction")

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        seen = observed(env).items() if self.normalize_observations else ()
        keys = [key for key, spec in seen if is_quantity(key, spec, whole_numbers=self.rescale)]
        if self.normalize_rewards:
            keys.append("reward")
        until = self.settled_at
        norm = [running_norm(keys, self.gamma, rescale=self.rescale, until=until)] if keys else []
        return [*super().make_transforms(env), *norm]


def defaults(env: Any, **changes: Any) -> Config:
    """The settings for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


def make_collector(config: Config) -> Collector:
    """The env, and an untrained Q-network with layer norm, followed by ε-greedy exploration."""
    env: Any = config.make_training_env()
    inputs, spec = observed(env), env.action_spec
    if not isinstance(spec, Categorical) or spec.shape:
        env.close()
        raise ValueError(
            f"pqn needs one discrete action, but the action of {config.env} is "
            f"{env.base_env.action_spec}. Use ppo, or for continuous ones sac."
        )
    net = config.make_network(inputs, spec.n, layer_norm=True)
    frames = max(1, round(config.eps_fraction * config.frames))
    policy = TensorDictSequential(
        QValueActor(net, spec, in_keys=list(inputs)),
        EGreedyModule(spec, eps_end=config.eps_end, annealing_num_steps=frames),
    )
    return config.make_collector(env, policy)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        policy: Any = collector.policy
        actor, explore = policy
        estimator = QLambdaEstimator(gamma=config.gamma, lmbda=config.lmbda, value_network=actor)
        estimate, learner = run.compiled(estimator), config.make_learner(PQNLoss(actor))

        for batch in run.batches(collector, learner):
            explore.step(batch.numel() * world_size())
            config.schedule_lr(learner, run.remaining)
            rows = estimate(batch).exclude("next", "collector")  # The loss reads neither.
            run.log(learner.epochs(rows, config.minibatch_size, config.epochs))
        return run.finish()
