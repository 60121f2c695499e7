"""Twin delayed DDPG: `rlkit train td3 ENV`."""

from dataclasses import dataclass
from typing import Any, Literal

from tensordict.nn import TensorDictSequential

from rlkit.collectors import Collector
from rlkit.modules import Actor, AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule
from rlkit.objectives import SoftUpdate, TD3Loss
from rlkit.recipes import OffPolicyConfig, observed
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OffPolicyConfig):
    """TD3. The defaults depend on the env."""

    algorithm = "td3"
    data_parallel = True
    action_kinds = ("continuous",)

    noise: Literal["gaussian", "ou"] = "gaussian"
    """Explore with independent noise, or with an Ornstein-Uhlenbeck process."""
    sigma: float = 0.1
    """Its scale, relative to half the action's range."""
    policy_noise: float = 0.2
    """The noise on the target's action, relative to half the action's range."""
    noise_clip: float = 0.5
    """Its limit."""
    actor_delay: int = 2
    """Updates of the critics for each one of the actor and the targets."""


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, {}, **changes)


def make_collector(config: Config) -> Collector:
    """The env, and an untrained deterministic actor followed by noise."""
    env = config.make_training_env()
    inputs, spec = observed(env), env.action_spec
    net = config.make_action_network(env, log_std=False)
    noise = OrnsteinUhlenbeckProcessModule if config.noise == "ou" else AdditiveGaussianModule
    policy = TensorDictSequential(
        Actor(net, spec, in_keys=list(inputs)), noise(spec, sigma_init=config.sigma)
    )
    return config.make_collector(env, policy)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run, make_collector(config) as collector:
        config.check_learns()
        env = collector.env
        policy: Any = collector.policy
        critics = [config.make_critic(env) for _ in range(2)]
        buffer, keys = config.make_buffer(env), config.stored_keys(env)
        loss = TD3Loss(
            policy[0],
            critics,
            gamma=config.gamma,
            policy_noise=config.policy_noise,
            noise_clip=config.noise_clip,
            actor_delay=config.actor_delay,
        )
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        scales = config.make_scales(collector, loss)

        for batch in run.batches(collector, learner, buffer=buffer, scales=scales):
            buffer.extend(batch, keys)
            scales.follow(buffer, collector.frames)
            config.schedule_lr(learner, run.remaining)
            config.schedule_beta(buffer, run.remaining)
            if (updates := config.updates_due(collector.frames) - learner.updates) > 0:
                run.log(learner.replay(buffer, updates, reward_scale=scales.reward_factor))
        if not config.save_buffer:
            run.drop("buffer")
        return run.finish()
