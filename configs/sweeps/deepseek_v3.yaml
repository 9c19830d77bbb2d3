# overlap sweep configs/sweeps/deepseek_v3.yaml
# One rank of DeepSeek-V3's own set-up: 8 nodes of 8 H800s, and 4 nodes a token.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 256, top_k: 8, layers: 2}
router: {groups: 8, top_groups: 4}
runtime: {mirror: 64, ranks_per_node: 8, link_gb_s: h800_nvlink, network_gb_s: 400g}
train: {seq_len: 4096, microbatches: 8}  # for bench.tables=blocks
bench: {tokens: 4096}
cluster: {nodes: 8}
sweep:
  runtime.comm_sms: [4, 6, 8, 12, 16, 20, 24, 32]
