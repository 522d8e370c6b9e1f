"""`accel.optim` beside `torch.optim`, under schedulers, scalers and sharding."""

import math
import sys
import threading

import pytest
import torch
from support import python
from torch.optim import lr_scheduler as schedulers

import accel

DEVICES = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
CLASSES = pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad"])
STEPS = 105

SCHEDULES = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / 100),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 30),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [3, 50], 0.0),
    "ConstantLR": lambda o: schedulers.ConstantLR(o),
    "LinearLR": lambda o: schedulers.LinearLR(o, 0.1, 0.0, 100),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 1e-4),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [SCHEDULES[s](o) for s in ("ConstantLR", "LinearLR")], [2]),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 100, 0.5),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 50),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([SCHEDULES[s](o) for s in ("StepLR", "LinearLR")]),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=5),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.0, 0.1, 10, cycle_momentum="betas" in o.defaults),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 10),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, STEPS, cycle_momentum="betas" in o.defaults),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.0),
}


def beside_torchs(name, run, **tolerances):
    ours, theirs = (run(getattr(library.optim, name)) for library in (accel, torch))
    torch.testing.assert_close(ours, theirs, **tolerances)
    return ours


def parameter(device="cpu", dtype=torch.float32):
    return torch.nn.Parameter(torch.linspace(-1, 1, 6, device=device).to(dtype))


def test_every_scheduler_is_here():
    assert set(schedulers.__all__) - SCHEDULES.keys() == {"LRScheduler"}


@DEVICES
@CLASSES
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_is_followed_to_its_end_and_beyond(schedule, name, device):
    def run(kind):
        optimizer = kind([p := parameter(device)], lr=1e-3, weight_decay=0.1)
        scheduler = SCHEDULES[schedule](optimizer)
        for step in range(STEPS):
            p.grad = torch.full_like(p, math.sin(step) + 0.5)
            optimizer.step()
            scheduler.step(*[1.0] * (schedule == "ReduceLROnPlateau"))
        return p

    beside_torchs(name, run, rtol=0, atol=1e-4)


@DEVICES
@CLASSES
@pytest.mark.parametrize("found", [1.0, 2.0, 0.5, 8.0, math.nan])
def test_any_overflow_skips_the_step_and_its_count(found, name, device):
    optimizer = getattr(accel.optim, name)([p := parameter(device)])
    p.grad = torch.full_like(p, torch.inf)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor([found])
    optimizer.step()
    assert p.tolist() == parameter(device).tolist()
    assert not any(x.any() for x in optimizer.state[p].values())


@CLASSES
@pytest.mark.parametrize("fused", [None, False, True])
def test_hooks_under_a_scaler_see_what_torchs_see(fused, name):
    def run(kind):
        optimizer, scaler, seen = kind([p := parameter()], fused=fused), torch.amp.GradScaler("cpu"), []
        optimizer.register_step_pre_hook(lambda *_: seen.append(p.grad.clone().nan_to_num(posinf=0)))
        for factor in (1.0, torch.inf, 3.0):
            optimizer.zero_grad()
            scaler.scale(p.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return p, seen

    # Under torch 2.11 a scaler unscales for Adagrad itself, fused or not.
    unscales = getattr(getattr(torch.optim, name)([parameter()], fused=fused), "_step_supports_amp_scaling", False)
    assert unscales == bool(fused) or name == "Adagrad"
    assert beside_torchs(name, run)[1][0][0] == (65536 if unscales else 1)


@CLASSES
def test_a_later_group_starts_as_torchs_does(name):
    def run(kind):
        optimizer = kind([parameter()], lr=0.1, **{"initial_accumulator_value": 3.0} if name == "Adagrad" else {})
        optimizer.add_param_group({"params": [p := parameter()], "initial_accumulator_value": 9.0})
        p.grad = torch.ones(6)
        optimizer.step()
        return p

    ours = run(getattr(accel.optim, name))
    step = 0.1 / math.sqrt(3 + 1) if name == "Adagrad" else 0.1
    torch.testing.assert_close(ours, parameter() * (1 - 0.1 * 0.01 * (name == "AdamW")) - step)


@DEVICES
@CLASSES
@pytest.mark.parametrize("count", [1, 6])
def test_lazily_negated_gradients_and_parameters(count, name, device):
    def run(kind):
        params = [parameter(device) for _ in range(count - 1)]
        params.append(torch.nn.Parameter(torch._neg_view(parameter(device).detach())))
        optimizer = kind(params, lr=0.1, foreach=False)
        for step in range(5):  # by the fourth, the lists' form has been remembered
            for p in params:
                p.grad = torch.ones_like(p)
            params[0].grad = torch._neg_view(params[0].grad) if step > 2 else params[0].grad
            optimizer.step()
        return params

    beside_torchs(name, run)


def test_a_conjugated_gradient():
    def run(change):
        optimizer = accel.optim.Adam([p := parameter(dtype=torch.complex64)], lr=0.1)
        p.grad = change(torch.full_like(p, 1 + 2j).conj())
        optimizer.step()
        return p

    torch.testing.assert_close(run(lambda x: x), run(torch.resolve_conj))


def test_a_step_uses_no_more_threads_than_torch_may(monkeypatch):
    from accel.backends.numba import optimizer_loops

    asked, before = [], torch.get_num_threads()
    monkeypatch.setattr("refimpl._numba.threads.cores", lambda: 8)
    monkeypatch.setattr(optimizer_loops, "adam", lambda *_: asked.append(threading.get_ident()))
    p = torch.nn.Parameter(torch.zeros(1 << 22))
    p.grad = torch.ones_like(p)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            asked.clear()
            accel.optim.Adam([p]).step()
            assert len(asked) == threads
    finally:
        torch.set_num_threads(before)


def test_two_ranks_stay_together_under_fsdp(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the ranks meet on Linux's loopback device")
    done = python(__file__, tmp_path / "store", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr


def _sharded_training(kind, mesh, **settings):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))  # rank 1 gets less
    fully_shard(net, mesh=mesh)
    whole = torch.nn.Parameter(torch.ones(2))
    optimizer = kind([*net.parameters(), whole], lr=0.1, weight_decay=0.1, **settings)
    for step in range(4):
        optimizer.zero_grad()
        (net(torch.randn(3, 5) + mesh.get_rank()).square().sum() + whole.sum()).backward()
        optimizer.step()
        if step == 1:
            optimizer.load_state_dict(optimizer.state_dict())
    return [p.full_tensor() for p in net.parameters()], whole


def _unreduced_gradient(kind, mesh):
    """Tensor parallelism leaves each rank a share of a replicated parameter's gradient."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    p = torch.nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Replicate()]))
    p.grad = DTensor.from_local(
        torch.tensor([3.0, -1.0]) if mesh.get_rank() else torch.full((2,), -2.0), mesh, [Partial()]
    )
    kind([p], lr=0.1).step()
    return p.to_local()


def _scaled_training(kind, rank, **settings):
    """The second batch overflows on both ranks, so that found_inf adds up to 2, and the third on one alone."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.manual_seed(0)
    net = FullyShardedDataParallel(torch.nn.Linear(5, 7), device_id=torch.device("cpu"))
    optimizer, scaler = kind(net.parameters(), lr=0.1, **settings), ShardedGradScaler("cpu")
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(net(torch.randn(3, 5) + rank).square().mean()).backward()
        if step == 1 or (step, rank) == (2, 0):
            next(net.parameters()).grad[0] = torch.inf
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return list(net.parameters()), [int(state["step"]) for state in optimizer.state.values()]


def _rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name in ("Adam", "AdamW", "Adagrad"):
        ours, theirs = getattr(accel.optim, name), getattr(torch.optim, name)
        torch.testing.assert_close(_sharded_training(ours, mesh), _sharded_training(theirs, mesh, foreach=False))
        torch.testing.assert_close(_unreduced_gradient(ours, mesh), torch.tensor([-0.1, 0.1]))
        expected = _scaled_training(theirs, rank)
        assert expected[1] == [3]
        for fused in (None, True):
            torch.testing.assert_close(_scaled_training(ours, rank, fused=fused), expected)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(_rank, (sys.argv[1],), nprocs=2)
