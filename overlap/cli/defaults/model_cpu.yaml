# The same, small enough for a CPU.
model: {layers: 2, vocab_size: 1024}
runtime: {mirror: 8, transport: peer}
train: {seq_len: 32, microbatches: 2}
bench: {tokens: 32, rounds: 3}
