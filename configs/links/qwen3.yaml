# A Qwen3-30B-A3B layer as one of eight ranks, mirrored at the rates of NVLink.
model: {hidden_size: 2048, intermediate_size: 768, num_experts: 128, top_k: 8}
runtime: {mirror: 8, transport: peer}
bench: {tables: links, tokens: 8192, rounds: 5, seconds: 0.1}
sweep:
  runtime.link_gb_s: [350, 250, 160]
