"""A benchmark as JSON. docs/formats.md describes the keys."""

import json
from dataclasses import asdict
from typing import Any

from accel.benchmarks.results import Benchmark, Machine, Race, Result, Timing, mean_ratios, mean_share

FORMAT = 1


def as_json(benchmark: Benchmark) -> bytes:
    request = benchmark.request
    document = {
        "format": FORMAT,
        "status": benchmark.status,
        "interrupted": benchmark.interrupted,
        "target": request.target,
        "seed": request.seed,
        "seconds": round(benchmark.seconds, 2),
        **(benchmark.machine._asdict() if benchmark.machine else dict.fromkeys(Machine._fields)),
        "hardware": benchmark.hardware,
        "results": [_result(each) for each in benchmark.results],
        "groups": [_group(*names, races) for names, races in benchmark.groups().items()],
    }
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


def _result(result: Result) -> dict[str, Any]:
    names = ("name", "group", "op", "kernel", "backend", "device", "dtype", "status", "detail")
    return {name: getattr(result, name) for name in names} | {name: _race(each) for name, each in result.races.items()}


def _race(race: Race) -> dict[str, Any]:
    return {
        "flops": race.flops,
        "bytes": race.bytes,
        "limit": race.limit,
        "share": race.share(),
        "time": race.own and asdict(race.own),
        "peers": {name: asdict(each) for name, each in race.peers.items() if isinstance(each, Timing)},
        "refusals": {name: each for name, each in race.peers.items() if isinstance(each, str)},
        "ratios": race.ratios(),
    }


def _group(group: str, kernel: str, direction: str, races: list[Race]) -> dict[str, Any]:
    def means(measure: str) -> dict[str, Any]:
        share, ratios = mean_share(races, measure), mean_ratios(races, measure)
        return {"share": share and asdict(share), "ratios": {name: asdict(each) for name, each in ratios.items()}}

    return {"group": group, "kernel": kernel, "direction": direction, **means("median"), "queued": means("unhindered")}
