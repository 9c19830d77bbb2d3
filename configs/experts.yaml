# The experts on one GPU, against compiled grouped_mm and the cuBLAS ceiling.
model: {dtype: bf16}
bench: {tables: [experts], shapes: [dsv3, qwen3, mixtral, fine], rounds: 6, seconds: 0.3}
sweep:
  bench.skew: [1, 4]
