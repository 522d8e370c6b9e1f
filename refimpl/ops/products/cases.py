"""What the specs of addmm and baddbmm name."""

from typing import Any

import numpy as np

from refimpl.cases.distributions import DISTRIBUTIONS, Draft
from refimpl.core.dtypes import FORMATS, round_to
from refimpl.core.operators import UPSTREAM

_END_TERM = 384.0  # a factor whose square is over twice float16's largest number
_OTHER_TERMS = 4.0


def redraw_factors(draft: Draft, using: str, **parameters: Any) -> None:
    """Both factors from one distribution, whatever the operator calls them."""
    for name in _factors(draft):
        rng = np.random.default_rng([draft.recipe["seed"], *name.encode()])
        own = Draft(draft.recipe, draft.facts, rng)
        draft.values[name] = DISTRIBUTIONS[using](own, draft.shapes[name], draft.dtypes[name], **parameters)


def unbalance_factors(draft: Draft) -> None:
    """The product stays ordinary, but a detour through a type of less range loses both factors."""
    left, right = _factors(draft)
    shift = FORMATS[draft.dtypes[left]].largest ** 0.25
    draft.values[left], draft.values[right] = draft.values[left] * shift, draft.values[right] / shift


def oppose_end_terms(draft: Draft) -> None:
    """However the sum is split, a part of it overflows in float16, though the whole is ordinary."""
    left, right = _factors(draft)
    a, b = (_OTHER_TERMS * draft.values[name] for name in (left, right))
    if a.shape[-1] > 1 and a.shape[-1] == b.shape[-2]:
        a[..., [0, -1]], b[..., 0, :], b[..., -1, :] = _END_TERM, _END_TERM, -_END_TERM
    draft.values[left], draft.values[right] = a, b


def cancel_product(draft: Draft) -> None:
    """The result is then small beside the product, and shows whether that was rounded before the addition."""
    a, b = (round_to(draft.values[name], draft.dtypes[name]).astype(np.float64) for name in _factors(draft))
    product, beta = draft.facts["alpha"] * (a @ b), draft.facts["beta"]
    if beta and product.shape == draft.shapes["input"]:
        draft.values["input"] = (draft.values["input"] / 16 - product) / beta


def spoil_unread_input(draft: Draft) -> None:
    """With beta=0, callers pass `torch.empty`."""
    if draft.facts["beta"] == 0:
        draft.values["input"] = np.resize([np.nan, np.inf, -np.inf], draft.shapes["input"])


def _factors(draft: Draft) -> list[str]:
    return [name for name in draft.shapes if name not in ("input", UPSTREAM)]
