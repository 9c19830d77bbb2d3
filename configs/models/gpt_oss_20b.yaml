# overlap sweep configs/models/gpt_oss_20b.yaml
# Four layers of gpt-oss-20b as one of 8 mirrored ranks: 6 micro-batches of 2 x 2048 tokens.
model: {transformers: openai/gpt-oss-20b, layers: 4, vocab_size: 1024}
runtime: {mirror: 8, transport: peer}
train: {seq_len: 2048, microbatches: 6, global_batch: 12, lr: 3e-4}
bench: {tables: [step], tokens: 4096, rounds: 3}
