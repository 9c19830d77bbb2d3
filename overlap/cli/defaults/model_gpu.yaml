# For a model that is named on the command line: four layers, as one of eight mirrored ranks. With so
# few layers, its whole vocabulary would take most of the step.
model: {layers: 4, vocab_size: 1024}
runtime: {mirror: 8, transport: peer}
train: {seq_len: 2048, microbatches: 4}
bench: {tokens: 4096, rounds: 5}
