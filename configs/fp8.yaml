# FP8 beside bf16 on the headline shape: a product, the experts on one rank, the step, a dispatch.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 32, top_k: 8, dtype: bf16}
runtime: {mirror: 4, transport: auto, comm_sms: 4, chunks: 4}
bench: {tokens: 8192, tables: [fp8], rounds: 5, seconds: 0.3}
