"""What a family's `probe` function works with. It learns what the oracle cannot know, by further calls to a kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from refimpl.core.dtypes import Array


@dataclass(frozen=True)
class Probe:
    arguments: Mapping[str, Any]
    call: Callable[[Mapping[str, Array]], Array]  # the kernel's first output, with some operands' values replaced


class Untestable(Exception):
    """The case cannot be judged. The message names what goes untested."""


class Wrong(Exception):
    """The probing itself showed a fault."""
