"""A memory for any off-policy loss, trained on slices with burn-in (Kapturowski et al., 2019)."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlkit._keys import Key
from rlkit._tensordicts import Leaves, align, build, entries, flatten, groups_of, read
from rlkit.objectives.base import LossModule, OffPolicyLoss
from rlkit.objectives.calls import network_inputs, out_keys
from rlkit.objectives.rows import Rows


class RecurrentLoss(LossModule):
    """Runs `memory` once over each slice, and lets the networks of `loss` read what it writes.

    The policy that acts is `TensorDictSequential(memory, actor)`. A batch is `[slices, time]`, as
    from `SliceSampler(pad=True, burn_in=burn_in)`. It gives what `loss` does.

    The memory starts from the state that is stored with a slice's first step, or else from zero.
    It has a target, which supplies the next step's entries. Every term trains it but "loss_actor",
    which would otherwise learn to show the critics a better state than the true one.

    Args:
        memory: A recurrent module, or a chain with one.
        loss: An off-policy loss, whose networks have no memory of their own.
        burn_in: The first steps of a slice, which only bring the memory up to date.
        n_step: Rewards in a target before it bootstraps, as far as the slice goes.

    >>> from rlkit.modules import MLP, GRUModule, QValueActor
    >>> from rlkit.objectives import DQNLoss
    >>> from rlkit.specs import Categorical
    >>> head = QValueActor(MLP(16, 2), Categorical(2), in_keys=["features"])
    >>> loss = RecurrentLoss(GRUModule(4, 16), DQNLoss(head), burn_in=4)
    """

    default_keys: ClassVar[dict[str, Key]] = {}
    memory: nn.Module
    target_memory: nn.Module
    loss: OffPolicyLoss
    burn_in: int
    n_step: int

    def __init__(
        self, memory: nn.Module, loss: OffPolicyLoss, *, burn_in: int = 0, n_step: int = 1
    ) -> None:
        super().__init__()
        if not isinstance(loss, OffPolicyLoss):
            raise TypeError(f"RecurrentLoss takes an OffPolicyLoss, not a {type(loss).__name__}.")
        self._states = [key[1:] for key in out_keys(memory) if key[0] == "next"]
        self._features = [key for key in out_keys(memory) if key[0] != "next"]
        if not self._states or memory in loss.modules():
            raise ValueError(
                "RecurrentLoss takes a recurrent module, and a loss whose networks only read what "
                f"that writes. Leave the {type(memory).__name__} out of them, and give it a state."
            )
        self.add_networks(memory=memory)
        self.add_targets("memory")
        self.loss = loss
        self.register_counts(burn_in=burn_in, at_least=0)
        self.register_counts(n_step=n_step)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        self._check(batch)
        features = self.memory(self._warmed_up(self.memory, batch))
        with torch.no_grad():
            rows = Rows(self.loss, self._warmed_up(self.target_memory, batch))
            after = self.target_memory(network_inputs(self.target_memory, rows, at_next=True))
        leaves = flatten(rows.batch) | {("next", *key): read(after, key) for key in self._features}
        # The loss gets stand-ins, so that the gradient of each term can be passed on or not.
        live = [read(features, key) for key in self._features]
        stand_ins = [each.detach().requires_grad_(each.requires_grad) for each in live]
        leaves |= dict(zip(self._features, stand_ins, strict=True))
        if self.n_step > 1:
            leaves |= self._n_step(leaves, rows)
        outputs = self.loss(build(leaves, rows.batch.batch_size, groups_of(batch)))

        names = [n for n in entries(outputs) if n.startswith("loss") and n != "loss_actor"]
        if pairs := [pair for pair in zip(live, stand_ins, strict=True) if pair[0].requires_grad]:
            terms, inputs = [outputs[name] for name in names], [each for _, each in pairs]
            gradients = torch.autograd.grad(terms, inputs, retain_graph=True, allow_unused=True)
            for (real, stand_in), gradient in zip(pairs, gradients, strict=True):
                if gradient is not None:  # It adds zero to the term, and this gradient.
                    link = (gradient * (real - stand_in.detach())).sum()
                    outputs[names[0]] = outputs[names[0]] + link
        errors = outputs[key := self.loss.key("priority")]
        return outputs.set(key, nn.functional.pad(errors, (self.burn_in, 0)))

    def _check(self, batch: TensorDictBase) -> None:
        if batch.names[1:] != ["time"] or batch.shape[1] <= self.burn_in:
            raise ValueError(
                f'RecurrentLoss needs slices [batch, "time"] of more than burn_in={self.burn_in} '
                f"steps, but got {tuple(batch.shape)} named {batch.names}. Use a SliceSampler."
            )
        if (
            self.n_step > 1
            and Rows(self.loss, batch).optional("discount", at_next=True) is not None
        ):
            raise ValueError(
                f"With n_step={self.n_step} this loss sums the rewards, but the batch has a "
                "discount of its own, as sums do. Give the buffer no gamma."
            )

    def _warmed_up(self, memory: nn.Module, batch: TensorDictBase) -> TensorDictBase:
        """The steps after the burn-in, with the state that `memory` has reached by then."""
        leaves, (slices, length), groups = flatten(batch), batch.shape, groups_of(batch)

        def steps(start: int, count: int, states: Leaves) -> TensorDictBase:
            part = {key: leaf.narrow(1, start, count) for key, leaf in leaves.items()}
            return build(part | states, torch.Size((slices, count)), groups, None, batch.names)

        rest, states = length - self.burn_in, {}
        if self.burn_in:
            with torch.no_grad():
                warm = memory(steps(0, self.burn_in, {}))
            for key in self._states:
                last = read(warm, ("next", *key))[:, -1:]
                states[key] = last.expand(slices, rest, *last.shape[2:])
        return steps(self.burn_in, rest, states)

    def _n_step(self, leaves: Leaves, rows: Rows) -> Leaves:
        """The "next" of the last step that each row's target takes, with the sum and discount."""
        reward_key = ("next", *rows.key("reward"))
        rewards, ends = read(rows.batch, reward_key), rows.flag("done") | rows.flag("terminated")
        if rows.valid is not None:
            ends = ends | ~rows.valid.roll(-1, 1)
        slices, length = ends.shape
        steps = torch.arange(length, device=ends.device)
        episode, ahead = ends.cumsum(1) - ends.long(), steps - steps[:, None]
        # [slices, row, step]: whether the row's target takes that step.
        taken = (ahead >= 0) & (ahead < self.n_step) & (episode[:, None] == episode[..., None])
        gamma, count = self.loss.gamma, taken.sum(-1)
        terms: Any = gamma ** ahead.clamp_min(0) * rewards.view(slices, 1, length)
        last = steps + count - 1
        moved = {key: _at(leaf, last) for key, leaf in leaves.items() if key[0] == "next"}
        moved[reward_key] = terms.where(taken, 0).sum(-1, keepdim=True)
        moved["next", *rows.key("discount")] = (gamma**count).unsqueeze(-1)
        return moved


def _at(leaf: Tensor, steps: Tensor) -> Tensor:
    """For each row of `leaf[slices, time, ...]`, that of these `steps` in its slice."""
    return leaf.gather(1, align(steps, leaf).expand_as(leaf))
