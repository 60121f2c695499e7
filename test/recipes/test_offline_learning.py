"""What the offline recipes learn: the median, over three seeds, of 100 evaluation episodes.

The mixed data is that of docs/results.md. The expert's is as long as the public data there, but
comes from the trained agent, so that nothing is downloaded.
"""

from functools import cache
from statistics import median

import pytest

from rlkit.cli import main
from rlkit.recipes.common.registry import find_recipe

pytestmark = pytest.mark.slow

ENV, FIVE = "Pendulum-v1", ["td3bc", "cql", "iql", "bear", "plas"]


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    """The median return of an algorithm on "expert" or "mixed" data, and the data's own."""
    folder = tmp_path_factory.mktemp("offline")
    half, trained = str(folder / "half"), str(folder / "trained")
    quiet = ["--seed", "100", "--no-progress", "--out"]
    main(["train", "sac", ENV, "--frames", "3750", "--no-compile", *quiet, half])
    main(["train", "sac", ENV, *quiet, trained])
    sources = [f"{trained}:untrained", half, trained]
    main(["collect", *sources, "--frames", "100000", *quiet, str(folder / "mixed")])
    main(["collect", trained, "--frames", "11200", *quiet, str(folder / "expert")])

    @cache
    def run(algorithm, data):
        recipe, summaries = find_recipe(algorithm), []
        for seed in range(3):
            paths = {"dataset": str(folder / data), "out": f"{folder}/{algorithm}-{data}-{seed}"}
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
