# overlap sweep configs/sweeps/deepseek_v3.yaml
# One of 8 mirrored ranks, over a slow and a fast link, with a prediction for 64 H800s.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 256, top_k: 8}
router: {groups: 8, top_groups: 4}
runtime: {mirror: 8}
bench: {tokens: 4096}
cluster: {nodes: 8}
sweep:
  runtime.transport: [host, peer]
  runtime.comm_sms: [2, 4, 8, 12, 16, 20, 24, 32]
