# Qwen3-30B-A3B cut to 4 layers, on one GPU: transformers' own experts against ours.
model:
  hidden_size: 2048
  intermediate_size: 768
  num_experts: 128
  top_k: 8
  layers: 4
  heads: 32
  dtype: bf16
train: {global_batch: 8, seq_len: 2048}
bench: {tables: [transformers]}
