# The first calls compile their kernels, and the baselines theirs.
runtime: {timeout: 120}
bench: {rounds: 5, seconds: 0.1}
