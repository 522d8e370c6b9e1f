"""What `refimpl.define` returns."""

from typing import Any

from refimpl.bounds.carried import Carried
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import read_call, widened
from refimpl.core.operators import find_operator
from refimpl.defining.definition import Defined
from refimpl.defining.formulas import arranged
from refimpl.defining.references import evaluate


class Reference(str):
    """A defined operator's name, so that it can be given wherever one is asked for. Calling it gives the truth."""

    operator: Defined

    def __new__(cls, operator: Defined) -> "Reference":
        self = super().__new__(cls, operator.name)
        self.operator = operator
        vars(self).update(__name__=operator.name, __doc__=operator.spec.summary, __signature__=operator.signature)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operator = self.operator
        carried = next((each for each in (*args, *kwargs.values()) if isinstance(each, Carried)), None)
        if carried is not None:  # from inside another formula
            return arranged(operator, operator.formulas[0].run(operator.bind(args, kwargs)))
        call = read_call(operator, args, kwargs)
        return evaluate(call, widened(call))

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """The gradients, given the upstream gradient and then the forward's arguments."""
        if not self.operator.spec.differentiable:
            raise InvalidInput(f"{self} was defined without a backward.")
        return Reference(self.operator.backward)(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Reference, (self.operator,)


def reference_to(name: str) -> Reference:
    operator = find_operator(name)
    assert isinstance(operator, Defined)
    return Reference(operator)
