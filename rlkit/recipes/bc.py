"""Behaviour cloning, for continuous or discrete actions: `rlkit train bc --dataset PATH`."""

from dataclasses import dataclass
from typing import Any

from rlkit.modules import Actor, StochasticActor
from rlkit.objectives import BCLoss
from rlkit.recipes import OfflineConfig
from rlkit.specs import Categorical
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineConfig):
    """Behaviour cloning. The defaults depend on the dataset."""

    algorithm = "bc"


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {}, **changes)


def make_policy(config: Config) -> Actor | StochasticActor:
    """An untrained classifier of discrete actions, or a regressor of continuous ones."""
    spec = config.action_spec
    if isinstance(spec, Categorical):
        return StochasticActor(config.make_network(spec.n), spec, in_keys=config.in_keys)
    return Actor(config.make_network(spec.shape.numel()), spec, in_keys=config.in_keys)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        actor = make_policy(config)
        data = config.load_transitions()
        loss = BCLoss(actor)
        config.standardize(data, loss)
        learner = config.make_learner(loss)
        batches = config.make_batches(data)

        run.note_longest(data.longest())
        acting = config.acting(actor)
        for count in run.turns(config.updates, config.turn_size, learner, acting, dataset=data):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.steps(batches(count)))
        return config.finish(run, data)
