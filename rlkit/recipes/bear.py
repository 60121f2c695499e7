"""BEAR, which keeps to the support of its data: `rlkit train bear --dataset PATH`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rlkit.modules import BestSampleActor, StochasticActor
from rlkit.objectives import BEARLoss, SoftUpdate
from rlkit.recipes import OfflineValueConfig, policy_width
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """BEAR. The defaults depend on the dataset."""

    algorithm = "bear"
    action_kinds = ("continuous",)
    size_presets: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {
            "updates": 5000,
            "tau": 0.05,
            "warmup": 0.1,
            "mmd_threshold": 0.03,
            "mmd_sigma": 10.0,
            "num_target_samples": 3,
            "actor_lr_scale": 1.0,
        }
    }

    actor_lr_scale: float = 1 / 3
    """The actor's learning rate as a multiple of lr."""
    warmup: float = 0.04
    """The share of the updates in which the actor only imitates."""
    mmd_threshold: float = 0.05
    """How far the actor may be from the data."""
    kernel: Literal["laplacian", "gaussian"] = "laplacian"
    """The kernel of that distance."""
    mmd_sigma: float = 20.0
    """Its width."""
    kl_weight: float = 0.5
    """The weight of the VAE's KL divergence."""
    lmbda: float = 0.75
    """The weight of the lower critic in the target."""
    num_target_samples: int = 10
    """Next actions, of which the target takes the best."""
    num_samples: int = 10
    """Actions, of which the policy takes the best."""


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {}, **changes)


def make_policy(config: Config) -> BestSampleActor:
    """An untrained stochastic actor, and the critic that chooses among its samples."""
    spec = config.action_spec
    actor = StochasticActor(config.make_network(policy_width(spec)), spec, in_keys=config.in_keys)
    return BestSampleActor(actor, config.make_critic(), num_samples=config.num_samples)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        policy = make_policy(config)
        critics, vae = [policy.critic, config.make_critic()], config.make_vae()
        data = config.load_transitions()
        loss = BEARLoss(
            policy.actor,
            critics,
            vae,
            warmup_updates=config.share_of_updates(config.warmup),
            mmd_threshold=config.mmd_threshold,
            kernel=config.kernel,
            mmd_sigma=config.mmd_sigma,
            num_target_samples=config.num_target_samples,
            kl_weight=config.kl_weight,
            lmbda=config.lmbda,
            gamma=config.gamma,
        )
        config.standardize(data, loss)
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        batches = config.make_batches(data)

        run.note_longest(data.longest())
        acting = config.acting(policy)
        for count in run.turns(config.updates, config.turn_size, learner, acting, dataset=data):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.steps(batches(count)))
        return config.finish(run, data)
