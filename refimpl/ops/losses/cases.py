"""What the losses' specs name."""

from collections.abc import Mapping
from typing import Any


def is_reduced(facts: Mapping[str, Any]) -> bool:
    return bool(facts["reduction"] != "none")
