"""The written workloads, and each operator's peers. `large` ones fill an accelerator; the others suit a CPU."""

from accel.benchmarks.workload import Method, Workload
from accel.core.discovery import modules_of

_FAMILIES = modules_of(__name__)

METHODS: dict[str, Method] = {op: method for family in _FAMILIES for op, method in family.METHODS.items()}


def workloads(large: bool) -> list[Workload]:
    return [each for family in _FAMILIES for each in family.workloads(large)]
