"""TD3 that also imitates its data: `rlkit train td3bc --dataset PATH`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rlkit.modules import Actor
from rlkit.objectives import SoftUpdate, TD3BCLoss
from rlkit.recipes import OfflineValueConfig
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """TD3+BC. The defaults depend on the dataset."""

    algorithm = "td3bc"
    action_kinds = ("continuous",)
    size_presets: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"alpha": 10.0},
        "medium": {"tau": 0.06},  # The targets move with the actor, on every second update only.
    }

    alpha: float = 2.5
    """The weight of the value against imitation."""
    min_q_scale: float = 1e-8
    """A floor under the mean absolute value, by which alpha is divided."""
    policy_noise: float = 0.2
    """The noise on the target's action, relative to half the action's range."""
    noise_clip: float = 0.5
    """Its limit."""
    actor_delay: int = 2
    """Updates of the critics for each one of the actor and the targets."""


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {}, **changes)


def make_policy(config: Config) -> Actor:
    """An untrained deterministic actor."""
    spec = config.action_spec
    return Actor(config.make_network(spec.shape.numel()), spec, in_keys=config.in_keys)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        actor = make_policy(config)
        critics = [config.make_critic() for _ in range(2)]
        data = config.load_transitions()
        loss = TD3BCLoss(
            actor,
            critics,
            alpha=config.alpha,
            min_q_scale=config.min_q_scale,
            gamma=config.gamma,
            policy_noise=config.policy_noise,
            noise_clip=config.noise_clip,
            actor_delay=config.actor_delay,
        )
        config.standardize(data, loss)
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        batches = config.make_batches(data)

        run.note_longest(data.longest())
        acting = config.acting(actor)
        for count in run.turns(config.updates, config.turn_size, learner, acting, dataset=data):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.steps(batches(count)))
        return config.finish(run, data)
