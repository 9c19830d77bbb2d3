# Trains in seconds on a CPU. `overlap train` uses the same settings when it is given no file.
model: {hidden_size: 128, intermediate_size: 128, num_experts: 8, top_k: 2, layers: 2}
runtime: {comm_sms: 20, chunks: 4}
train: {steps: 50, global_batch: 8, seq_len: 128, lr: 1e-3, seed: 0}
