"""Knowing when a patch's block repeats an earlier one, as the steps of a training loop do.

Two blocks are the same if one line of the program opens them, and they start with the same model.
"""

import sys
import traceback
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from torch.nn import Module


@dataclass
class History:
    """Of one block."""

    runs: int = 0  # long ones that ended without an error
    has_hidden_calls: bool = False  # one of them made a call that rebound names would have missed

    @property
    def is_repeat(self) -> bool:
        return self.runs > 0 and not self.has_hidden_calls

    @property
    def is_cleared(self) -> bool:
        """Whether a whole run has been watched with the names rebound, which they are from the second on."""
        return self.runs > 1 and not self.has_hidden_calls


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
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if opener not in frames:
        return None
    # Reading a frame's locals keeps them alive while it runs, so as few are read as can be.
    methods = (each for each in reversed(frames[: frames.index(opener)]) if each.f_code.co_varnames[:1] == ("self",))
    return next((owner for each in methods if isinstance(owner := each.f_locals.get("self"), Module)), None)
