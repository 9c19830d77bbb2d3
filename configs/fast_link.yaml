# A Qwen3-30B-A3B layer as one of eight ranks, over the GPU's own memory, against no traffic at all.
model: {hidden_size: 2048, intermediate_size: 768, num_experts: 128, top_k: 8}
runtime: {mirror: 8, transport: peer}
bench: {tables: [local], tokens: 8192}
