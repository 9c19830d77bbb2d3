"""Runs at the start of every Python process that a test starts on a machine with no GPU."""

import gc

# Importing torch makes a million objects and little garbage, but would collect a thousand times.
gc.set_threshold(50_000)
