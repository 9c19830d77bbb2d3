# Four layers of Qwen3-30B-A3B as one of eight ranks, over 6 paired micro-batches of 4 x 2048 tokens.
model: {transformers: Qwen/Qwen3-30B-A3B, layers: 4, vocab_size: 1024}
runtime: {mirror: 8, transport: peer}
train: {seq_len: 2048, microbatches: 6, global_batch: 24}
bench: {tables: local, tokens: 8192, rounds: 5, seconds: 0}
sweep:
  runtime.link_gb_s: [350, 160, 50]
