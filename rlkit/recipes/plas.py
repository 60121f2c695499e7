"""PLAS, which acts through a model of its data: `rlkit train plas --dataset PATH`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict.nn import TensorDictSequential

from rlkit.modules import ActionPerturbation, Actor
from rlkit.objectives import PLASLoss, SoftUpdate
from rlkit.recipes import OfflineValueConfig
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """PLAS. The defaults depend on the dataset."""

    algorithm = "plas"
    action_kinds = ("continuous",)
    size_presets: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {
            "updates": 16_000,
            "tau": 0.05,
            "warmup": 0.3,
            "kl_weight": 0.05,
            # With wider latents, the actor follows the critics' errors out of the data.
            "latent_limit": 0.6,
            "lmbda": 1.0,
        }
    }

    actor_lr_scale: float = 1 / 3
    """The actor's learning rate as a multiple of lr."""
    warmup: float = 0.5
    """The share of the updates that train the VAE, before all else."""
    latent_limit: float = 2.0
    """The limit of the latents that the actor chooses."""
    perturbation: float = 0.0
    """How far a further network may shift the action, relative to half its range."""
    kl_weight: float = 0.5
    """The weight of the VAE's KL divergence."""
    lmbda: float = 0.75
    """The weight of the lower critic in the target."""


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {}, **changes)


def make_policy(config: Config) -> TensorDictSequential:
    """An untrained actor of latents, the VAE that decodes them, and perhaps a perturbation."""
    vae, spec, keys = config.make_vae(), config.action_spec, config.in_keys
    net = config.make_network(vae.latent_size)
    stages: list[Any] = [Actor(net, vae.latent_spec(config.latent_limit), in_keys=keys), vae]
    if config.perturbation:
        net = config.make_network(spec.shape.numel(), spec)
        stages.append(ActionPerturbation(net, spec, limit=config.perturbation, in_keys=keys))
    return TensorDictSequential(*stages)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        policy: Any = make_policy(config)
        critics = [config.make_critic() for _ in range(2)]
        data = config.load_transitions()
        loss = PLASLoss(
            policy[0],
            critics,
            policy[1],
            perturbation=policy[2] if config.perturbation else None,
            warmup_updates=config.share_of_updates(config.warmup),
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
