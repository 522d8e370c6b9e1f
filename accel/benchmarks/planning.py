"""Which workloads a run covers, what is on trial in each, and against which peers."""

import fnmatch
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from accel.benchmarks import dispatch_cost, families, oracle
from accel.benchmarks.from_spec import spec_workloads
from accel.benchmarks.results import Request
from accel.benchmarks.running import Operands
from accel.benchmarks.workload import COMPILE, Contender, Inputs, Method, Workload, calling, torch_peers
from accel.core.devices import present_devices
from accel.dispatch.registry import BUILT_IN, Kernel, make_kernel
from accel.dispatch.routes import dispatcher
from accel.dispatch.select import refusals_of
from accel.functions import FUNCTIONS
from accel.validation.selection import select
from refimpl.core.dtypes import parse_dtype
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.limits import Limits, parse_limits
from refimpl.core.operators import find_operator

ORACLE, PUBLIC, NO_PEERS = "oracle", "accel", "none"


@dataclass(frozen=True)
class Entry:
    workload: Workload
    dtype: str
    device: torch.device
    kernel: str
    own: Contender
    peers: Mapping[str, Contender]
    allow: frozenset[str] = frozenset()
    is_public: bool = True

    @property
    def name(self) -> str:
        return f"{self.workload.group}/{self.workload.label}/{self.dtype}"

    def operands(self, seed: int) -> Operands:
        arguments = self.workload.make(Inputs(self.device, self.dtype, seed))
        return Operands(find_operator(self.workload.op), arguments, self.workload.leaves)


def plan(request: Request) -> list[Entry]:
    entries = list(_oracle_entries(request) if request.target == ORACLE else _kernel_entries(request))
    for pattern in (*request.only, *request.skip):
        if not any(_matches(each, [pattern]) for each in entries):
            groups = listing(dict.fromkeys(each.workload.group for each in entries))
            raise InvalidInput(f"no workload's name holds {pattern!r}. --list shows them; the groups are {groups}.")
    known = dict.fromkeys(name for each in entries for name in each.peers)
    for name in set(request.peers) - {*known, NO_PEERS}:
        raise unknown("peer", name, [*known, NO_PEERS])
    wanted = [each for each in entries if (_matches(each, request.only) if request.only else not each.workload.is_long)]
    kept = [_with_peers(each, request) for each in wanted if not _matches(each, request.skip)]
    if not kept:
        raise InvalidInput("the flags leave no workload to run. --list, with fewer of them, shows the names.")
    return kept


def _matches(entry: Entry, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(entry.name, f"*{pattern}*") for pattern in patterns)


def _with_peers(entry: Entry, request: Request) -> Entry:
    """On a CPU each shape takes the compiler many seconds, so it has to be asked for."""
    names = set(entry.peers) - ({COMPILE} if entry.device.type == "cpu" else set())
    names = (set(request.peers) or names) - (set() if request.compile else {COMPILE})
    return replace(entry, peers={name: peer for name, peer in entry.peers.items() if name in names})


def _oracle_entries(request: Request) -> Iterator[Entry]:
    if any(value or value is False for value in request.limits.values()) or request.device not in (None, "cpu"):
        raise InvalidInput("the oracle runs on the CPU and has no limits; choose its workloads with --only or --op.")
    ops = {find_operator(op).name for op in request.ops}
    for each in oracle.workloads():
        if each.own and (each.op in ops or not ops):
            yield Entry(each, each.dtypes[0], torch.device("cpu"), ORACLE, each.own, each.method.peers)


def _kernel_entries(request: Request) -> Iterator[Entry]:
    is_public = request.target is None or request.target in BUILT_IN
    device = request.device or (present_devices()[0] if request.target is None else None)
    kernels = select(request.target, request.ops, device, request.limits)
    if is_public:
        kernels = list({k.operator: (_public(k, kernels, request), place) for k, place in kernels}.values())
    entries = [each for kernel, place in kernels for each in _entries(kernel, torch.device(place), request, is_public)]
    order = list(dict.fromkeys(each.group for each in _written(large=False)))
    yield from sorted(entries, key=lambda each: [*order, each.workload.group].index(each.workload.group))


def _public(kernel: Kernel, selected: Sequence[tuple[Kernel, str]], request: Request) -> Kernel:
    """The public function as a kernel. It refuses for itself, so its limits are only those that were asked for."""
    operator, siblings = kernel.operator, [each for each, _ in selected if each.operator is kernel.operator]
    dtypes = parse_limits(operator, dtypes=list(dict.fromkeys(dtype for each in siblings for dtype in each.dtypes)))
    limits = dtypes.narrowed(parse_limits(operator, **request.limits))
    limits = limits.narrowed(Limits(allow=frozenset().union(*(each.limits.allow for each in siblings))))
    made = make_kernel(_public_function(operator.name), operator, limits, request.target or PUBLIC)
    return replace(made, function=functools.partial(made.function, backend=request.target)) if request.target else made


def _public_function(op: str) -> Callable[..., Any]:
    return FUNCTIONS.get(op) or dispatcher(op)


@functools.cache
def _written(*, large: bool) -> list[Workload]:
    return [*families.workloads(large), *dispatch_cost.workloads(large)]


def _entries(kernel: Kernel, device: torch.device, request: Request, is_public: bool) -> list[Entry]:
    """The written workloads that are within the kernel's limits. With none, or with sizes listed, the spec's."""
    op, large = kernel.operator.name, device.type != "cpu"
    axes, options = request.limits.get("axes") or {}, dict(request.limits.get("options") or {})
    listed = {name: sizes for name, sizes in axes.items() if not isinstance(sizes, range)}
    written = [w for w in _written(large=large) if w.op == op and (request.target is None or not w.own) and not listed]
    entries = [
        _entry(w, dtype, kernel, device, is_public) for w in written for dtype in _dtypes(w.dtypes, kernel, request)
    ]
    if not is_public or axes or options or request.limits.get("layouts"):
        entries = [each for each in entries if not refusals_of(kernel, each.operands(request.seed).call, device)]
    if any(each.workload.method.sample for each in entries):
        return entries
    method = families.METHODS.get(op) or Method(torch_peers(op))
    return [
        _entry(workload, dtype, kernel, device, is_public)
        for dtype in _dtypes(("bfloat16" if large else "float32",), kernel, request)
        for workload in spec_workloads(kernel, dtype, listed | options, method, large)
    ]


def _dtypes(usual: Sequence[str], kernel: Kernel, request: Request) -> list[str]:
    asked = dict.fromkeys(map(parse_dtype, request.limits.get("dtypes") or usual))
    return [dtype for dtype in asked if dtype in kernel.dtypes] or kernel.dtypes[:1]


def _entry(workload: Workload, dtype: str, kernel: Kernel, device: torch.device, is_public: bool) -> Entry:
    if kernel.limits.grad is False or kernel.limits.clobbers:  # autograd would not let it overwrite a leaf
        workload = replace(workload, leaves=())
    own = workload.own or (calling(kernel.function) if is_public else Contender(functools.partial(_directly, kernel)))
    if is_public and not workload.own and workload.method.ready:
        own = Contender(
            functools.partial(workload.method.ready, backend=None if kernel.name == PUBLIC else kernel.name)
        )
    peers = dict(workload.method.peers)
    if not is_public and workload.op in FUNCTIONS:
        peers[PUBLIC] = calling(_public_function(workload.op))
    return Entry(workload, dtype, device, kernel.name, own, peers, kernel.limits.allow, is_public)


def _directly(kernel: Kernel, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """As the validator calls it, with no dispatch."""
    known = kernel.operator.defaults | kwargs
    sent = (*kernel.convention.options, *dict(kernel.convention.saved))
    return functools.partial(kernel.function, *args, **{name: known[name] for name in sent})
