import pytest

from rlkit.data import load_table
from rlkit.data.tables import sheets


@pytest.fixture
def read(tmp_path):
    """Loads CSV texts with the columns x, a and r. A "/" with spaces around it ends a line."""

    def read(*texts, **options):
        files = [tmp_path / ("log.csv" if n == 0 else f"log{n}.csv") for n in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(
                text if isinstance(text, bytes) else text.replace(" / ", "\n").encode()
            )
        usual = {"observation": "x", "action": "a", "reward": "r", "episode_end": "terminated"}
        return load_table(files, **usual | options)

    return read


@pytest.fixture(params=["one block", "many blocks"])
def _blocks(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(sheets, "FIRST_BLOCK", 8)
        monkeypatch.setattr(sheets, "BLOCK", 16)
