import copy

import pytest
import torch
import torch.nn.functional as F

import accel
import refimpl

SETTINGS = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"betas": (0.8, 0.9), "lr": torch.tensor(0.0625)}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]
EACH = pytest.mark.parametrize(("name", "settings"), SETTINGS)


def parameters():
    torch.manual_seed(0)
    tensors = [
        torch.randn(3, 4).double().T,
        torch.zeros(0).double(),
        torch.randn(2, dtype=torch.cdouble),
        torch.ones(1),
    ]
    return [torch.nn.Parameter(each) for each in tensors]


def advance(optimizer, seeds):
    """The last parameter never has a gradient."""
    params = optimizer.param_groups[0]["params"]
    for seed in seeds:
        torch.manual_seed(seed)
        for param in params[:-1]:
            param.grad = torch.randn(param.shape, dtype=param.dtype)
        optimizer.step()
    return params


def handed_over(source, kind, settings, edit=lambda saved: saved):
    params = [torch.nn.Parameter(each.detach().clone()) for each in source.param_groups[0]["params"]]
    optimizer = kind(params, **settings)
    optimizer.load_state_dict(edit(copy.deepcopy(source.state_dict())))
    return optimizer


@EACH
@pytest.mark.parametrize("ours_first", [False, True])
def test_state_dicts_go_both_ways(name, settings, ours_first):
    kinds = [getattr(torch.optim, name), getattr(accel.optim, name)]
    expected = advance(kinds[0](parameters(), **settings), range(6))
    first = kinds[ours_first](parameters(), **settings)
    advance(first, range(3))
    torch.testing.assert_close(advance(handed_over(first, kinds[not ours_first], settings), range(3, 6)), expected)


@EACH
def test_an_old_state_dict_loads_and_works_with_a_scaler(name, settings):
    def aged(saved):
        for state in saved["state"].values():
            state["step"] = int(state["step"])
        for key in ("fused", "foreach", "capturable", "differentiable"):
            saved["param_groups"][0].pop(key, None)
        return saved

    theirs = getattr(torch.optim, name)(parameters(), **settings)
    advance(theirs, range(2))
    ours = handed_over(theirs, getattr(accel.optim, name), settings | {"fused": True}, aged)
    for optimizer in (ours, theirs):
        scaler, first = torch.amp.GradScaler("cpu"), optimizer.param_groups[0]["params"][0]
        optimizer.zero_grad()
        scaler.scale(first.square().sum()).backward()
        scaler.step(optimizer)
    torch.testing.assert_close(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])


def loss_curve(kind, device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    body = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = torch.nn.Sequential(torch.nn.Embedding(20, 32), body, torch.nn.Linear(32, 20)).to(device)
    optimizer = kind(model.parameters(), lr=3e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=61)
    scaler, losses, scales = torch.amp.GradScaler(device, growth_interval=10), [], []
    for step in range(60):
        tokens = torch.randint(20, (8, 12)).to(device)
        loss = F.cross_entropy(model(tokens).mT, (tokens + 1) % 20)
        optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if step in (7, 30) else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        losses.append(loss.item())
        scales.append(scaler.get_scale())
    return torch.tensor(losses), scales, {int(state["step"]) for state in optimizer.state.values()}


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_a_transformer_trains_as_with_torch_s_adamw(device):
    (ours, *our_rest), (theirs, *their_rest) = (loss_curve(each.optim.AdamW, device) for each in (accel, torch))
    assert ours[-1] < ours[0] / 20
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert our_rest == their_rest
    assert our_rest[1] == {58}


def test_closures_hooks_and_version_counters_work():
    param = torch.nn.Parameter(torch.ones(3))
    optimizer, calls = accel.optim.Adam([param]), []
    optimizer.register_step_post_hook(lambda *_: calls.append(param._version))

    def closure():
        param.sum().backward()
        return 7

    assert (optimizer.step(closure), calls) == (7, [1])


def test_a_sparse_gradient_is_refused_before_anything_changes():
    dense, sparse = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    dense.grad, sparse.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(refimpl.InvalidInput, match="sparse"):
        accel.optim.Adagrad([{"params": [dense]}, {"params": [sparse]}]).step()
    assert dense.eq(1).all()


@pytest.mark.parametrize("amsgrad", [False, True])
def test_large_small_and_strided_tensors_share_one_step(amsgrad):
    def stepped(kind):
        torch.manual_seed(0)
        tensors = [torch.randn(5), torch.randn(4_500_001), torch.randn(600, 500).T, torch.randn(()), torch.ones(1)]
        return advance(kind([torch.nn.Parameter(each) for each in tensors], lr=0.1, amsgrad=amsgrad), range(2))

    torch.testing.assert_close(stepped(accel.optim.Adam), stepped(torch.optim.Adam))


def test_state_that_is_replaced_between_steps_is_used():
    def stepped(kind):
        optimizer = kind(parameters())
        first = advance(optimizer, range(2))[0]
        optimizer.state[first] |= {"exp_avg": torch.ones_like(first), "step": torch.tensor(9.0, dtype=torch.float64)}
        return advance(optimizer, [2])

    torch.testing.assert_close(stepped(accel.optim.Adam), stepped(torch.optim.Adam))


def test_a_compiled_step_does_the_same():
    def stepped(wrap):
        torch.manual_seed(0)
        optimizer = accel.optim.Adam([torch.nn.Parameter(torch.randn(5)) for _ in range(6)], lr=0.1)
        optimizer.step = wrap(optimizer.step)
        return advance(optimizer, range(3))

    torch.compiler.reset()
    torch.testing.assert_close(
        stepped(lambda step: torch.compile(step, backend="aot_eager")), stepped(lambda step: step)
    )
