"""From a declaration to pytest's parameters. Their names and order depend on neither the seed nor the devices."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import pytest

from accel.commands.shared import words
from accel.core.devices import device_type, usable_device
from accel.core.errors import BackendUnavailable
from accel.core.text import printable
from accel.dispatch.registry import Kernel, name_of_function
from accel.testing.declaring import Declaration
from accel.testing.running import KernelTest
from accel.validation.api import validate
from accel.validation.references import reference_kernel, reference_of
from accel.validation.selection import gather, place
from accel.validation.settings import Settings, parse_settings, with_known
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.limits import WORDS


def parameters(declaration: Declaration, given: Mapping[str, Any], seed: int, start: Path) -> list[Any]:
    """`given` is the command line's, and overrides the declaration. Files lie under `start`, wherever fixtures go."""
    keywords: dict[str, Any] = {**declaration.keywords, **given} | (
        {"suites": words(given["suites"])} if "suites" in given else {}
    )
    for word, other in (("quick", "budget"), ("budget", "quick")):
        keywords |= {other: None} if word in given and other not in given else {}
    device = keywords.get("device")
    try:
        reference, inputs, sizes = (keywords.pop(word, None) for word in ("reference", "inputs", "sizes"))
        code = reference_of(reference, inputs, sizes, declaration.op)
        known = keywords.pop("known", None)
        settings = _settings(keywords, seed, start)
        if device is not None:  # a device that a test names may be absent, but not one that was asked for
            (usable_device if "device" in given else device_type)(device)
        limits: Any = {word: value for word, value in keywords.items() if word in WORDS}
        if code:
            if (reason := _why_absent(device)) is not None:
                return [_skipped("reference", reason)]
            kernel, device = reference_kernel(
                declaration.kernel, code, str(usable_device(device)) if device else None, limits
            )
            kernels, label = [kernel], kernel.name
        else:
            kernels, label = gather(declaration.kernel, [] if declaration.op is None else [declaration.op], limits)
        settings = with_known(settings, known)  # the list may name operators that have only now been defined
    except BackendUnavailable as error:
        return [_skipped("unavailable", error)]
    except InvalidInput as error:
        raise pytest.fail.Exception(printable(f"accel.as_tests: {error}"), pytrace=False) from None
    return [
        _parameter(kernel, dtype, f"{name}-{dtype}", label, device, settings)
        for kernel, name in zip(kernels, _names(kernels))
        for dtype in kernel.dtypes
    ]


def _why_absent(device: Any) -> InvalidInput | None:
    try:
        usable_device(device or "cpu")
    except InvalidInput as error:
        return error
    return None


def _settings(keywords: Mapping[str, Any], seed: int, start: Path) -> Settings:
    accepted = [name for name, each in signature(validate).parameters.items() if each.kind is each.KEYWORD_ONLY]
    for name in sorted(keywords.keys() - accepted):
        raise unknown("argument", name, accepted)
    if keywords.get("scheduler") or isinstance(keywords.get("device"), list | tuple):
        raise InvalidInput("an item runs here, on one device. Share the items with xdist, or use `accel validate`.")
    chosen = {name: value for name, value in keywords.items() if name not in (*WORDS, "device") and value is not None}
    settings = parse_settings(**{"seed": seed, **chosen})
    return replace(settings, folder=start / settings.folder)


def _names(kernels: list[Kernel]) -> list[str]:
    """The operator, and as much more as tells the kernels apart."""
    is_mixed = len({kernel.name for kernel in kernels}) > 1
    names = [f"{kernel.operator.name}{f'-{kernel.name}' * is_mixed}" for kernel in kernels]
    counts = Counter(names)
    return [name + f"-{name_of_function(k.function)}" * (counts[name] > 1) for name, k in zip(names, kernels)]


def _parameter(kernel: Kernel, dtype: str, name: str, label: str, device: Any, settings: Settings) -> Any:
    try:
        ((kernel, where),) = place([kernel], label, device)
    except InvalidInput as error:
        return _skipped(name, error)
    if dtype not in kernel.dtypes:
        return _skipped(name, f"{where} has no {dtype}")
    return pytest.param(KernelTest(replace(kernel, only=dtype), where, settings), id=name)


def _skipped(name: str, reason: object) -> Any:
    return pytest.param(None, id=name, marks=pytest.mark.skip(reason=printable(str(reason))))
