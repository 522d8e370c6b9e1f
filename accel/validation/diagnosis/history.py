"""Finding the earlier calls that a failure needs."""

from accel.validation.diagnosis.experiments import Experiments, Failure
from refimpl.cases.space import Recipe

_LIKELIEST = 3


def with_history(lab: Experiments, failure: Failure) -> Recipe | None:
    """The failure's recipe with as few earlier calls as still fail it in a new process. None if no calls do."""
    recipe = failure.recipe
    if lab.is_same_failure(lab.run(recipe)):
        return recipe

    def fails_after(calls: list[Recipe]) -> bool:
        return lab.is_same_failure(lab.run(recipe | {"earlier": (*calls, *recipe["earlier"])}))

    usable = (each | {"dtype": space.dtype} for space, each in failure.history if not (each["invalid"] or each["huge"]))
    base = recipe | {"dtype": failure.space.dtype}
    calls = [
        {knob: value for knob, value in each.items() if value != base.get(knob) and knob != "earlier"}
        for each in usable
    ]
    for call in sorted(calls, key=len)[:_LIKELIEST]:  # a cache is most often spoiled by the call that is most alike
        if fails_after([call]):
            return recipe | {"earlier": (call, *recipe["earlier"])}
    if not calls or not fails_after(calls):
        return None
    step = (len(calls) + 1) // 2
    while len(calls) > 1 and not lab.is_spent:  # drop ever smaller runs of calls
        runs = (calls[:start] + calls[start + step :] for start in range(0, len(calls), step))
        fewer = next((each for each in runs if each and fails_after(each)), None)
        if fewer is None and step <= max(len(calls) // 8, 1):
            break
        calls, step = (fewer, min(step, (len(fewer) + 1) // 2)) if fewer else (calls, (step + 1) // 2)
    return recipe | {"earlier": (*calls, *recipe["earlier"])}
