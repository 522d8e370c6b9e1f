"""The pytest plugin. Every pytest run in the environment loads it, so it imports nothing until it meets a kernel."""

import secrets
from typing import Any

import pytest

_SEED = pytest.StashKey[int]()  # for the run, where neither the command line nor a test gives one
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "seed": ("--accel-seed", {"type": int, "metavar": "N", "help": "Repeat a run. By default each has a new seed."}),
    "device": ("--accel-device", {"metavar": "D", "help": "Any device that torch takes."}),
    "known": ("--accel-known", {"metavar": "FILE", "help": "A list of known failures."}),
    "suites": ("--accel-suite", {"action": "append", "metavar": "S", "help": "core, extreme or huge."}),
    "strict": ("--accel-strict", {"action": "store_true", "help": "Findings of the extreme suite are errors."}),
    "examples": ("--accel-examples", {"type": int, "metavar": "N", "help": "Random cases for each item."}),
    "budget": ("--accel-budget", {"metavar": "B", "help": "A time, such as 10m, or a number of cases, for each item."}),
    "quick": ("--accel-quick", {"action": "store_true", "help": "Run only the constructed cases."}),
    "fail_fast": ("--accel-fail-fast", {"action": "store_true", "help": "Stop an item at its first failure."}),
    "timeout": ("--accel-timeout", {"type": float, "metavar": "S", "help": "Seconds that one case may take."}),
    "isolate": ("--accel-no-isolate", {"action": "store_false", "help": "Run kernels in pytest's own process."}),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("accel", "kernel validation (accel.as_tests)")
    for name, (flag, details) in _OPTIONS.items():
        group.addoption(flag, dest=f"accel_{name}", default=None, **details)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_SEED] = getattr(config, "workerinput", {}).get("accel_seed", secrets.randbelow(10**6))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """xdist's workers share one seed."""
    node.workerinput["accel_seed"] = node.config.stash[_SEED]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    __tracebackhide__ = True
    if declaration := getattr(metafunc.function, "_accel_declaration", None):
        from accel.testing.collecting import parameters

        config = metafunc.config
        given = {name: value for name in _OPTIONS if (value := config.getoption(f"accel_{name}")) is not None}
        metafunc.parametrize(
            "accel_kernel", parameters(declaration, given, config.stash[_SEED], config.invocation_params.dir)
        )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """The seed, and what a passing item would otherwise keep quiet. Properties reach here from xdist's workers too."""
    reports = [each for kind in terminalreporter.stats.values() for each in kind if getattr(each, "when", "") == "call"]

    def noted(name: str) -> list[Any]:
        return sorted({value for each in reports for key, value in getattr(each, "user_properties", ()) if key == name})

    # An entry that is stale in one dtype may be needed in another.
    needed = tuple(part for reason in noted("accel_known") for part in reason.split("; "))
    lines = [f"warning: {each}" for each in noted("accel_warning")]
    lines += [f"stale: {each}" for each in noted("accel_stale") if not each.endswith(needed)]
    lines += [f"untested in some or all items: {'; '.join(each)}" for each in [noted("accel_untested")] if each]
    lines += [f"seed {seed} (repeat with --accel-seed={seed})" for seed in noted("accel_seed")]
    for line in lines:
        terminalreporter.write_line(f"accel: {line}")
