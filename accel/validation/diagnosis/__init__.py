"""From failing cases to faults: grouping, shrinking, and finding each one's cause."""
