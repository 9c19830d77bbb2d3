# The parts of launch/figures.py. Each writes the block of its name in the docs, and takes under ten
# minutes. OUT stands for a new folder. `show` adds figures of bench's rows, or a sweep's columns.
links:
  run:
    - overlap bench configs/links/headline.yaml
    - overlap bench configs/links/qwen3.yaml
    - overlap bench configs/links/dsv3.yaml
    - overlap bench configs/links/mixtral.yaml
no-traffic:
  run: [overlap bench configs/fast_link.yaml, overlap bench configs/fine.yaml]
model:
  run: [overlap bench configs/links/model.yaml]
blocks:
  run: [overlap bench configs/blocks.yaml bench.skew=1]
  show: [activation MiB]
trainer:
  run: [python launch/bench_trainer.py]
spares:
  run: [python launch/bench_spares.py bench.seconds=0.05]
two-hops:
  run:
    - overlap sweep configs/sweeps/deepseek_v3.yaml
    - >-
      overlap sweep configs/sweeps/deepseek_v3.yaml bench.tables=blocks model.heads=56
      'sweep.runtime.comm_sms=[8,20]' bench.rounds=5 bench.seconds=0
  show: [link_busy, step_ms, bound_ms, speed_up, hidden]
model-search:
  run:
    - >-
      python launch/check_model_search.py OUT configs/models/qwen3_30b_a3b.yaml
      --keys comm_sms chunks partition --rounds 1
host:
  run: [overlap bench configs/host.yaml]
  show: [over bare]
latency:
  run: [overlap bench configs/latency.yaml]
budget:
  run: [overlap sweep runtime.chunks=4]
  show: [step_ms, speed_up, link_gb_s, gemm_tflop_s]
lanes:
  run:
    - overlap bench runtime.comm_sms=4 runtime.mover=sms 'bench.tables=[lanes,scaling]'
    - overlap bench configs/partition.yaml
layer-search:
  run:
    - >-
      python launch/compare_search.py OUT configs/headline.yaml runtime.transport=host
      bench.rounds=3 bench.seconds=0
    - >-
      python launch/compare_search.py OUT configs/sweeps/qwen3.yaml runtime.transport=peer
      bench.rounds=3 bench.seconds=0
sm-rates:
  run: [overlap bench configs/sm_rates.yaml]
  show: [GB/s per SM]
experts:
  run: [overlap bench configs/experts.yaml]
  show: [of ceiling, MiB kept]
portable:
  run:
    - >-
      overlap bench configs/experts.yaml runtime.kernels=portable bench.skew=1
      'bench.shapes=[dsv3,qwen3]'
  show: [of ceiling]
cold-start:
  run: [python launch/bench_cold_start.py]
families:
  run: [python launch/bench_families.py --rounds 11]
decoding:
  run: [python launch/bench_decoding.py]
transformers:
  run: [overlap bench configs/qwen3.yaml]
  show: [peak MiB]
fp8:
  run: [overlap bench configs/fp8.yaml]
  show: [TFLOP/s]
fp8-loss:
  run: [python launch/bench_fp8_loss.py OUT]
megatron:  # needs megatron-core
  run: [python launch/bench_megatron.py]
checkpoints:
  run: [python launch/bench_checkpoints.py OUT]
  gpu: false
pretrained:
  run: [python launch/bench_pretrained.py OUT]
  gpu: false
