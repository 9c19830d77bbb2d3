# DeepSeek-V3's experts, eight to each of eight ranks, mirrored at the rates of NVLink.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 64, top_k: 8}
runtime: {mirror: 8, transport: peer}
bench: {tables: links, tokens: 4096, rounds: 5, seconds: 0.1}
sweep:
  runtime.link_gb_s: [350, 160]
