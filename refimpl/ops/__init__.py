"""The definitions: readable numpy in float64, one file for each family of operators."""
