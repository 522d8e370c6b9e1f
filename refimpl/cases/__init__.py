"""Making cases.

A *recipe* is a case's structure: a flat dict of knobs such as `L`, `is_causal` or `layout:key`. A `Space` holds the
values that each knob may take for one kernel. Recipes come from `plan`, by construction, and from `drawing`, by
Hypothesis. `build` turns one into a `Case`, filling its tensors from the recipe's seed.
"""
