"""A dispatch mode that starts quickly, from private names of torch's. `private_torch` says how those are looked up."""

from typing import Any

from accel.core.private_torch import DispatchMode, probe

_FRAMES = "torch:_C._dynamo.eval_frame"
_set_strategy, _Strategy, _SKIP = (
    probe(f"{_FRAMES}.{name}", None) for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
)
_CAN_MARK_CODE = all(each is not None for each in (_set_strategy, _Strategy, _SKIP))


class QuickDispatchMode(DispatchMode):  # type: ignore[misc]
    """torch keeps `torch.compile` out of a mode's handler with a wrapper, which spends seconds importing the compiler.

    Marking the handler's code, and all that it calls, as not to be compiled does the same without that import.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if _CAN_MARK_CODE:
            _set_strategy(cls.__torch_dispatch__.__code__, _Strategy(_SKIP, _SKIP))
        super().__init_subclass__(**kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not _CAN_MARK_CODE
