import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from rlkit.modules import MLP, GRUModule, LSTMModule, QValueActor, StochasticActor, ValueOperator
from rlkit.objectives import DQNLoss, RecurrentLoss, SACLoss
from rlkit.specs import Bounded, Categorical
from rlkit.testing import check_loss

SEEN = ["features"]


def q_network():
    return QValueActor(MLP(4, 2, [8]), Categorical(2), in_keys=SEEN)


def soft_loss(*memory):
    def behind(head):
        return TensorDictSequential(*memory, head) if memory else head

    torch.manual_seed(1)
    actor = StochasticActor(MLP(4, 2, [8]), Bounded(-1.0, 1.0, (1,)), in_keys=SEEN)
    return SACLoss(behind(actor), behind(ValueOperator(MLP(5, 1, [8]), [*SEEN, "action"])))


def slices(length=6, discrete=True):
    seen, no = torch.randn(3, length + 1, 3), torch.zeros(3, length, 1, dtype=torch.bool)
    action = torch.randint(2, (3, length)) if discrete else torch.rand(3, length, 1)
    after = {"observation": seen[:, 1:], "reward": torch.randn(3, length, 1)}
    after |= {"done": no.clone(), "terminated": no.clone()}
    now = {"observation": seen[:, :-1], "action": action, "is_init": no}
    return TensorDict({**now, "next": after}, [3, length], names=[None, "time"])


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("burn_in", [0, 2])
def test_it_is_q_learning_on_torchs_lstm_from_the_stored_state(burn_in, n_step):
    loss = RecurrentLoss(LSTMModule(3, 4), DQNLoss(q_network(), gamma=0.5), burn_in=burn_in)
    loss.n_step = n_step
    for weight in loss.target_memory.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    batch = slices()
    batch["recurrent_state_h"], batch["recurrent_state_c"] = torch.randn(2, 3, 6, 1, 4)
    # The first slice terminates early, the second meets a time limit, and the third goes on.
    lengths = 4, 5, 6
    batch["next", "done"][0, 3] = batch["next", "terminated"][0, 3] = True
    batch["next", "done"][1, 4] = True
    batch["mask"] = torch.arange(6) < torch.tensor(lengths)[:, None]

    online, target = peers = torch.nn.LSTM(3, 4), torch.nn.LSTM(3, 4)
    for peer, own in zip(peers, (loss.memory, loss.target_memory), strict=True):
        peer.load_state_dict({f"{k}_l0": v for k, v in own.cells[0].state_dict().items()})
    errors = torch.zeros(3, 6)
    for row, length in enumerate(lengths):
        steps = batch[row]
        seen = torch.cat([steps["observation"][:1], steps["next", "observation"]])
        state = steps["recurrent_state_h"][0], steps["recurrent_state_c"][0]
        best = loss.loss.target_value_network.net(target(seen, state)[0]).amax(-1).detach()
        if burn_in:
            state = tuple(each.detach() for each in online(seen[:burn_in], state)[1])
        values = loss.loss.value_network.net(online(seen[burn_in:], state)[0])
        for t in range(burn_in, length):
            stop = min(t + n_step, length)
            wanted = sum(0.5 ** (k - t) * steps["next", "reward"][k, 0] for k in range(t, stop))
            wanted += 0.5 ** (stop - t) * best[stop] * ~steps["next", "terminated"][stop - 1, 0]
            errors[row, t] = values[t - burn_in, steps["action"][t]] - wanted
    expected = errors.square().sum() / (sum(lengths) - 3 * burn_in)

    outputs = loss(batch)
    torch.testing.assert_close(outputs["loss"], expected)
    torch.testing.assert_close(outputs["td_error"], errors.abs())
    head = list(loss.loss.value_network.parameters())
    found = torch.autograd.grad(outputs["loss"], [*loss.memory.parameters(), *head])
    torch.testing.assert_close(found, torch.autograd.grad(expected, [*online.parameters(), *head]))


def test_sac_is_as_with_the_memory_in_each_network_but_its_actor_does_not_train_that():
    memory, batch = GRUModule(3, 4), slices(discrete=False)
    ours, chained = RecurrentLoss(memory, soft_loss()), soft_loss(other := copy.deepcopy(memory))
    found, expected = (torch.manual_seed(2) and loss(batch) for loss in (ours, chained))
    torch.testing.assert_close(dict(found), dict(expected))
    total = found["loss_actor"] + found["loss_qvalue"]
    gradients = torch.autograd.grad(total, list(memory.parameters()))
    wanted = torch.autograd.grad(expected["loss_qvalue"], list(other.parameters()))
    torch.testing.assert_close(gradients, wanted)


@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_public_check_passes(discrete, compile):
    inner = DQNLoss(q_network(), double_dqn=True) if discrete else soft_loss()
    loss = RecurrentLoss(GRUModule(3, 4), inner, burn_in=1)
    check_loss(loss, slices(4, discrete), compile=compile)


def test_wrong_wiring_is_refused():
    memory, head = GRUModule(3, 4), q_network()
    with pytest.raises(ValueError, match="Leave the GRUModule out of them"):
        RecurrentLoss(memory, DQNLoss(TensorDictSequential(memory, head)))
    loss = RecurrentLoss(memory, DQNLoss(head), burn_in=2)
    for batch in slices().reshape(-1), slices(2):
        with pytest.raises(ValueError, match="Use a SliceSampler"):
            loss(batch)
    loss.n_step = 2
    with pytest.raises(ValueError, match="Give the buffer no gamma"):
        loss(slices().set(("next", "discount"), torch.ones(3, 6, 1)))
