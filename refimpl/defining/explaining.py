"""Saying where a user's formula went wrong."""

import linecache
import traceback

from refimpl.bounds.carried import LosesBound
from refimpl.core.errors import InvalidInput
from refimpl.defining.signatures import Function, name_of_function


def explain(error: Exception, function: Function) -> str:
    """With the last line of the user's file that ran, and the library function that it called."""
    name = name_of_function(function)
    file = getattr(getattr(getattr(function, "func", function), "__code__", None), "co_filename", None)
    frames = list(traceback.walk_tb(error.__traceback__))
    last = max((i for i, (frame, _) in enumerate(frames) if frame.f_code.co_filename == file), default=0)
    if last:
        line = linecache.getline(str(file), frames[last][1]).strip()
        name += f", line {frames[last][1]}" + f" (`{line}`)" * bool(line)
    cause = error.__context__ if isinstance(error.__context__, LosesBound) else error  # numpy rewords some errors
    if not isinstance(cause, InvalidInput):
        return f"{name} raised {error!r}."
    if isinstance(cause, LosesBound) and last and last + 1 < len(frames):
        inner = frames[last + 1][0]
        if not (module := str(inner.f_globals.get("__name__"))).startswith(__package__):
            called = getattr(inner.f_locals.get("formula"), "__name__", inner.f_code.co_name)  # for our references
            library = module.partition(".")[0]
            return f"{name}: {library}'s {called} makes a plain array, which would lose the bound. Write it in numpy."
    return f"{name}: {str(cause).rstrip('.')}."
