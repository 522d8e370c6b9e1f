"""Making an operator from a spec and numpy functions: the built-in ones, and those that users define."""
