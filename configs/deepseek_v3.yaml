# One MoE layer of DeepSeek-V3, with its 20 SMs for communication. The routed experts take 22.5 GB
# in bf16, and `overlap train` keeps eight times that, so spread them over 8 GPUs or more.
model:
  hidden_size: 7168
  intermediate_size: 2048
  num_experts: 256
  top_k: 8
  shared_experts: 1
  layers: 1
  heads: 56
  dtype: bf16
router:
  scores: sigmoid
  scale: 2.5
  groups: 8
  top_groups: 4
  fp32_logits: true
  bias_step: 1e-3
  balance_loss: 1e-4
runtime: {comm_sms: 20, chunks: 4}
train: {steps: 100, global_batch: 8, seq_len: 4096, lr: 2.2e-4}
bench: {tokens: 4096}
