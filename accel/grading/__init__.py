"""A gate for generated kernels: one exam for a task, and a grade for each candidate."""
