# DeepSeek-V3's experts, eight to each of four ranks, mirrored over PCIe.
model: {hidden_size: 7168, intermediate_size: 2048, num_experts: 32, top_k: 8}
runtime: {mirror: 4, transport: host}
bench: {tables: links, tokens: 8192, rounds: 5, seconds: 0.1}
