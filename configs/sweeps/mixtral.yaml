# overlap sweep configs/sweeps/mixtral.yaml
# A layer of Mixtral-8x7B on one of 8 mirrored ranks, over a slow and a fast link.
model: {hidden_size: 4096, intermediate_size: 14336, num_experts: 8, top_k: 2}
runtime: {mirror: 8}
bench: {tokens: 8192}
cluster: {nodes: 1}
sweep:
  runtime.transport: [host, peer]
  runtime.comm_sms: [2, 4, 8, 12, 16, 20, 24, 32]
