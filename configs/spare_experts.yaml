# The busiest of eight ranks under a real model's routing, with four spare slots on each.
model: {hidden_size: 4096, intermediate_size: 1536, num_experts: 32, top_k: 8}
runtime: {mirror: 8, mirror_rank: busiest, transport: peer, link_gb_s: 350, spare_experts: 4}
bench: {tables: step, tokens: 8192, routing: granite, routing_layer: 11, rounds: 3}
