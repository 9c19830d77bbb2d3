# Models that `model.transformers` knows without a network, by their names on the hub. Each has the
# sizes in which it differs from the defaults of transformers' config class.
Qwen/Qwen3-30B-A3B:
  model_type: qwen3_moe
  num_hidden_layers: 48
  head_dim: 128
  norm_topk_prob: true
  rope_theta: 1000000.0
openai/gpt-oss-20b:
  model_type: gpt_oss
  num_hidden_layers: 24
  num_local_experts: 32
mistralai/Mixtral-8x7B-v0.1:
  model_type: mixtral
