import pytest

from rlkit.cli import main


@pytest.fixture(scope="session")
def pendulum_data(tmp_path_factory):
    """A folder with the "expert" and "mixed" datasets of docs/results.md.

    At the defaults, SAC would be an expert already where it is to be half trained.
    """
    folder = tmp_path_factory.mktemp("pendulum")
    half, trained = str(folder / "half"), str(folder / "trained")
    quiet = ["--seed", "100", "--no-progress", "--out"]
    sac = "train sac Pendulum-v1 --num-envs 4 --steps 4 --gamma 0.98 --lr 3e-3 --n-step 3"
    sac += " --updates-per-frame 0.5 --init-random-frames 1000 --alpha-init 1"
    sources = [f"{trained}:untrained", half, trained]
    for command in (
        [*sac.split(), "--frames", "3750", "--no-compile", *quiet, half],
        [*sac.split(), *quiet, trained],
        ["collect", *sources, "--frames", "100000", *quiet, str(folder / "mixed")],
        ["collect", trained, "--frames", "11200", *quiet, str(folder / "expert")],
    ):
        assert main(command) == 0
    return folder
