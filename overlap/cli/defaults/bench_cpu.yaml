# Small enough for a CPU, where it shows that the variants agree. Nothing overlaps there.
model: {hidden_size: 256, intermediate_size: 128, num_experts: 16, top_k: 4}
runtime: {mirror: 4}
bench: {tokens: 512, rounds: 3, seconds: 0.05}
