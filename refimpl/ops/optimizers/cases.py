"""What the optimizers' specs name."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Draft
from refimpl.core.axes import Reading
from refimpl.core.dtypes import round_to

_POWERS = {
    "grads": 1,
    "exp_avgs": 1,
    "exp_avg_sqs": 2,
    "max_exp_avg_sqs": 2,
    "state_sums": 2,
}  # of the gradient's scale


def measure_scalars(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """GradScaler's tensors, and old checkpoints' steps, have one element but may have a dimension."""
    for name in ("state_steps", "grad_scale", "found_inf"):
        if name in reading.shapes and math.prod(reading.shapes[name]) == 1:
            reading.shapes[name] = ()


def first_step(draft: Draft) -> None:
    for name in draft.values.keys() & _POWERS.keys() - {"grads"}:
        draft.values[name] = [np.zeros(each.shape) for each in draft.values[name]]
    draft.values["state_steps"] = [np.ones(()) for _ in draft.values["state_steps"]]


def scale_gradients(draft: Draft, by: float) -> None:
    for name in draft.values.keys() & _POWERS.keys():
        draft.values[name] = [np.asarray(each * by ** _POWERS[name]) for each in draft.values[name]]


def fill_state(draft: Draft) -> None:
    """Scale the gradients as GradScaler's loss does, and give a skipped step its reason."""
    values = draft.values
    if "grad_scale" in values:
        values["grads"] = [np.asarray(each * values["grad_scale"]) for each in values["grads"]]
    if "found_inf" in values:
        values["found_inf"] = np.array(float(draft.recipe["found"]))
        overflowed = next((each for each in values["grads"] if each.size), None)
        if draft.recipe["found"] == 1 and overflowed is not None:
            overflowed.flat[-1] = np.inf
    for name in values.keys() & {name for name, power in _POWERS.items() if power == 2}:
        values[name] = [np.asarray(np.abs(each)) for each in values[name]]  # no sum of squares is −inf


def next_step(values: dict[str, Any], rng: np.random.Generator) -> None:
    """New gradients, half as large as the last, so that amsgrad's maximum starts to matter."""
    scale = 1.0 if values.get("grad_scale") is None else float(values["grad_scale"])
    skipped = values.get("found_inf") is not None and values["found_inf"] == 1
    for i, grad in enumerate(values["grads"]):
        size = np.nan_to_num(np.abs(grad.astype(np.float64)), posinf=0.0) * (1.0 if skipped else scale) / 2
        values["grads"][i] = round_to(size * rng.uniform(-1, 1, grad.shape), grad.dtype.name)
    values["state_steps"] = [np.asarray(step + 1) for step in values["state_steps"]]
