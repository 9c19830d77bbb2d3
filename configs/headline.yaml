# One of four ranks, mirrored over PCIe, with DeepSeek-V3's experts. Traffic and maths take about
# equally long. `overlap bench` uses the same settings on a GPU when it is given no file.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 32, top_k: 8, dtype: bf16}
runtime: {mirror: 4}
bench: {tokens: 8192}
