"""Every loss, built on small networks, with a batch to match."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential, set_interaction_type
from torch import nn

from rlkit import objectives
from rlkit.modules import (
    MLP,
    ActionPerturbation,
    Actor,
    ConditionalVAE,
    EnsembleMLP,
    LSTMModule,
    QValueActor,
    StochasticActor,
    ValueOperator,
)
from rlkit.specs import Bounded, Categorical, Composite

ON_POLICY = ["A2CLoss", "ReinforceLoss", "ClipPPOLoss", "KLPENPPOLoss"]
Q_LEARNING = ["DQNLoss", "DistributionalDQNLoss", "QRDQNLoss", "DiscreteCQLLoss"]
OFF_POLICY = [*Q_LEARNING, "DDPGLoss", "TD3Loss", "SACLoss", "DiscreteSACLoss", "REDQLoss"]
OFF_POLICY += ["TQCLoss", "CrossQLoss", "TD3BCLoss", "CQLLoss", "IQLLoss", "BEARLoss", "PLASLoss"]
OFF_POLICY += ["FQELoss"]
NAMES = [*ON_POLICY, *OFF_POLICY, "BCLoss", "PQNLoss"]


class Case:
    """One loss. Equal seeds give equal weights and numbers, whatever the keys and the shape.

    `group` nests the agent's entries, `agents` gives that group a batch dimension, and `suffix`
    changes their names. `warmup` is the length of the first phase of BEAR and PLAS.
    """

    names = NAMES

    def __init__(self, name, group=(), agents=(), suffix="", recurrent=False, seed=0, warmup=0):
        torch.manual_seed(seed)
        self.warmup, self.off_policy = warmup, name in OFF_POLICY
        self.name, self.group, self.agents, self.suffix = name, group, agents, suffix
        self.recurrent, self.on_policy = recurrent, name in ON_POLICY
        discrete = name in (*Q_LEARNING, "PQNLoss", "DiscreteSACLoss", "A2CLoss", "ReinforceLoss")
        leaf = Categorical(3, agents) if discrete else Bounded(-2.0, 2.0, (*agents, 2))
        self.spec = leaf
        if group:
            self.spec = Composite({group: Composite({"action" + suffix: leaf}, shape=agents)})
        self.actor, critics, options = self._parts(discrete)
        self.loss = getattr(objectives, name)(self.actor, *critics, **options)
        self.keys = {name: self.key(name) for name in ("reward", "done", "terminated")}
        if self.on_policy:
            self.keys |= {name: self.key(name) for name in ("advantage", "value_target")}
            self.estimator = objectives.GAE(value_network=critics[0]).set_keys(**self.keys)
        if name == "PQNLoss":
            self.keys["value_target"] = self.key("value_target")
        if name != "BCLoss":
            self.loss.set_keys(**self.keys)
        if name == "PLASLoss":
            self.actor = TensorDictSequential(self.actor, self.loss.vae, self.loss.perturbation)

    def schedule(self, value):
        """Change a coefficient, if the loss has one."""
        if self.on_policy or self.off_policy:
            setattr(self.loss, "entropy_coeff" if self.on_policy else "gamma", value)

    def trained(self):
        """The parameters that the present phase trains."""
        idle = {
            ("FQELoss", "all"): ("actor",),
            ("PLASLoss", "all"): ("vae",),
            ("PLASLoss", "vae"): ("actor", "critics", "perturbation"),
            ("BEARLoss", "warmup"): ("log_alpha",),
        }.get((self.name, self.loss.phase), ())
        named = self.loss.named_parameters()
        return {key: p for key, p in named if p.requires_grad and not key.startswith(idle)}

    def key(self, name):
        return (*self.group, name + self.suffix)

    def _module(self, role, kind, net, *args, also=(), **options):
        seen = self.key(role if self.recurrent else "observation")
        module = kind(net, *args, in_keys=[seen, *also], **options)
        if not self.recurrent:
            return module
        keys = {"in_key": self.key("observation"), "state_key": self.key(f"{role}_state")}
        return TensorDictSequential(LSTMModule(3, 3, out_key=seen, **keys), module)

    def _parts(self, discrete):
        def net(width, inputs=3):
            return MLP(inputs, width, [8], activation=nn.Tanh)

        def actor(kind, width, **options):
            return self._module("actor", kind, net(width), self.spec, **options)

        def critic(net, *also):
            return self._module("critic", ValueOperator, net, also=also, out_keys=[self.key("q")])

        name, action = self.name, self.key("action")
        if name == "PQNLoss":
            return actor(QValueActor, 3), [], {}
        if name in Q_LEARNING:
            head = {
                "DistributionalDQNLoss": {"support": torch.linspace(-3, 3, 5)},
                "QRDQNLoss": {"num_quantiles": 5},
            }.get(name, {})
            return actor(QValueActor, 15 if head else 3, **head), [], {"double_dqn": True}
        if self.on_policy:
            policy = actor(StochasticActor, 3 if discrete else 4, return_params="KL" in name)
            return policy, [critic(net(1))], {"normalize_advantage": True}
        if name == "DiscreteSACLoss":
            return actor(StochasticActor, 3), [[critic(net(3)), critic(net(3))]], {}
        if name == "REDQLoss":
            stacked = EnsembleMLP(5, 1, [8], num_members=4, activation=nn.Tanh)
            return actor(StochasticActor, 4), [critic(stacked, action)], {"actor_delay": 2}
        if name == "TQCLoss":
            pair = [critic(net(4, 5), action) for _ in range(2)]
            return actor(StochasticActor, 4), [pair], {"num_quantiles": 4, "drop_quantiles": 1}
        if name in ("DDPGLoss", "FQELoss"):
            return actor(Actor, 2), [critic(net(1, 5), action)], {}
        if name == "BCLoss":
            return actor(StochasticActor, 4), [], {}
        seen = [self.key("observation")]
        if name in ("BEARLoss", "PLASLoss"):
            vae = ConditionalVAE(net(8, 5), net(2, 7), self.spec, in_keys=seen)
        if name == "PLASLoss":
            policy = self._module("actor", Actor, net(4), vae.latent_spec())
        else:
            policy = actor(Actor, 2) if name.startswith("TD3") else actor(StochasticActor, 4)
        pair = [critic(net(1, 5), action) for _ in range(2)]
        match name:
            case "CQLLoss":
                return policy, [pair], {"with_lagrange": True, "num_random": 3}
            case "CrossQLoss":
                return policy, [pair], {"actor_delay": 2}
            case "IQLLoss":
                value = self._module("value", ValueOperator, net(1), out_keys=[self.key("v")])
                return policy, [pair, value], {}
            case "BEARLoss":
                return policy, [pair, vae], {"warmup_updates": self.warmup}
            case "PLASLoss":
                shift = ActionPerturbation(net(2, 5), self.spec, in_keys=seen, limit=0.2)
                return policy, [pair, vae], {"warmup_updates": self.warmup, "perturbation": shift}
        return policy, [pair], {}

    def batch(self, *shape, seed=1):
        """Transitions on which a slightly older policy acted, with made-up advantages."""
        torch.manual_seed(seed)
        rows, dtype = (*shape, *self.agents), next(self.loss.parameters()).dtype
        td = TensorDict(batch_size=shape)
        for prefix in ((), ("next",)):
            if self.group:
                td[*prefix, *self.group] = TensorDict(batch_size=rows)
            td[*prefix, *self.key("observation")] = torch.randn(*rows, 3, dtype=dtype)
        td["next", self.key("reward")] = torch.randn(*rows, 1, dtype=dtype)
        ended = torch.rand(*rows, 1)
        td["next", self.key("done")] = ended < 0.4
        td["next", self.key("terminated")] = ended < 0.2
        if self.recurrent:
            td["is_init"] = (ended < 0.4).roll(1, len(shape) - 1)
            td.names = [*[None] * (len(shape) - 1), "time"]
        with torch.no_grad(), set_interaction_type("random"):
            td = self.actor(td)
        if self.name == "PQNLoss":
            td[self.key("value_target")] = torch.randn(*rows, 1, dtype=dtype)
        if self.on_policy:
            td[self.key("advantage")] = torch.randn(*rows, 1, dtype=dtype)
            td[self.key("value_target")] = torch.randn(*rows, 1, dtype=dtype)
            td[*self.group, f"action{self.suffix}_log_prob"] += 0.2 * torch.randn(rows, dtype=dtype)
        return td

    def run(self, batch, loss=None):
        """The outputs and the gradients of their sum, under fixed noise."""
        torch.manual_seed(2)
        out = dict((self.loss if loss is None else loss)(batch))
        total = sum(value for name, value in out.items() if name.startswith("loss"))
        trained = list(self.trained().values())
        return out, torch.autograd.grad(total, trained, materialize_grads=True)


@pytest.fixture
def make_case():
    return Case


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture(params=[*NAMES, "BEARLoss-warmup", "PLASLoss-warmup"])
def build(request):
    """Makes the cases of one loss. The phases that differ throughout count as losses."""
    name, _, warmup = request.param.partition("-")
    return partial(Case, name, warmup=100 if warmup else 0)


@pytest.fixture(params=OFF_POLICY)
def off_policy(request):
    return Case(request.param)
