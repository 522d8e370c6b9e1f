"""From a call to its expected results, and from a kernel's results to a verdict."""
