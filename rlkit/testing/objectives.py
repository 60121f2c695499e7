"""Checks for your own losses, distributions, estimators and target updaters.

Each raises an `AssertionError` that says what is wrong. It leaves its arguments and the global
generator as they were.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rlkit._keys import KeyPath, show
from rlkit._modes import copy_of
from rlkit._tensordicts import Leaves, align, flatten
from rlkit._torch import DispatchMode
from rlkit.graphs import Compiled
from rlkit.modules import MLP, Normal, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import (
    ClipPPOLoss,
    DQNLoss,
    LossModule,
    OffPolicyLoss,
    Rows,
    SACLoss,
    SoftUpdate,
    ValueEstimator,
)
from rlkit.objectives.targets import losses_in
from rlkit.specs import Bounded, Categorical, Spec
from rlkit.testing.assertions import require
from rlkit.training import Learner
from rlkit.training.learner.update import check_outputs, terms_of

_SAMPLES = 40_000


def check_loss(
    loss: nn.Module, batch: TensorDictBase, *, updates: int = 3, compile: bool = True
) -> None:
    """Assert that `loss` keeps the rules that the built-in losses do, on a batch that suits it.

    - Its terms are finite scalars with gradients, none of which reaches a target. Its other
      outputs are detached, and it changes neither the batch nor a weight.
    - If it reports "td_error", that has one entry per step, and only a termination stops the
      bootstrap. An `OffPolicyLoss` also honours n-step discounts and priority weights, and
      bootstraps from the next observation, under the next action mask if the batch has one.
    - If it declares the key "active", as both bases do, padded rows count for nothing.
    - Over so many `updates`, a `Learner` resumes exactly and, with `compile`, compiles it.
    """
    with _seeded():
        outputs = _check_outputs(copy_of(loss), batch)
        steady = copy_of(loss).eval()  # Batch norm would let one row change the others.
        losses = losses_in(steady)
        if key := _priority_key(outputs, losses):
            shape, wanted = tuple(outputs[key].shape), tuple(batch.shape)
            require(shape == wanted, f"{show(key)} has shape {shape}, not the batch's {wanted}.")
            _check_bootstrap(steady, batch, key)
        if any("active" in each.default_keys for each in losses):
            _check_padding(steady, batch)

        def make_updater(own: nn.Module) -> SoftUpdate | None:
            has_targets = any(each.target_pairs() for each in losses_in(own))
            return SoftUpdate(own, tau=0.3) if has_targets else None

        _check_learning(loss, make_updater, batch, updates, compile)


def _check_outputs(loss: nn.Module, batch: TensorDictBase) -> Leaves:
    given, weights = batch.clone(), {k: p.detach().clone() for k, p in loss.named_parameters()}
    outputs = check_outputs(loss(given))
    _require_same(flatten(given), flatten(batch), "The loss changed its batch", 0)
    _require_same(dict(loss.named_parameters()), weights, "The loss changed a weight", 0)
    pairs = [pair for each in losses_in(loss) for pair in each.target_pairs()]
    targets = [p for _, target in pairs for p in target.parameters() if p.requires_grad]
    for key, value in outputs.items():
        require(value.isfinite().all(), f"{show(key)} is not finite.")
        if key not in terms_of(outputs):
            require(not value.requires_grad, f"{show(key)} is no term, but is not detached.")
            continue
        require(value.requires_grad, f"{show(key)} has no gradient, so it trains nothing.")
        if targets:
            found = torch.autograd.grad(value, targets, retain_graph=True, allow_unused=True)
            require(all(each is None for each in found), f"{show(key)} trains a target network.")
    return outputs


def _priority_key(outputs: Leaves, losses: list[LossModule]) -> KeyPath | None:
    keys = [loss.key("priority") for loss in losses if "priority" in loss.default_keys]
    return next((key for key in (*keys, ("td_error",)) if key in outputs), None)


def _check_bootstrap(loss: nn.Module, batch: TensorDictBase, key: KeyPath) -> None:
    def errors(changed: TensorDictBase) -> Leaves:
        return {key: _outputs(loss, changed)[key]}

    losses, every = losses_in(loss), torch.ones(batch.shape, dtype=torch.bool)
    running = _with_flags(batch, losses, every, done=False, terminated=False)
    cut = _with_flags(batch, losses, every, done=True, terminated=False)
    message = 'A time limit stops the bootstrap, which only "terminated" may'
    _require_same(errors(cut), errors(running), message)
    # In a sequence, the other next observations also tell which steps belong together.
    last = _places(batch) == batch.numel() - 1 if "time" in batch.names else every
    ended = _with_flags(batch, losses, last, done=True, terminated=True)
    changed = _shifted(ended, last, lambda path: path[0] == "next" and _is_observed(batch, path))
    _require_same(errors(changed), errors(ended), "The target bootstraps after a termination")

    for each in (each for each in losses if isinstance(each, OffPolicyLoss)):
        rows = Rows(each, batch)
        ended = _with_flags(batch, losses, every, done=True, terminated=True)
        zeros = torch.zeros(*batch.shape, 1, device=rows.flag("terminated").device)
        myopic = running.clone().set(("next", *rows.key("discount")), zeros)
        _require_same(errors(myopic), errors(ended), 'The target ignores ("next", "discount")')
        if not errors(running)[key].equal(errors(ended)[key]):
            _check_next_state(lambda changed: errors(changed)[key], running, rows)
        light, heavy = (
            _outputs(loss, batch.clone().set(rows.key("priority_weight"), zeros[..., 0] + weight))
            for weight in (0.5, 1.0)
        )
        differ = [not light[term].equal(heavy[term]) for term in terms_of(light)]
        require(any(differ), 'No term depends on "priority_weight". Use td_loss or weighted_mean.')


def _check_next_state(
    errors: Callable[[TensorDictBase], Tensor], batch: TensorDictBase, rows: Rows
) -> None:
    """Where the errors follow the observation, they must follow the next one and its mask too."""
    before, every = errors(batch), torch.ones(batch.shape, dtype=torch.bool)
    leaves = flatten(batch)
    now = _shifted(batch, every, lambda path: ("next", *path) in leaves and path != ("reward",))
    if errors(now).equal(before):
        return
    later = _shifted(batch, every, lambda path: path[0] == "next" and _is_observed(batch, path))
    message = "The target ignores the next observation. Call its network with at_next=True."
    require(not errors(later).equal(before), message)
    key, chosen = ("next", *rows.declared("action_mask")), rows.declared("action")
    is_choice = chosen in leaves and leaves[chosen].shape == rows.shape
    if (mask := leaves.get(key)) is not None and is_choice and ("next", *chosen) not in leaves:
        first = torch.zeros_like(mask)
        first[..., 0] = 1
        one, other = (errors(batch.clone().set(key, each)) for each in (first, first.flip(-1)))
        require(not one.equal(other), f"The target ignores {show(key)}. Use legal().")


def _check_padding(loss: nn.Module, batch: TensorDictBase) -> None:
    padding, padded = _places(batch) >= batch.numel() / 2, batch.clone()
    for each in losses_in(loss):
        if "active" in each.default_keys:
            padded.set(Rows(each, batch).key("mask"), ~padding)
    changed = _shifted(padded, padding, lambda path: "action" not in path[-1])
    first, second = (_outputs(loss, each) for each in (changed, padded))
    first, second = ({key: each[key] for key in terms_of(each)} for each in (first, second))
    _require_same(first, second, "Padded rows count. Take means with rows.mean")


def _check_learning(
    loss: nn.Module,
    make_updater: Callable[[Any], Any],
    batch: TensorDictBase,
    updates: int,
    compile: bool,
) -> None:
    def make(**options: Any) -> Learner:
        own = copy_of(loss)
        # A large epsilon keeps Adam from turning rounding noise into whole steps.
        adam = torch.optim.Adam(own.parameters(), 1e-2, eps=1e-3)
        return Learner(own, adam, target_updater=make_updater(own), **options)

    def train(learner: Learner, count: int) -> dict[Any, Tensor]:
        torch.manual_seed(1)
        outputs = {str(update): learner.step(batch) for update in range(count)}
        return flatten({"outputs": outputs, "state": dict(learner.loss.state_dict())})

    eager, resumed = make(), make()
    expected = train(eager, updates)
    if compile:
        try:
            compiled = train(make(compile="strict"), updates)
        except RuntimeError as error:
            raise AssertionError(str(error)) from error
        _require_same(compiled, expected, "Compiled updates differ from eager ones", 1e-3)
    resumed.load_state_dict(eager.state_dict())
    message = "A restored learner goes on differently. Keep all state in buffers"
    _require_same(train(resumed, updates), train(eager, updates), message, 0)


def check_distribution(
    distribution: str | type | None, spec: Spec | None = None, *, compile: bool = True
) -> None:
    """Assert that `StochasticActor(net, spec, distribution)` gets a true distribution.

    Draws fit the spec and come with their own log-probability, which agrees with how often they
    occur and is finite at the bounds. The mode and the entropy are consistent with them. PPO, and
    SAC if draws carry gradients, pass `check_loss` with it. `spec` is by default two numbers from
    -2 to 3.
    """
    spec = Bounded(-2.0, 3.0, (2,)) if spec is None else spec
    with _seeded():
        actor = StochasticActor(nn.Identity(), spec, distribution)
        output = (0.5 * torch.randn(actor.num_outputs)).requires_grad_()
        dist = actor.get_dist(TensorDict(observation=output.expand(_SAMPLES, -1)))
        action, log_prob = dist.draw()
        for name, value in ("draw", log_prob), ("log_prob", dist.log_prob(action.detach())):
            message = (
                f"{name} gives log-probabilities of shape {tuple(value.shape)}, not one a row."
            )
            require(value.shape == (_SAMPLES,), message)
            # Rounding moves the few draws that lie nearest to a bound.
            agree = value.isclose(log_prob, atol=1e-3, rtol=1e-3).float().mean()
            require(agree > 0.99, "draw and log_prob give different log-probabilities.")
        require(action.shape == (_SAMPLES, *spec.shape), f"Draws do not have the shape of {spec}.")
        require(isinstance(dist, Normal) or spec.is_in(action), f"Draws lie outside {spec}.")
        require(dist.draw(False)[0].equal(dist.draw(False)[0]), "draw(random=False) is random.")
        message = "Draws carry no gradient. Use rsample, or set has_rsample = False."
        require(action.requires_grad or not dist.has_rsample, message)
        with torch.no_grad():
            _check_density(dist, action.detach(), spec)
            gap = (dist.entropy().mean() + log_prob.mean()).abs()
            require(gap < 0.05, f"The entropy is off the mean of -log_prob by {gap:.3f}.")

        actor = StochasticActor(MLP(3, actor.num_outputs, [8]), spec, distribution)
        batch = _transitions(actor)
        batch["advantage"], batch["value_target"] = torch.randn(2, len(batch), 1)
        check_loss(ClipPPOLoss(actor, None), batch, updates=2, compile=compile)
        if dist.has_rsample and len(spec.shape) == 1:
            critic = ValueOperator(MLP(3 + spec.shape[0], 1, [8]), ["observation", "action"])
            check_loss(SACLoss(actor, critic), batch, updates=2, compile=compile)


def _check_density(dist: Any, actions: Tensor, spec: Spec) -> None:
    """Compare how many draws fall into a box with the density's integral over it."""
    if not actions.is_floating_point():
        share = (actions == actions[0]).reshape(_SAMPLES, -1).all(-1).float().mean()
        masses = [(share, dist.log_prob(actions)[0].exp())]
    else:
        masses = []
        for quantiles in [0.1, 0.7], [0.35, 0.95]:
            low, high = actions.quantile(torch.tensor(quantiles), 0)
            inside = ((low < actions) & (actions < high)).reshape(_SAMPLES, -1).all(-1)
            density = dist.log_prob(low + (high - low) * torch.rand_like(actions)).exp()
            masses.append((inside.float().mean(), density.mean() * (high - low).prod()))
    for share, mass in masses:
        message = f"{share:.1%} of the draws lie where log_prob puts {mass:.1%}."
        require(
            abs(share - mass) < 0.05 * share + 0.005, f"{message} Is a change of scale missing?"
        )
    for bound in (spec.low, spec.high) if isinstance(spec, Bounded) else ():
        at_bound = dist.log_prob(bound.expand_as(actions))
        message = "log_prob is not finite at a bound, to which actions round. Clamp them."
        require(at_bound.isfinite().all() or not bound.isfinite().all(), message)


def check_estimator(
    estimator: ValueEstimator, batch: TensorDictBase, *, compile: bool = True
) -> None:
    """Assert that `estimator` keeps episodes apart, on a rollout `[envs, time]` that suits it.

    No estimate crosses from one env or episode to another, and only a termination stops the
    bootstrap. Time-major and flattened batches and, with `compile`, compiled code give the same.
    """
    if batch.ndim != 2 or batch.shape[0] < 2 or batch.shape[1] < 4:
        raise ValueError(f"check_estimator needs 2 envs and 4 steps or more, not {batch.shape}.")
    batch = batch.clone().refine_names(None, "time")
    keys = [Rows(estimator, batch).key(name) for name in ("advantage", "value_target")]
    reward, steps = ("next", *estimator.key("reward")), _places(batch) % batch.shape[1]

    def estimates(given: TensorDictBase, call: Any = estimator) -> TensorDictBase:
        return call(given.clone()).select(*keys)

    def same(first: TensorDictBase, second: TensorDictBase, message: str) -> None:
        _require_same(flatten(first), flatten(second), message, 1e-4)

    with _seeded():
        whole = estimates(batch)
        require(all(whole[key].isfinite().all() for key in keys), "An estimate is not finite.")
        others = (torch.arange(len(batch)) > 0).unsqueeze(-1).expand(batch.shape)
        changed = _shifted(batch, others, lambda path: path == reward)
        same(estimates(changed)[0], whole[0], "One env's estimates depend on another's rewards")
        time_major = estimates(batch.permute(1, 0).refine_names("time", None))
        same(time_major.permute(1, 0), whole, "A time-major batch gives other estimates")
        flat = estimates(batch.reshape(-1).refine_names("time"))
        same(flat.reshape(batch.shape), whole, "A flattened batch gives other estimates")

        end, results = batch.shape[1] // 2, []
        for terminated in False, True:
            ended = _with_flags(batch, [estimator], steps == end, done=True, terminated=terminated)
            results.append(estimates(ended)[:, : end + 1])
            changed = _shifted(ended, steps > end, lambda path: path == reward)
            same(
                estimates(changed)[:, : end + 1], results[-1], "Estimates run past an episode's end"
            )
        changed = _shifted(ended, steps == end, lambda p: p[0] == "next" and _is_observed(batch, p))
        same(estimates(changed)[:, : end + 1], results[1], "It bootstraps after a termination")
        if estimator.value_network is not None:
            alike = results[0][keys[1]].equal(results[1][keys[1]])
            require(not alike, 'A time limit stops the bootstrap, which only "terminated" may.')
        if compile:
            try:
                compiled = estimates(batch, Compiled(estimator, compile="strict"))
            except RuntimeError as error:
                raise AssertionError(str(error)) from error
            same(compiled, whole, "Compiled estimates differ from eager ones")


def check_target_updater(
    make: Callable[[LossModule], Any], *, steps: int = 5, compile: bool = True
) -> None:
    """Assert that the updater `make(loss)` makes targets follow, within so many `steps`.

    It moves the targets' weights and buffers towards the trained ones, and nothing else. Under a
    `Learner` it resumes exactly and, with `compile`, compiles.
    """
    with _seeded():
        net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
        first = DQNLoss(QValueActor(net, Categorical(2)))
        loss = copy_of(first)
        online, target = loss.value_network.state_dict(), loss.target_value_network.state_dict()
        for tensor in online.values():
            tensor += 1
        before, updater = {key: tensor.clone() for key, tensor in online.items()}, make(loss)
        for _ in range(steps):
            updater.step()
            loss.advance()
        _require_same(online, before, "The updater changed the trained network", 0)
        for key, tensor in target.items():
            nearer = ((tensor - online[key]).abs() < 1 - 1e-5).all()
            require(nearer, f"After {steps} steps, the target's {key} is no nearer than at first.")
        _check_learning(first, make, _transitions(first.value_network), steps, compile)


@contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def _require_same(
    got: dict[Any, Any], expected: dict[Any, Any], message: str, tolerance: float = 1e-5
) -> None:
    require(got.keys() == expected.keys(), f"{message}: {show(*got.keys() ^ expected.keys())}.")
    for key, value in expected.items():
        if isinstance(value, Tensor):
            alike = got[key].shape == value.shape
            alike = alike and got[key].allclose(value, tolerance, tolerance, equal_nan=True)
            require(alike, f"{message}: {show(key)} differs.")


def _outputs(loss: nn.Module, batch: TensorDictBase) -> Leaves:
    """The loss's outputs, under noise that is the same on each call."""
    with _FixedNoise():
        return flatten(loss(batch))


class _FixedNoise(DispatchMode):
    """Seeds each draw apart, since a Beta's use of the generator depends on its parameters."""

    draws = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.draws += 1
            torch.manual_seed(self.draws)
        return op(*args, **(kwargs or {}))


def _transitions(actor: nn.Module, size: int = 16) -> TensorDictBase:
    ended = torch.rand(size, 1) < 0.2
    after = {"observation": torch.randn(size, 3), "reward": torch.randn(size, 1)}
    after |= {"done": ended, "terminated": ended}
    batch = TensorDict({"observation": torch.randn(size, 3), "next": after}, [size])
    with torch.no_grad(), set_interaction_type(InteractionType.RANDOM):
        return copy_of(actor)(batch)


def _places(batch: TensorDictBase) -> Tensor:
    """Each row's place `[*batch]` in the flattened batch."""
    return torch.arange(batch.numel()).reshape(batch.shape)


def _is_observed(batch: TensorDictBase, path: KeyPath) -> bool:
    return path[-1] not in ("reward", "cost") and path[1:] in flatten(batch)


def _shifted(
    batch: TensorDictBase, rows: Tensor, wanted: Callable[[KeyPath], bool]
) -> TensorDictBase:
    """A copy with 1 added, in these `rows`, to the `wanted` entries of real numbers."""
    batch = batch.clone()
    for path, value in flatten(batch).items():
        if wanted(path) and isinstance(value, Tensor) and value.is_floating_point():
            batch.set(path, value + align(rows.to(value.device), value))
    return batch


def _with_flags(
    batch: TensorDictBase, owners: list[Any], rows: Tensor, **flags: bool
) -> TensorDictBase:
    """A copy whose next "done" and "terminated", under any name, are these in `rows`."""
    batch, flags = batch.clone(), flags | {"truncated": flags["done"] and not flags["terminated"]}
    for name, flag in flags.items():
        names = {name, *(each.key(name)[-1] for each in owners if name in each.default_keys)}
        for path, value in flatten(batch).items():
            if path[0] == "next" and path[-1] in names:
                batch.set(path, value.masked_fill(align(rows.to(value.device), value), flag))
    return batch
