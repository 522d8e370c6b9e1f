"""The Hypothesis strategy for a case's structure. It imports nothing but Hypothesis.

Hypothesis mixes constants from the imported modules into what it draws. So that a seed means the same cases anywhere,
the validator runs this file's text in a process of its own.
"""

import json
import sys
from collections.abc import Mapping, Sequence

import hypothesis
from hypothesis import strategies as st


def positions(pools: Mapping[str, Sequence[int]]) -> st.SearchStrategy[dict[str, int]]:
    """For each knob, a whole number from its (lowest, highest). They shrink towards the lowest."""
    return st.fixed_dictionaries({knob: st.integers(low, high) for knob, (low, high) in pools.items()})


def _draw_many(pools: Mapping[str, Sequence[int]], count: int, seed: int) -> list[dict[str, int]]:
    drawn: list[dict[str, int]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(positions(pools))
    def collect(example: dict[str, int]) -> None:
        drawn.append(example)

    collect()
    return drawn[1:]  # the first is always the simplest, which is among the constructed cases


if __name__ == "__main__":
    json.dump([_draw_many(*request) for request in json.load(sys.stdin)], sys.stdout)
