import pytest


@pytest.fixture(params=["trace", pytest.param("inductor", marks=pytest.mark.slow)])
def backend(request, monkeypatch):
    monkeypatch.setenv("RLKIT_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _cheap_backend(monkeypatch):
    monkeypatch.setenv("RLKIT_BACKEND", "trace")
