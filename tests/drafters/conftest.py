import pytest

from blockdraft.api.loading import Model, Placement


@pytest.fixture(scope="module", params=["native", "torch"])
def loaded(request, folder):
    return Model.load(folder, Placement(request.param, "cpu", 1))


@pytest.fixture
def unquantised(monkeypatch):
    monkeypatch.setattr("blockdraft.backends.native.backbone.FORMAT", None)
