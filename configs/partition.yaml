# What the experts lose to a smaller compute lane, at DeepSeek-V3's expert size.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 32, top_k: 8, dtype: bf16}
bench: {tokens: 8192, tables: [lanes], rounds: 6, seconds: 0.3}
sweep:
  runtime.comm_sms: [8, 20]
