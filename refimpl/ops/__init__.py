"""The built-in operators. A spec names its family, which is one file here, or a folder where that would be too long.

The table takes a family's functions by their names. Only the first two kinds are required.

- `<op>` and `<op>_backward` are the definitions, in readable numpy. On the error-carrying array they give the bound.
- The functions that the spec names, for its constraints and its cases.
- `<op>_by_<way>` is a further honest formula, which widens the bound. Where it does not apply it returns None.
- `<op>_bound` replaces the bound of the formulas. It takes a `Model` and the arguments, all finite, and returns an
  `Inexact` in the place of each result: the error just before that result is stored.
- `<op>_in_stages` is the operator as its kernels compute it, for the noisy array. Rounding is sampled on it where the
  operator, or a formula that calls it, is too deep for a worst case.
- `mistakes` has known wrong formulas, for diagnosis.

A folder has these in `reference.py`, `cases.py`, `bounds.py`, `stages.py` and `mistakes.py`. Numba versions have their
operators' names, and lie apart so that small calls never load numba: in `<family>_jit.py`, or in the folder's `jit.py`.
"""
