"""The built-in operators, in a folder for each family.

- `reference.py` has the definitions, in readable numpy.
- `bounds.py` has a function for each operator. It takes a `Model` and the reference's arguments, all finite. It returns
  an `Inexact` in the place of each result: the error just before that result is stored.
- `jit.py` has numba versions, where loops help.
- `cases.py` has the functions that the specs name, if they name any.
- `mistakes.py` has known wrong formulas, for diagnosis.
"""
