"""Running a kernel on cases, and explaining what goes wrong. docs/architecture.md follows a run through these files."""
