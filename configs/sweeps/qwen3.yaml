# overlap sweep configs/sweeps/qwen3.yaml
# A layer of Qwen3-30B-A3B on one of 8 mirrored ranks, over a slow and a fast link.
model: {hidden_size: 2048, intermediate_size: 768, num_experts: 128, top_k: 8}
runtime: {mirror: 8}
bench: {tokens: 16384}
cluster: {nodes: 2}
sweep:
  runtime.transport: [host, peer]
  runtime.comm_sms: [2, 4, 8, 12, 16, 20, 24, 32]
