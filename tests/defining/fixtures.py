import pytest

from accel.dispatch import registry
from refimpl.core import operators


@pytest.fixture(autouse=True)
def forget_definitions(monkeypatch):
    registry.load_all()
    monkeypatch.setattr(operators, "_DEFINED", {})
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
