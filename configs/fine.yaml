# Many very small experts on one rank: an eager step against the same step in a CUDA graph.
model: {hidden_size: 1536, intermediate_size: 256, num_experts: 128, top_k: 8}
bench: {tables: [local], tokens: 24576}
