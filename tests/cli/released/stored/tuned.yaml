# Tuned on 1 x x86_64 CPU.
model:
  expert_dtype: bf16
  hidden_size: 16
  intermediate_size: 16
  num_experts: 4
  top_k: 2
  shared_experts: 0
  layers: 2
  heads: null
  dtype: auto
router:
  scores: softmax
  renormalize: true
  scale: 1.0
  groups: 1
  top_groups: null
  group_score_top: 2
  fp32_logits: false
  balance_loss: 0.0
  bias_step: null
runtime:
  comm_sms: 2
  partition: green
  transport: auto
  schedule: paired
  chunks: 1
  bytes_in_flight: null
  dispatch_dtype: auto
  capacity_factor: null
  confine_dense: auto
  ep_size: null
  pp_size: null
  ranks_per_node: null
  mirror: 2
  link_gb_s: null
  kernels: auto
  gemm_tile: 256
  expert_grads: mean
  timeout: 300.0
  device: cpu
train:
  steps: 50
  global_batch: 8
  seq_len: 128
  lr: 0.001
  seed: 0
  text: null
  microbatches: 1
  wrapper: ddp
  save_every: 0
bench:
  tables:
  - step
  - transfers
  - lanes
  tokens: 16
  shapes:
  - model
  skew: 1.0
  routing: null
  routing_layer: 0
  rounds: 1
  seconds: 0.0
tune:
  seconds: 120.0
cluster:
  nodes: null
  gpus_per_node: 8
  preset: h800
  node_gb_s: null
  network_gb_s: null
sweep: {}
