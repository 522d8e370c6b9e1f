"""`accel list`."""

from rich.console import Console

from accel.commands.shared import Target, usage_errors
from accel.core.text import printable
from accel.reports.terminal import say, show_table
from refimpl.core.errors import InvalidInput


def list_kernels(target: Target = None) -> None:
    """Show the kernels and their limits; with TARGET, only its own."""
    from accel.backends.triton import paths_in_use
    from accel.dispatch.registry import load_all, registered
    from accel.reports.support import support_table
    from accel.validation.selection import find

    with usage_errors():
        unavailable = load_all() if target is None else {}
        kernels = registered() if target is None else find(target)[0]
        if callable(kernels):
            raise InvalidInput(f"{target} is not registered, so it has no limits to show.")
    console = Console()
    show_table(console, support_table(kernels))
    if any(kernel.backend == "triton" for kernel in kernels):
        for path in paths_in_use():
            say(console, printable(f"triton uses {path}"))
    for name, reason in unavailable.items():
        say(console, printable(f"{name} is unavailable: {reason}"))
