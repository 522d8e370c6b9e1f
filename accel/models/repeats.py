"""Knowing when a patch's block repeats an earlier one, as the steps of a training loop do.

Two blocks are the same if one line of the program opens them, and they start with the same model.
"""

import sys
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from torch.nn import Module


@dataclass
class History:
    """Of one block."""

    runs: int = 0  # long ones that ended without an error
    needs_mode: bool = False  # one of them made a call that rebound names would have missed

    @property
    def is_repeat(self) -> bool:
        return self.runs > 0 and not self.needs_mode

    @property
    def is_cleared(self) -> bool:
        """Whether a whole run has been watched with the names rebound, which they are from the second on."""
        return self.runs > 1 and not self.needs_mode


_histories: dict[Hashable, dict[int, History]] = {}  # by place, then by the model's id: a model need not be hashable


class Block:
    """One that a frame is opening."""

    def __init__(self, opener: types.FrameType, settings: Hashable) -> None:
        self.opener, self.place = opener, (opener.f_code, opener.f_lasti, settings)

    def may_repeat(self) -> bool:
        """As far as can be told before its model is known."""
        return any(each.is_repeat for each in list(_histories.get(self.place, {}).values()))

    def history(self) -> History | None:
        """Ask inside a torch call. None if no model has made that call."""
        if (model := _outermost_model(self.opener)) is None:
            return None
        if id(model) not in (by_model := _histories.setdefault(self.place, {})):
            weakref.finalize(model, by_model.pop, id(model), None)
        return by_model.setdefault(id(model), History())


def _outermost_model(opener: types.FrameType) -> Module | None:
    """Among those whose methods have been called from `opener` and are still running."""
    model, frame = None, sys._getframe().f_back
    while frame is not None and frame is not opener:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), Module):
            model = found
        frame = frame.f_back
    return model if frame is opener else None
