import os

import hypothesis
import pytest

# Tests run side by side, and torch's threads would otherwise spin on the cores that the other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

collect_ignore = ["blind"]  # importing its kernels defines operators

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Saved cases go under the working folder."""
    monkeypatch.chdir(tmp_path)
