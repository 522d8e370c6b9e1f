"""Print docs/operators.md from the specs. `make docs` runs this."""

import inspect

import refimpl
from refimpl.core.operators import all_operators
from refimpl.defining.references import numba_version

HEAD = """# Operators

Generated from `specs/` by `make docs`. Each operator is `refimpl.<name>` (the float64 reference) and
`accel.<name>` (dispatch to a kernel). One that has gradients also has `refimpl.<name>_backward(grad_output, ...)`,
which takes the forward's arguments after the upstream gradient. `refimpl.jit.<name>` is the reference's numba version
where the operator's section lists one, and the numpy code elsewhere.

In a shape, `*B` stands for any number of leading dimensions, whose product is `B`. An *extension* is an argument that
PyTorch's function lacks. Limits may name the axes and forms that are listed.
[PyTorch](pytorch.md#the-operators-meaning) has the conventions that are kept from it, such as a slope at a kink."""


def table(headings, rows):
    rows = [headings, ["---"] * len(headings), *rows]
    return ["", *("| " + " | ".join(row) + " |" for row in rows)] if len(rows) > 2 else []


def operand_row(spec, name, operand):
    shape = f"`{operand.shape}`"
    kind = f"list of {shape}" if operand.count else f"broadcasts to {shape}" if operand.broadcasts else shape
    words = spec.dtypes if name == spec.first else operand.dtypes or (spec.first,)
    notes = [operand.about, *[f"gradient: {operand.gradient}"] * bool(operand.gradient)]
    notes += ["in [{:g}, {:g}]".format(*operand.domain)] if operand.domain else []
    notes += ["updated in place"] * operand.in_place + ["*extension*"] * operand.extension
    dtypes = ", ".join(f"as `{word}`" if word in spec.operands else word for word in words)
    return [f"`{name}`", f"{kind}; {dtypes}", "; ".join(notes)]


def output_words(spec, name, output):
    notes = [f"`{output.shape}`"] * bool(output.shape.terms or output.shape.star)
    notes += [f"with `{output.when}`"] * bool(output.when)
    notes += ["no gradient"] * bool(spec.differentiable and not output.differentiable)
    return f"`{name}`, {output.about}" + f" ({', '.join(notes)})" * bool(notes)


def option_row(name, option):
    kind = " or ".join(f"`{choice!r}`" for choice in option.choices) or option.type
    return [f"`{name}`", kind, option.about + "; *extension*" * option.extension]


def numba_versions(operator):
    directions = zip(("forward", "backward"), operator.directions)
    called = [
        each for each in all_operators() if each.name in operator.formula.__code__.co_names and each is not operator
    ]
    borrowed = ", ".join(f"that of `{each.name}`, which it calls" for each in called if numba_version(each))
    return " and ".join(word for word, each in directions if numba_version(each)) or borrowed or "none"


def section(operator):
    spec, parameters = operator.spec, operator.signature.parameters
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()])
    aliases = "".join(f" Also `{alias}`." for alias in spec.aliases)
    meaning = inspect.getdoc(getattr(refimpl, spec.name)).partition(">>>")[0].strip()
    lines = ["", f"## {spec.name}", "", f"`{spec.name}{signature}`{aliases}", "", meaning]
    rows = [
        operand_row(spec, name, spec.operands[name]) if name in spec.operands else option_row(name, spec.options[name])
        for name in parameters
    ]
    lines += table(["Argument", "Takes", "Meaning"], rows)
    results = (output_words(spec, name, output) for name, output in spec.outputs.items())
    lines += ["", f"- **Returns:** {'; '.join(results)}."]
    lines += [f"- **`dtype=`** casts `{spec.first}` first. Kernels are sent the cast tensor."] * spec.casts
    axes = (f"`{name}` {a.about}" for name, a in spec.axes.items() if a.sizes or a.product)
    lines += [f"- **Axes:** {'; '.join(axes)}."]
    for name in spec.measured:
        choice = spec.choices[name]
        lines += [f"- **Form** `{name}`, {choice.about}: {', '.join(f'`{each!r}`' for each in choice.among)}."]
    lines += [f"- **numba version:** {numba_versions(operator)}."]
    lines += [f"- **Constraint** `{name}`: {each.says}." for name, each in spec.constraints.items()]
    lines += [f"- **Regression cases:** {', '.join(f'`{name}`' for name in spec.regressions)}."] * bool(
        spec.regressions
    )
    return lines


def page():
    return "\n".join([HEAD, *(line for operator in all_operators() for line in section(operator))]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
