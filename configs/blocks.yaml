# Two transformer blocks of the headline shape, attention included, over 8 micro-batches.
model:
  {hidden_size: 7168, intermediate_size: 2048, num_experts: 32, top_k: 8, layers: 2, heads: 56}
runtime: {mirror: 4}
train: {seq_len: 4096, microbatches: 8}
bench: {tables: blocks, tokens: 8192, rounds: 3}
sweep:
  bench.skew: [1, 4]
