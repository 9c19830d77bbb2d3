# overlap sweep configs/models/qwen3_30b_a3b.yaml
# Four layers of Qwen3-30B-A3B as one of 8 mirrored ranks: 6 micro-batches of 4 x 2048 tokens.
model: {transformers: Qwen/Qwen3-30B-A3B, layers: 4, vocab_size: 1024}
runtime: {mirror: 8, transport: peer}
train: {seq_len: 2048, microbatches: 6, global_batch: 24, lr: 3e-4}
bench: {tables: [step], tokens: 8192, rounds: 3}
