"""The reference model and trainer, and the benchmarks."""
