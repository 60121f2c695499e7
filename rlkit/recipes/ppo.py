"""Proximal policy optimisation: `rlkit train ppo ENV`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tensordict.nn import TensorDictSequential
from torch import nn

from rlkit.collectors import Collector
from rlkit.envs import EnvBase, Transform
from rlkit.objectives import GAE, ClipPPOLoss, Novelty, RNDBonus, RNDLoss
from rlkit.recipes import OnPolicyConfig, make_memory, observed, previous_action
from rlkit.specs import Unbounded
from rlkit.training import Callback, Run, all_gather


@dataclass(kw_only=True)
class Config(OnPolicyConfig):
    """PPO. The defaults depend on the env."""

    algorithm = "ppo"
    data_parallel = True

    steps: int = 256
    epochs: int = 10
    """Passes over each batch."""
    minibatch_size: int = 64
    """Frames in each update."""
    lmbda: float = 0.95
    """GAE's λ."""
    clip_epsilon: float = 0.2
    """How far the probability ratio may move."""
    anneal_clip: bool = False
    """Let the clip range decay linearly to zero."""
    recompute_advantage: bool = False
    """Estimate advantages again before each epoch."""
    recurrent: Literal[None, "lstm", "gru"] = None
    """Put a memory, which they share, before the actor and the critic."""
    seq_len: int = 8
    """With a memory, the steps that gradients flow through. It divides steps and minibatch_size."""
    remember_actions: bool = field(default=True, metadata={"before": False})
    """Show a memory the previous action beside each observation."""
    rnd: bool = False
    """Add a bonus for new observations, by random network distillation."""
    rnd_coeff: float = 0.5
    """The weight of the bonus's advantage beside the reward's. It decays linearly to zero."""
    rnd_gamma: float = 0.99
    """The discount of the bonus."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("epochs", "minibatch_size", "seq_len")
        self.check_positive("rnd_coeff", "rnd_gamma", or_zero=True)
        self.check_needs("rnd", "rnd_coeff", "rnd_gamma")
        if self.recurrent and (self.steps % self.seq_len or self.minibatch_size % self.seq_len):
            raise ValueError(
                f"seq_len={self.seq_len} must divide both steps={self.steps} and "
                f"minibatch_size={self.minibatch_size}."
            )

    @classmethod
    def defaults_at(cls, frames: int) -> dict[str, Any]:
        """A short run needs more batches, and must move further on each."""
        return {"steps": 128 if frames < 500_000 else 256, "lr": cls.lr_at(frames, 1e-3)}

    @classmethod
    def presets_for(cls, env: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        presets = super().presets_for(env, changes)
        if changes.get("rnd"):  # Until the reward is found, scaling would only magnify the costs.
            presets["normalize_rewards"] = False
            presets |= {"steps": cls.steps, "lr": cls.lr}  # A faster policy settles before then.
        if changes.get("recurrent"):  # Statistics that followed a memory's drift would feed it.
            presets["normalize_until"] = 0.2
            # Once a task is solved, advantages are the critic's noise. At full size they drive a
            # memory off course, so they are standardised only if the rewards give them no scale.
            is_scaled = {**presets, **changes}.get("normalize_rewards", cls.normalize_rewards)
            presets["normalize_advantage"] = not is_scaled
        return presets

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        remembers = self.recurrent and self.remember_actions
        return super().make_transforms(env) + ([previous_action(env)] if remembers else [])


_LOCOMOTION: dict[str, Any] = {
    "steps": 256, "minibatch_size": 128, "lr": 6e-4, "log_std_init": -1.0,
    "recompute_advantage": True,
}  # fmt: skip
_MUJOCO = {
    "Walker2d": _LOCOMOTION,
    # With little noise it may settle for one leap and a fall.
    "Hopper": {**_LOCOMOTION, "log_std_init": 0.0},
    # Nothing falls over here, so a short horizon is enough, and it lowers the variance.
    "HalfCheetah": {**_LOCOMOTION, "gamma": 0.98, "lmbda": 0.9},
}
_TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"frames": 100_000},
    "Acrobot-v1": {"frames": 100_000},
    "Pendulum-v1": {"frames": 200_000},
    "PointCircle": {
        "frames": 200_000, "num_envs": 32, "steps": 100, "epochs": 4, "minibatch_size": 400,
        "lr": 2e-3, "gamma": 0.95, "lmbda": 0.9,
    },
    **{f"{task}-v{version}": each for task, each in _MUJOCO.items() for version in (4, 5)},
    "Atari": {
        "steps": 128, "epochs": 4, "minibatch_size": 256, "lr": 2.5e-4, "clip_epsilon": 0.1,
        "entropy_coeff": 0.01, "normalize_observations": False, "normalize_rewards": False,
    },
}  # fmt: skip


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_collector(config: Config) -> Collector:
    """The env, its transforms and an untrained actor."""
    env = config.make_training_env()
    inputs, width = observed(env), config.hidden_sizes[0]
    if not config.recurrent:
        return config.make_collector(env, config.make_actor(env, inputs))
    encoder = config.make_network(
        inputs, width, hidden_sizes=(), activate_last=True, orthogonal_gain=1.0
    )
    memory = make_memory(env, encoder, config.recurrent, width)
    actor = config.make_actor(env, {"features": Unbounded(width)})
    return config.make_collector(env, TensorDictSequential(*memory, actor))


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        actor: Any = collector.policy
        critic = _make_critic(config, collector)
        loss = ClipPPOLoss(actor, critic, clip_epsilon=config.clip_epsilon, **config.loss_options)
        gae = GAE(gamma=config.gamma, lmbda=config.lmbda, value_network=critic)
        # A memory's steps over a whole batch would take long to compile.
        estimate = gae.to(config.device) if config.recurrent else run.compiled(gae)
        bonus = _make_bonus(config, collector, loss) if config.rnd else None
        learner = config.make_learner(bonus.loss if bonus else loss)
        rounds = config.epochs if config.recompute_advantage else 1
        size, epochs = config.minibatch_size, config.epochs // rounds
        seq_len = config.seq_len if config.recurrent else None
        unread = ["collector"] if bonus else ["collector", "next"]

        for batch in run.batches(collector, learner, **{"bonus": bonus} if bonus else {}):
            config.schedule_lr(learner, run.remaining)
            if config.anneal_clip:
                loss.clip_epsilon.fill_(config.clip_epsilon * run.remaining)
            if bonus:  # The bonus never fades by itself, and the last policy is to seek the reward.
                bonus.coeff.fill_(config.rnd_coeff * run.remaining)
            for turn in range(rounds):
                rows = estimate(batch)
                if bonus:
                    rows = bonus(rows, learn=not turn)
                run.log(learner.epochs(rows.exclude(*unread), size, epochs, seq_len=seq_len))
        return run.finish()


def _make_critic(config: Config, collector: Any, key: str = "state_value") -> Any:
    """A critic that writes `key`, behind the actor's memory if it has one."""
    remembered = {"features": Unbounded(config.hidden_sizes[0])}
    critic = config.make_critic(remembered if config.recurrent else observed(collector.env))
    critic.out_keys = [key]
    return TensorDictSequential(*collector.policy[:2], critic) if config.recurrent else critic


def _make_bonus(config: Config, collector: Any, loss: ClipPPOLoss) -> RNDBonus:
    """The predictor is a layer deeper than its target, so that it can match it."""
    inputs, sizes = observed(collector.env), config.hidden_sizes
    predictor, target = (
        config.make_network(
            inputs, sizes[-1], hidden_sizes=hidden, activation=nn.LeakyReLU, orthogonal_gain=1.0
        )
        for hidden in ((*sizes, sizes[-1]), sizes)
    )
    critic = _make_critic(config, collector, "bonus_value")
    both = RNDLoss(loss, Novelty(predictor, target, inputs), critic).to(config.device)
    options = {"gamma": config.rnd_gamma, "lmbda": config.lmbda, "coeff": config.rnd_coeff}
    return RNDBonus(both, **options, gather=all_gather).to(config.device)
