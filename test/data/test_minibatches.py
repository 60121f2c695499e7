import pytest
import torch
from tensordict import TensorDict

from rlkit.data import minibatches


@pytest.fixture
def batch():
    ids = torch.arange(24).view(6, 4).T  # not contiguous
    agents = TensorDict(x=ids[..., None, None] + torch.zeros(3, 2), batch_size=[4, 6, 3])
    data = {"id": ids, "next": {"reward": ids[..., None].bfloat16(), "agents": agents}}
    return TensorDict(data, [4, 6], names=[None, "time"])


def test_each_epoch_covers_each_row_once_in_a_new_order(batch):
    parts = list(minibatches(batch, size=10, epochs=2))
    assert [len(part) for part in parts] == [10, 10, 4] * 2
    first, second = torch.cat(parts[:3]), torch.cat(parts[3:])
    assert sorted(first["id"].tolist()) == sorted(second["id"].tolist()) == list(range(24))
    assert first["id"].tolist() != second["id"].tolist()


def test_rows_stay_together_and_groups_keep_their_dimensions(batch):
    for part in minibatches(batch, size=8):
        assert part["next", "agents"].shape == (8, 3)
        assert torch.equal(part["next", "agents", "x"][:, 2, 1].long(), part["id"])
        assert torch.equal(part["next", "reward"][:, 0].long(), part["id"])
        assert all(leaf.is_contiguous() for leaf in part.values(True, True))


def test_unshuffled_minibatches_are_copies_in_order(batch):
    batch = batch.contiguous()
    parts = list(minibatches(batch, size=10, shuffle=False, drop_last=True))
    assert torch.equal(torch.cat(parts)["id"], batch["id"].flatten()[:20])
    parts[0]["id"].fill_(-1)
    assert batch["id"].min() == 0


def test_a_generator_fixes_the_order_and_spares_the_global_one(batch):
    before = torch.get_rng_state()
    a, b = (next(minibatches(batch, 24, generator=torch.Generator().manual_seed(5))) for _ in "ab")
    assert torch.equal(a["id"], b["id"])
    assert torch.equal(before, torch.get_rng_state())


def test_sequences_are_runs_of_one_env(batch):
    parts = list(minibatches(batch, size=9, seq_len=3))
    assert [part.shape for part in parts] == [(3, 3), (3, 3), (2, 3)]
    assert parts[0].names == [None, "time"]
    assert parts[0]["next", "agents"].shape == (3, 3, 3)
    assert sorted(torch.cat(parts)["id"].tolist()) == sorted(batch["id"].reshape(8, 3).tolist())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size"),
        ({"size": 2.5}, ValueError, "size"),
        ({"size": 4, "epochs": 0}, ValueError, "epochs"),
        ({"size": 25, "drop_last": True}, ValueError, "24 frames"),
        ({"size": 8, "seq_len": 4}, ValueError, "6 time steps"),
        ({"size": 8, "seq_len": 3}, ValueError, "size=8"),
    ],
)
def test_bad_options_raise_at_the_call(batch, options, error, message):
    with pytest.raises(error, match=message):
        minibatches(batch, **options)


def test_bad_batches_are_refused(batch):
    with pytest.raises(ValueError, match="batch_size"):
        minibatches(TensorDict(x=torch.zeros(4)), 2)
    with pytest.raises(TypeError, match="TensorDict"):
        minibatches({"x": torch.zeros(4)}, 2)
    with pytest.raises(TypeError, match='"note"'):
        minibatches(batch.set_non_tensor("note", "text"), 2)
