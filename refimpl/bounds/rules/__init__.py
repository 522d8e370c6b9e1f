"""What each numpy function does to the errors. Importing a file enters its rules in the table."""

from refimpl.bounds.rules import compositions, conditions, elementwise, indexing, products, ranking, reductions, softmax  # noqa: F401
