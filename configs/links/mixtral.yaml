# A Mixtral 8x7B layer as one of eight ranks, mirrored at the rates of NVLink.
model: {hidden_size: 4096, intermediate_size: 14336, num_experts: 8, top_k: 2}
runtime: {mirror: 8, transport: peer}
bench: {tables: links, tokens: 4096, rounds: 5, seconds: 0.1}
sweep:
  runtime.link_gb_s: [350, 160]
