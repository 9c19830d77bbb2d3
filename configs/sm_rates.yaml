# What an SM can move: dispatch and combine, mirrored over device memory, where only SMs limit them.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 256, top_k: 8, dtype: bf16}
runtime: {mirror: 8, transport: peer}
bench: {tokens: 8192, tables: [transfers], seconds: 0.05}
sweep:
  runtime.kernels: [auto, portable]
  runtime.comm_sms: [4, 8, 20]
