import numpy as np
import pytest

from rlkit.data.buffers import memory
from rlkit.data.datasets import rows as dataset_rows


@pytest.fixture(params=["npz", "hdf5"])
def write(request, tmp_path):
    def write(content):
        if request.param == "npz":
            np.savez_compressed(tmp_path / "data.npz", **content)
            return tmp_path / "data.npz"
        with pytest.importorskip("h5py").File(tmp_path / "data.hdf5", "w") as file:
            file.update(content)
        return tmp_path / "data.hdf5"

    return write


@pytest.fixture(params=["in memory", "streamed"])
def _streamed(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(dataset_rows, "CHUNK_BYTES", 50)
        monkeypatch.setattr(memory, "free_memory", lambda: 200)
