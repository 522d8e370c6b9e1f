"""Reading the command line's `NAME=VALUE` flags."""

import ast
import re
from typing import Any

from refimpl.core.errors import InvalidInput
from refimpl.core.limits import LimitWords

Flags = list[str] | None

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LONGEST_LITERAL = 100
_RANGE = re.compile(r"range\((\d+)(?:,(\d+))?(?:,([1-9]\d*))?\)|(\d+):(\d+)(?::([1-9]\d*))?")


def words(flags: Flags) -> list[str] | None:
    """A flag that may be repeated, or given a list with commas."""
    return [word.strip() for flag in flags for word in flag.split(",")] if flags else None


def parse_limit_flags(
    dtype: Flags, axis: Flags, layout: Flags, option: Flags, allow: Flags, clobber: Flags, no_grad: bool
) -> LimitWords:
    limits = LimitWords(dtypes=words(dtype), layouts=words(layout), allow=words(allow), clobbers=words(clobber))
    limits |= {"axes": _parse_axes(axis), "options": _parse_options(option), "grad": False if no_grad else None}
    return limits


def _parse_axes(flags: Flags) -> dict[str, Any]:
    """Lists of sizes, or ranges as Python writes them.

    >>> _parse_axes(["E=64,128", "L=64:8193:64"])
    {'E': [64, 128], 'L': range(64, 8193, 64)}
    """
    axes: dict[str, Any] = {}
    for name, text in (_split("--axis", flag, "E=64,128") for flag in flags or ()):
        text = text.replace(" ", "")
        if re.search(r"\d{21}", text):
            raise InvalidInput(f"--axis {name} has a size of more than 20 digits.")
        match = _RANGE.fullmatch(text)
        if name in axes and (match or isinstance(axes[name], range)):
            raise InvalidInput(f"--axis {name} is given twice; a range cannot be joined to other sizes.")
        if match:
            axes[name] = range(*(int(number) for number in match.groups() if number))
        elif all(part.isdecimal() for part in text.strip("[]").split(",")):
            axes[name] = [*axes.get(name, ()), *map(int, text.strip("[]").split(","))]
        else:
            raise InvalidInput(
                f"--axis {name}={text}; give sizes, as in {name}=64,128, or a range, as in {name}=64:8193:64."
            )
    return axes


def _parse_options(flags: Flags) -> dict[str, list[Any]]:
    """Values as Python writes them, except that strings need no quotes.

    >>> _parse_options(["approximate=tanh", "scale=none,0.5", "window_size=(8,0)"])
    {'approximate': ['tanh'], 'scale': [None, 0.5], 'window_size': [(8, 0)]}
    """
    options: dict[str, list[Any]] = {}
    for name, text in (_split("--option", flag, "is_causal=true") for flag in flags or ()):
        options.setdefault(name, []).extend(
            _value(part.strip()) for part in re.findall(r"\s*[(\[].*?[)\]]|[^,]+", text)
        )
    return options


def _split(flag: str, text: str, example: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and value.strip()):
        raise InvalidInput(f"{flag} {text}; it must be NAME=VALUES, as in {flag} {example}.")
    return name.strip(), value.strip()


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return text if len(text) > _LONGEST_LITERAL else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
