"""What the offline recipes learn: the median, over three seeds, of 100 evaluation episodes."""

from functools import cache
from statistics import median

import pytest

from rlkit.cli import main
from rlkit.recipes.common.registry import find_recipe

pytestmark = pytest.mark.slow

ENV, FIVE = "Pendulum-v1", ["td3bc", "cql", "iql", "bear", "plas"]


@pytest.fixture(scope="module")
def score(pendulum_data, tmp_path_factory):
    """The median return of an algorithm on "expert" or "mixed" data, and the data's own."""
    folder = tmp_path_factory.mktemp("offline")

    @cache
    def run(algorithm, data):
        recipe, summaries = find_recipe(algorithm), []
        for seed in range(3):
            out = folder / f"{algorithm}-{data}-{seed}"
            paths = {"dataset": str(pendulum_data / data), "out": str(out)}
            summaries.append(recipe.train(recipe.defaults(ENV, seed=seed, progress=False, **paths)))
        return median(each["eval_return"] for each in summaries), summaries[0]["dataset_return"]

    return run


@pytest.mark.parametrize("algorithm", ["bc", *FIVE])
def test_it_learns_from_an_expert(score, algorithm):
    assert score(algorithm, "expert")[0] >= (-220 if algorithm == "bc" else -300)


@pytest.mark.parametrize("algorithm", FIVE)
def test_it_beats_cloning_and_its_data_on_mixed_data(score, algorithm):
    assert score(algorithm, "mixed")[0] > max(score("bc", "mixed"))


def test_the_best_reaches_the_expert_on_mixed_data(score):
    assert max(score(algorithm, "mixed")[0] for algorithm in FIVE) >= -220


def test_iql_and_td3bc_beat_cloning_and_the_data_on_mixed_hopper(tmp_path, monkeypatch):
    """The data is that of docs/results.md, from three stages of one SAC."""
    monkeypatch.chdir(tmp_path)
    sac = "train sac Hopper-v5 --seed 100 --hidden-sizes 128 128 --lr 1e-3 --batch-size 128"
    sac += " --n-step 3 --num-envs 1 --steps 8 --init-random-frames 5000 --no-progress"
    main(f"{sac} --frames 30000 --alpha-init 1 --no-anneal-lr --tau 0.005 --out early".split())
    main(f"{sac} --frames 84000 --out medium".split())
    main(f"{sac} --frames 120000 --out late".split())
    main(["collect", "early", "medium", "late", "--seed=100", "--frames=150000", "--out=mixed"])
    for seed in range(3):
        returns = {}
        for algorithm in "bc", "td3bc", "iql":
            recipe = find_recipe(algorithm)
            options = {"dataset": "mixed", "out": f"{algorithm}-{seed}", "eval_episodes": 20}
            summary = recipe.train(recipe.defaults("Hopper-v5", seed=seed, **options))
            returns[algorithm] = summary["eval_return"]
        bar = max(returns["bc"], summary["dataset_return"])
        assert min(returns["td3bc"], returns["iql"]) > bar
