"""Print docs/api.md from the docstrings, which are in Google's style. `make docs` runs this."""

import inspect
import re
from pathlib import Path

import griffe
from generate_operators import table

import accel
import refimpl
from accel.models.audit_report import Audit
from accel.models.comparison import Comparison
from accel.models.patching import Patch
from accel.optimizing.api import Changes
from refimpl.core.operators import built_in_names
from refimpl.verdict.check import Expected

HEAD = """# Python API

Generated from the docstrings by `make docs`. Each [operator](operators.md) is a function in both packages too. The
classes without a package's name are only returned, and are not for importing."""
METHODS = {accel.Grader: ["grade", "close"], accel.Grade: ["to_json"], accel.Report: ["to_json"], Changes: ["undo"]}
TABLES = {"parameters": "Argument", "attributes": "Attribute"}


def public():
    """Each name with its object, in the page's order."""
    found = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (accel, refimpl)
        for name in package.__all__
        if name not in built_in_names()
    }
    found["refimpl.strategies.cases"] = found.pop("refimpl.strategies").cases
    found = dict(sorted(found.items(), key=lambda pair: pair[0].lower()))
    found |= {each.__name__: each for each in (Audit, Changes, Comparison, Expected, Patch)}
    for name, each in found.items():
        yield name, each
        yield from ((f"{name}.{method}", getattr(each, method)) for method in METHODS.get(each, ()))


def parameters(value):
    """None unless users call it."""
    if not (inspect.isfunction(value) or value is accel.Grader):
        return None
    return [x.replace(annotation=x.empty) for x in inspect.signature(value).parameters.values() if x.name != "self"]


def parts(value):
    return griffe.Docstring(inspect.getdoc(value)).parse("google", warnings=False, returns_named_value=False)


def one_line(text):
    return " ".join(text.split())


def part_lines(part):
    kind = part.kind.value
    if kind in TABLES:
        return table([TABLES[kind], "Meaning"], [[f"`{x.name}`", one_line(x.description)] for x in part.value])
    if kind == "returns":
        return ["", f"**Returns:** {one_line(' '.join(x.description for x in part.value))}"]
    if kind == "raises":
        return ["", *(f"**Raises** `{x.annotation}`: {one_line(x.description)}" for x in part.value)]
    if kind == "examples":
        return ["", "```pycon", *(text for _, text in part.value), "```"]
    return ["", part.value]


def section(name, value):
    lines = ["", f"## {name}"]
    if (given := parameters(value)) is not None:
        lines += ["", f"`{name.split('.')[-1]}{inspect.Signature(given)}`"]
    return lines + [line for part in parts(value) for line in part_lines(part)]


def link(match):
    title = re.match("# (.*)", Path(__file__).with_name(match[2]).read_text())[1]
    return f"[{title}]({match[1]})"


def page():
    text = "\n".join([HEAD, *(line for each in public() for line in section(*each))]) + "\n"
    return re.sub(r"docs/((\w+\.md)(#[\w-]+)?)", link, text)


if __name__ == "__main__":
    print(page(), end="")
