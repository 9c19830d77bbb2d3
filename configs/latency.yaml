# A small step of the headline layer: as it is, with a fixed capacity, and in a CUDA graph.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 32, top_k: 8, dtype: bf16}
runtime: {mirror: 4, comm_sms: 8, chunks: 1, capacity_factor: 1.25}
bench: {tokens: 128, tables: [latency], seconds: 0.05}
sweep:
  runtime.transport: [host, peer]
