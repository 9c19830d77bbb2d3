"""`overlap.trace`: recording a step, accounting for its time, and summing that up."""
