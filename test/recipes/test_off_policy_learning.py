"""What SAC, TQC, CrossQ, DroQ, SimBa and prior data reach: the mean over three seeds."""

from statistics import mean

import pytest

from rlkit.recipes import collect_dataset
from rlkit.recipes.common.registry import find_recipe

pytestmark = pytest.mark.slow

CHEETAH = "HalfCheetah-v5"
SMALL = {
    "frames": 20_000, "init_random_frames": 2000, "steps": 8, "hidden_sizes": (64, 64),
    "batch_size": 128, "lr": 1e-3, "anneal_lr": False, "tau": 0.005, "updates_per_frame": 1.0,
    "eval_episodes": 10,
}  # fmt: skip
DROQ = SMALL | {"network": "droq", "num_critics": 2, "updates_per_frame": 5.0, "actor_delay": 5}
SIMBA = {"network": "simba", "hidden_sizes": (64,), "weight_decay": 0.01}


def train(folder, algorithm, env, seed, **changes):
    recipe, out = find_recipe(algorithm), str(folder / str(seed))
    summary = recipe.train(recipe.defaults(env, seed=seed, out=out, progress=False, **changes))
    assert summary["compiled"]
    return summary


def score(folder, algorithm, env, **changes):
    return mean(train(folder, algorithm, env, seed, **changes)["eval_return"] for seed in range(3))


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [("tqc", {}), ("crossq", {}), ("sac", SIMBA)],
    ids=["tqc", "crossq", "simba"],
)
def test_it_swings_the_pendulum_up(tmp_path, algorithm, changes):
    assert score(tmp_path, algorithm, "Pendulum-v1", frames=20_000, **changes) >= -170


@pytest.mark.parametrize("algorithm", ["sac", "tqc"])
def test_the_cheetah_runs_within_100k_frames(tmp_path, algorithm):
    pytest.importorskip("envpool")
    assert score(tmp_path, algorithm, CHEETAH, frames=100_000) >= 5000


def test_crossq_hops_further_than_sac(tmp_path):
    pytest.importorskip("envpool")
    crossq, sac = (score(tmp_path / a, a, "Hopper-v5", frames=100_000) for a in ("crossq", "sac"))
    assert crossq > sac


@pytest.fixture(scope="module")
def plain_sac(tmp_path_factory):
    pytest.importorskip("envpool")
    return score(tmp_path_factory.mktemp("sac"), "sac", CHEETAH, **SMALL)


def test_droq_beats_sac_at_equal_frames(tmp_path, plain_sac):
    assert score(tmp_path, "redq", CHEETAH, **DROQ) > plain_sac


def test_prior_data_gives_sacs_score_in_half_the_frames(tmp_path, plain_sac):
    """It makes fewer updates in all too. The data is from a policy about as good as SAC's."""
    source = train(tmp_path, "redq", CHEETAH, 100, **DROQ)["out"]
    collect_dataset(source, tmp_path / "data", frames=20_000)
    rlpd = {"prior_data": str(tmp_path / "data"), "frames": 10_000, "updates_per_frame": 2.0}
    assert score(tmp_path, "sac", CHEETAH, **SMALL | rlpd) >= plain_sac
