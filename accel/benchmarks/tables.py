"""A benchmark for a terminal: a table for each group, what failed, and the geometric means last."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console

from accel.benchmarks.results import COPY, FASTEST, Benchmark, Mean, Race, Result, Timing, mean_ratios, mean_share
from accel.core.text import counted, printable
from accel.reports.terminal import say

_LONGEST_REASON = 160
_INTENSE = 10  # operations for each byte, from which the rate of those says more than the bandwidth
_KEY = (
    "± is half the distance between the quartiles. A ratio above 1 means that the kernel is faster than the peer.",
    "* The device waited for the host. `queued` is the time, and share of the limit, once the host is ahead.",
)


def show(benchmark: Benchmark, console: Console) -> None:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in benchmark.results:
        groups.setdefault((result.group, result.kernel), []).append(result)
    for (group, kernel), results in groups.items():
        peers = list(dict.fromkeys(peer for each in results for peer in each.peers))
        own = ["verdict", "backend", "", "median", "host", "rate", "limit", "queued", "peak"]
        rows = [row for each in results for row in _rows(each, peers)]
        _show_table(console, [f"{group} · {kernel}", *own, *peers], rows)
    for line in _refusals(benchmark.results):
        say(console, printable(line))
    for result in (each for each in benchmark.results if each.status == "fail"):
        say(console, printable(f"FAIL  {result.name} · {result.kernel}: {result.detail}"), "bold red")
    if timed := benchmark.groups():
        say(console, "\n".join(["", *_KEY[: 1 + any(each != "cpu" for each in benchmark.hardware)], ""]))
        headings = ["geometric mean (least)", "kernel", "", "n", "limit", FASTEST, "queued", "each peer"]
        _show_table(console, headings, [[*names, *_means(races)] for names, races in timed.items()])
    for line in _machine(benchmark):
        say(console, printable(line))
    counts = ", ".join(f"{n} {status}" for status, n in Counter(each.status for each in benchmark.results).items())
    ending = f"Workloads: {counts or 'none'}. {benchmark.seconds:.0f} s, seed {benchmark.request.seed}."
    say(console, f"{benchmark.status.upper()}: {ending}", "green" if benchmark.status == "pass" else "bold red")


def show_names(benchmark: Benchmark, console: Console) -> None:
    rows = [[each.name, each.kernel, ", ".join(each.peers)] for each in benchmark.results]
    _show_table(console, ["workload", "kernel", "peers"], rows)


def _show_table(console: Console, headings: list[str], rows: Iterable[Sequence[str]]) -> None:
    """One line a row, however wide, and no column that is empty."""
    lines = [[printable(cell) for cell in [*row, *[""] * (len(headings) - len(row))]] for row in (headings, *rows)]
    widths = {i: max(map(len, column)) for i, column in enumerate(zip(*lines)) if any(column[1:])}
    for number, line in enumerate(lines):
        say(console, "  ".join(line[i].ljust(width) for i, width in widths.items()).rstrip(), "" if number else "bold")
    say(console, "")


def _rows(result: Result, peers: list[str]) -> Iterator[list[str]]:
    verdict = {"fail": "FAIL", "unjudged": ""}.get(result.status, result.status)
    start = [result.name.partition("/")[2], verdict, result.backend or ""]
    timed = [(direction, race, race.own) for direction, race in result.races.items() if race.own]
    for direction, race, own in timed:
        yield [*start, direction, *_own(race, own), *(_peer(race, name) for name in peers)]
    if not timed:
        yield start


def _own(race: Race, own: Timing) -> list[str]:
    amount, unit = (race.flops, "FLOP/s") if race.flops > _INTENSE * race.bytes else (race.bytes, "B/s")
    return [
        f"{_time(own.median)}{'*' * bool(own.queued)} ±{(own.high - own.low) / 2 / own.median:.0%}",
        _time(own.host) if own.host != own.median else "",
        _rate(amount / own.median, unit) if amount else "",
        _percent(race.share()),
        f"{_time(own.unhindered)} {_percent(race.share('unhindered'))}" if own.queued else "",
        "" if own.peak_bytes is None else f"{own.peak_bytes / 1e6:,.0f} MB",
    ]


def _peer(race: Race, name: str) -> str:
    timing = race.peers.get(name)
    if not isinstance(timing, Timing):
        return "refuses" if timing else ""
    return f"{_time(timing.median)}{'*' * bool(timing.queued)} {race.ratios()[name]:.2f}×"


def _means(races: list[Race]) -> list[str]:
    def both(mean: Mean | None, form: str, unit: str = "") -> str:
        return f"{mean.geometric:{form}}{unit} ({mean.least:{form}}{unit})" if mean else ""

    def against(measure: str) -> list[str]:
        return [both(mean_share(races, measure), ".0%"), both(mean_ratios(races, measure).get(FASTEST), ".2f", "×")]

    peers = [f"{name} {both(mean, '.2f', '×')}" for name, mean in mean_ratios(races).items() if name != FASTEST]
    queued = "" if against("unhindered") == against("median") else " ".join(against("unhindered"))
    return [str(len(races)), *against("median"), queued, ", ".join(peers)]


def _refusals(results: list[Result]) -> Iterator[str]:
    reasons = Counter((each.kernel, each.detail[:_LONGEST_REASON]) for each in results if each.status == "refused")
    for result in results:
        peers = (pair for race in result.races.values() for pair in race.peers.items())
        reasons.update({(name, why[:_LONGEST_REASON]): 1 for name, why in peers if isinstance(why, str)})
    for (name, why), count in reasons.items():
        yield f"{name} refuses {counted(count, 'workload')}: {why}"


def _machine(benchmark: Benchmark) -> Iterator[str]:
    if benchmark.machine is None:
        return
    for device, name in benchmark.machine.devices.items():
        rates = [
            f"copy {_rate(rate, 'B/s')}" if kind == COPY else f"{kind} product {_rate(rate, 'FLOP/s')}"
            for kind, rate in benchmark.hardware.get(device, {}).items()
        ]
        yield " · ".join([f"{device}: {name}", *rates])
    yield ", ".join(f"{name} {version}" for name, version in benchmark.machine.versions.items())


def _time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 9.995e-4 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def _rate(amount: float, unit: str) -> str:
    return (
        f"{amount / 1e9:.3g} G{unit}" if amount < 999.5e9 else f"{amount / 1e12:.{3 + (amount >= 999.5e12)}g} T{unit}"
    )


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
