"""Running a kernel on cases, and explaining what goes wrong. A run goes through these files:

1. `selection.py` turns a target and limits into kernels.
2. `refimpl/cases/` makes *recipes*: flat dicts of sizes, layouts, options and a seed.
3. `planning.py` makes one *unit* of work for each kernel and dtype. `run.py` runs the units here, in other processes or
   on a cluster. Within a unit, `search.py` puts the cases in order and adds its own, and `budget.py` says when to stop.
4. `trial.py` builds each case and sends it to the worker (`runtime/`). While it waits, `refimpl/verdict/answer_key.py`
   computes the truth.
5. `triage.py` explains the failures. In `diagnosis/`, `grouping.py` takes the clearest, has it shrunk and diagnosed,
   and lets it claim the others that have its cause.
6. `findings.py` saves the cases, `declaration.py` suggests limits, and `reports/` prints it all.
"""
