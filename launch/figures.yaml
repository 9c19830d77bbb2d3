# The parts of launch/figures.py. A part's commands must end within ten minutes, and its `text` is the
# Jinja template of the block that has its name in the docs. There a part's name is the list of its
# results, as docs/figures/NAME.json has them: an entry for each table of a bench, or point of a sweep.
links:
  run:
    - overlap bench configs/links/headline.yaml
    - overlap bench configs/links/qwen3.yaml
    - overlap bench configs/links/dsv3.yaml
    - overlap bench configs/links/mixtral.yaml
  text: |
    | shape | link, GB/s | `local`, and its forward | `wire` | bound | step | **step / bound** | `serial` | `pytorch` | `auto`'s SMs, chunks |
    |---|---|---|---|---|---|---|---|---|---|
    {% for t in links %}
    | `{{ t.config }}` | {{ "PCIe, " if t.config == "headline" }}{{ t["link, GB/s"] | whole }} | {{ t.local | ms }}, {{ t["local forward"] | ms }} | {{ t.wire | ms }} | {{ t["bound, ms"] | number }} | {{ t.overlapped | spread }} | **{{ t["step / bound"] | number }}** | {{ t.serial | ms }} | {{ t.pytorch | ms }} | {{ "none" if "no partition" in t.runtime else t.comm_sms }}, {{ t.overlapped.chunks }} |
    {% endfor %}

no_traffic:
  run: [overlap bench configs/fast_link.yaml, overlap bench configs/fine.yaml]
  text: |
    | shape | `local` | step | step / `local` |
    |---|---|---|---|
    {% for t in no_traffic %}
    | {{ ["`qwen3`, one of 8 ranks over `peer`", "[`fine`](#the-experts), on one rank"][t.command] }} | {{ t.local | spread }} | {{ t.step | spread }} | {{ t["step / local"] | number }} |
    {% endfor %}

model:
  run: [overlap bench configs/links/model.yaml]
  text: |
    | link, GB/s | `local` | `forward_backward` | plain loop | **step / `local`** | step / plain loop | exposed traffic |
    |---|---|---|---|---|---|---|
    {% for t in model %}
    | {{ t["runtime.link_gb_s"] | whole }} | {{ t.local | ms }} | {{ t.step | spread }} | {{ t["plain loop"] | ms }} | **{{ t["step / local"] | number }}** | {{ t["step / plain loop"] | number }} | {{ t["exposed in a trace / step"] | percent }} |
    {% endfor %}

blocks:
  run: [overlap bench configs/blocks.yaml bench.skew=1]
  text: |
    {% set t = blocks | one %}
    | | ms | MiB of activations |
    |---|---|---|
    {% for name in ["compute", "serial", "chunked", "paired", "confined"] if name in t %}
    | {{ name }} | {{ t[name] | spread }} | {{ t[name]["activation MiB"] | whole if "activation MiB" in t[name] }} |
    {% endfor %}

    Pairing{{ ", here `confined`," if "those of confined" in t.notes[-1] }} **hides {{ t.hidden | percent }}** of the traffic, and is {{ t["speed-up over serial"] | number }}x faster than serial and {{ t["speed-up over chunked"] | number }}x faster than chunks alone.
    Over PCIe, {{ t | link }}.

trainer:
  run: [python launch/bench_trainer.py --steps 6]
  text: |
    {% set t, lora = trainer %}
    {% macro cells(row) %}{{ row | spread }} | {{ row["peak GiB"] | round(1) }}{% endmacro %}
    | ranks | step | ms | peak GiB | |
    |---|---|---|---|---|
    | one of 8, at 50 GB/s | a loop with `forward_backward` | {{ cells(t["loop"]) }} | |
    | | the adapted `Trainer` | {{ cells(t.Trainer) }} | {{ t["Trainer / loop"] | number }} times the loop |
    | one | full fine-tuning | {{ cells(lora.full) }} | |
    | | LoRA of rank 16 on the experts | {{ cells(lora.LoRA) }} | **{{ lora["stock PEFT / LoRA"] | number }}x** faster than stock PEFT |
    | | the same in stock PEFT | {{ cells(lora["stock PEFT"]) }} | |

spares:
  run: [python launch/bench_spares.py bench.seconds=0.03]
  text: |
    {% set layers, mean = spares | where(name="layer") | sort(attribute="imbalance"), spares | one(name="mean") %}
    | layers | busiest rank's picks over the mean | ms without copies | with them | under even routing | speed-up |
    |---|---|---|---|---|---|
    {% for kind, t in [("mildest", layers[0]), ("worst", layers[-1])] %}
    | the {{ kind }}, {{ t.title | lower }} | {{ t.imbalance | number }} | {{ t["without copies"] | ms }} | {{ t["with copies"] | ms }} | {{ t["even routing"] | ms }} | {{ t["speed-up"] | number }} |
    {% endfor %}
    | the mean of all {{ layers | length }} | {{ mean.imbalance | number }} | | {{ mean["over the even step"] | number }} times the even step | | **{{ mean["speed-up"] | number }}** |

    Under even routing the slots cost {{ (spares | one(name="even"))["the slots cost"] | percent(1) }}.

loads:
  run: [python launch/bench_loads.py]
  gpu: false
  text: |
    | slots | the mean of its 24 layers | the worst layer |
    |---|---|---|
    {% for t in loads %}
    | {{ t.slots | whole }} | {{ t.mean | number }} | {{ t.worst | number }} |
    {% endfor %}

two_hops:
  run:
    - overlap sweep configs/sweeps/deepseek_v3.yaml bench.rounds=5 bench.seconds=0.03
    - >-
      overlap sweep configs/sweeps/deepseek_v3.yaml bench.tables=blocks model.heads=56
      'sweep.runtime.comm_sms=[8,20]' bench.rounds=3 bench.seconds=0
  text: |
    {% set points = two_hops | where(command=0) %}
    {% set full = points | selectattr("link_busy", "ge", 0.9) | list %}
    | comm SMs | the network is busy, when only the transfers run | step | step / bound | speed-up over serial |
    |---|---|---|---|---|
    {% for p in points %}
    | {{ p["runtime.comm_sms"] | whole }} | {{ p.link_busy | percent }} | {{ p.step_ms | number }} | {{ (p.step_ms / p.bound_ms) | number }} | {{ p.speed_up | number }} |
    {% endfor %}

    {{ "**%d SMs keep the network 90%% busy**" % full[0]["runtime.comm_sms"] if full else "No budget keeps the network 90% busy" }}, where DeepSeek-V3 reserves 20.
    {% for p in two_hops | where(command=1) %}
    On {{ p["runtime.comm_sms"] | whole }} SMs, two paired blocks over 8 micro-batches hide {{ p.hidden | percent or "none" }} of the traffic ({{ p.step_ms | number }} ms against serial's {{ p.serial_ms | number }}).
    {% endfor %}

model_search:
  run:
    - >-
      python launch/check_model_search.py DIR configs/models/qwen3_30b_a3b.yaml
      --keys comm_sms chunks partition --rounds 1 --only search --exit-zero
  text: |
    | link, GB/s | `tune` took | and chose | its step | the best point | its step | `tune` is slower by | serial / best |
    |---|---|---|---|---|---|---|---|
    {% for t in model_search %}
    | {{ t["GB/s"] | whole }} | {{ t["tune took, s"] | whole }} s | `{{ t.notes[0].split()[:4] | join(" ") }}` | {{ t.tune | spread }} | `{{ t.notes[1] }}`, of {{ t.points }} | {{ t.best | spread }} | **{{ (1 + t["tune is slower by"]) | change }}** | {{ t["serial / best"] | number }} |
    {% endfor %}

exposed:
  run:
    - >-
      python launch/check_model_search.py DIR configs/models/qwen3_30b_a3b.yaml
      --only exposed --exit-zero
  text: |
    A trace's exposed time differs from the step's time minus `local` by at most {{ exposed | map(attribute="off by") | map("abs") | max | percent(1) }} of the step.

movers:
  run:
    - overlap bench bench.tables=transfers runtime.mover=sms runtime.comm_sms=8
  text: |
    {% set t = movers | one %}
    | GB/s each way | our kernels, on 8 SMs | the copy engines | ours / theirs |
    |---|---|---|---|
    {% for name in ["dispatch", "combine"] %}
    | {{ name }} | {{ t[name]["GB/s"] | whole }} | {{ t["copy engines"]["GB/s"] | whole }} | {{ t[name ~ " / copy engines"] | number }} |
    {% endfor %}

host:
  run: [overlap bench configs/host.yaml]
  text: |
    {% set t = host | one %}
    `bare` took {{ t.bare | spread }} ms.

    | forward and backward | ms | host cost | with the router: ms | host cost |
    |---|---|---|---|---|
    {% for name in ["one rank", "peer, chunks 1", "peer, chunks 4", "host, chunks 1", "host, chunks 4"] %}
    {% set routed = t[name ~ ", with the router"] %}
    | {{ name if loop.first else "one of 8 over `%s`, `chunks: %s`" % (name[:4], name[-1]) }} | {{ t[name] | spread }} | **{{ t[name]["over bare"] | round(1) }}** | {{ routed | ms }} | {{ routed["over bare"] | round(1) }} |
    {% endfor %}

latency:
  run: [overlap bench configs/latency.yaml]
  text: |
    | transport | no capacity | a [fixed capacity](graphs.md) | the same, in a CUDA graph | graph / no capacity |
    |---|---|---|---|---|
    {% for t in latency %}
    {% set graph = t["capacity, in a graph"] %}
    | `{{ t["runtime.transport"] }}` | {{ t["no capacity"] | spread }} | {{ t.capacity | spread }} | {{ graph | spread }} | {{ (graph.ms / t["no capacity"].ms) | number }} |
    {% endfor %}

budget:
  run: [overlap sweep runtime.chunks=4 bench.rounds=5 bench.seconds=0.1]
  pictures: true
  text: |
    | comm SMs | step | speed-up over serial, timed beside it | the link alone, GB/s | the experts alone, TFLOP/s |
    |---|---|---|---|---|
    {% for p in budget %}
    | {{ p["runtime.comm_sms"] | whole }} | {{ {"ms": p.step_ms, "low": p.step_ms_low, "high": p.step_ms_high} | spread }} | {{ p.speed_up | number }} | {{ p.link_gb_s | round(1) }} | {{ p.gemm_tflop_s | whole }} |
    {% endfor %}

lanes:
  run:
    - overlap bench runtime.comm_sms=4 runtime.mover=sms 'bench.tables=[lanes,scaling]'
    - overlap bench configs/partition.yaml
  text: |
    | comm SMs | the experts lose to the smaller lane | and to PCIe traffic beside them |
    |---|---|---|
    {% for t in lanes | where(name="lanes") %}
    | {{ t.comm_sms }} | {{ t["lost to the partition"] | percent(1) }} | {{ t.get("lost to traffic") | percent(1) }} |
    {% endfor %}

    {% set t = lanes | one(name="scaling") %}
    Ten times the tokens take {{ t["time grows by"] | round(1) }} times as long, and {{ t["memory grows by"] | round(1) }} times the memory.

layer_search:
  run:
    - >-
      python launch/compare_search.py DIR configs/headline.yaml runtime.transport=host
      bench.rounds=3 bench.seconds=0
    - >-
      python launch/compare_search.py DIR configs/sweeps/qwen3.yaml runtime.transport=peer
      bench.rounds=3 bench.seconds=0
  text: |
    | shape | link | best point | `tune` | `auto` | seconds: `tune`, sweep | `auto` against serial at 16, 128, 1024 and 4096 tokens |
    |---|---|---|---|---|---|---|
    {% for t in layer_search | where(name="final") %}
    | `{{ t.config }}` | `{{ ["host", "peer"][t.command] }}` | {{ t["the sweep's best, ms"] | number }} | {{ t.tune["over the best"] | change }} | {{ t.auto["over the best"] | change }} | {{ t["tune took, s"] | whole }}, {{ t["the sweep took, s"] | whole }} | {{ layer_search | where(name="small call", command=t.command) | map(attribute="auto / serial") | map("change") | join(", ") }} |
    {% endfor %}

sm_rates:
  run: [overlap bench configs/sm_rates.yaml]
  text: |
    | comm SMs | dispatch | portable | combine | portable |
    |---|---|---|---|---|
    {% for own in sm_rates | where("runtime.kernels", "auto") %}
    {% set other = sm_rates | one("runtime.kernels", "portable", "runtime.comm_sms", own["runtime.comm_sms"]) %}
    | {{ own["runtime.comm_sms"] }} |{% for name in ["dispatch", "combine"] %}{% for t in [own, other] %} {{ t[name]["GB/s per SM"] | round(1) }} |{% endfor %}{% endfor +%}
    {% endfor %}

experts:
  run: [overlap bench configs/experts.yaml]
  text: |
    {% macro share(row) %}{{ row | ms }} ({{ row["of ceiling"] | number }}){% endmacro %}
    | shape | loads | ours | `grouped_mm` | ceiling | MiB kept: ours, `grouped_mm` |
    |---|---|---|---|---|---|
    {% for t in experts %}
    | `{{ t.name.split()[1] }}` | {{ "even" if t["bench.skew"] == 1 else "%g to 1" % t["bench.skew"] }} | {{ share(t.ours) }} | {{ share(t.grouped_mm) }} | {{ t.ceiling | spread }} | {{ t.ours["MiB kept"] | whole }}, {{ t.grouped_mm["MiB kept"] | whole }} |
    {% endfor %}

portable:
  run:
    - >-
      overlap bench configs/experts.yaml runtime.kernels=portable bench.skew=1
      'bench.shapes=[dsv3,qwen3]'
  text: |
    {% macro share(row) %}{{ row | ms }} ({{ row["of ceiling"] | number }}){% endmacro %}
    | shape | portable | `grouped_mm` | ceiling |
    |---|---|---|---|
    {% for t in portable %}
    | `{{ t.name.split()[1] }}` | {{ share(t.ours) }} | {{ share(t.grouped_mm) }} | {{ t.ceiling | spread }} |
    {% endfor %}

cold_start:
  run: [python launch/bench_cold_start.py]
  text: |
    {% set t = cold_start | one %}
    With empty caches, a first forward and backward pass of the `qwen3` layer took {{ (t.auto.ms / 1000) | round(1) }} s on Hopper's own kernels and {{ (t.portable.ms / 1000) | round(1) }} s on the portable ones.

families:
  run: [python launch/bench_families.py --rounds 11]
  text: |
    {% macro errors(row) %}{{ "%.4f, %.4f" % (row["output error"], row["gradient error"]) }}{% endmacro %}
    | model | activation | stock | ours | speed-up | errors: stock | errors: ours |
    |---|---|---|---|---|---|---|
    {% for t in families %}
    | {{ t.title }} | {{ ["its own, with biases", "GELU", "squared ReLU", "clamped SwiGLU"][loop.index0] }} | {{ t.stock | ms }} | {{ t.ours | spread }} | **{{ t["speed-up"] | number }}** | {{ errors(t.stock) }} | {{ errors(t.ours) }} |
    {% endfor %}

decoding:
  run: [python launch/bench_decoding.py]
  text: |
    | tokens | µs | a copy's GB/s | share of that bandwidth |
    |---|---|---|---|
    {% for t in decoding | where(name="graph") %}
    | {{ t.title.split()[0] }} | {{ (1000 * t.experts.ms) | whole }} | {{ t["copy"]["GB/s"] | whole }} | {{ t["experts / copy"] | number }} |
    {% endfor %}

    | eager `generate`, with 4 layers | stock | ours | ours / stock |
    |---|---|---|---|
    {% for t in decoding | where(name="generate") %}
    | {{ t.title | lower }} | {{ t.stock | spread }} | {{ t.ours | spread }} | {{ t["ours / stock"] | number }} |
    {% endfor %}

transformers:
  run: [overlap bench configs/qwen3.yaml]
  text: |
    {% set t = transformers | one %}
    | forward and backward | ms | peak MiB |
    |---|---|---|
    | stock, with `grouped_mm` | {{ t.stock | spread }} | {{ t.stock["peak MiB"] | whole }} |
    | **parallelized** ({{ t["speed-up"] | number }}x) | {{ t.parallelized | spread }} | {{ t.parallelized["peak MiB"] | whole }} |

fp8:
  run: [overlap bench configs/fp8.yaml]
  text: |
    {% set product, alone, step, dispatch = fp8 %}
    | | bf16 | FP8 | speed-up |
    |---|---|---|---|
    {% for name, t in [
      ("one product: 8 groups of 4096 rows, N 4096, K 7168. bf16 is cuBLAS", product),
      ("the experts on one rank (`dsv3`), with all quantising of activations", alone),
      ("the overlapped step", step),
      ("a dispatch over `host`, with planning and packing", dispatch)] %}
    | {{ name }} | {{ t.bf16 | spread }} | {{ t.fp8 | spread }} | {{ t["speed-up"] | number }} |
    {% endfor %}

    The FP8 product reaches {{ product.fp8["TFLOP/s"] | whole }} TFLOP/s. Quantising the 32 experts' weights takes {{ alone["weights, once an optimizer step"] | ms }} ms more, once an optimizer step.
    Over PCIe, {{ step | link }}.

fp8_loss:
  run: [python launch/bench_fp8_loss.py DIR]
  text: |
    | runs | loss | gap | largest gap |
    |---|---|---|---|
    {% for t in fp8_loss %}
    | {{ t.title }} | {{ "%.3f, %.3f" % (t.first, t.second) }} | {{ t.gap | percent(1) }} | {{ t["largest gap"] | percent(1) }} |
    {% endfor %}

megatron:  # needs megatron-core
  run: [python launch/bench_megatron.py]
  text: |
    {% set t, own = megatron %}
    | experts | ms | over the adapter's |
    |---|---|---|
    {% for name, label in [
      ("adapt_megatron", "`adapt_megatron`"),
      ("SequentialMLP", "`SequentialMLP`, Megatron's only experts without Transformer Engine"),
      ("TEGroupedMLP", "`TEGroupedMLP`"),
      ("grouped_mm", "PyTorch's `grouped_mm` behind Megatron's dispatcher")] if name in t %}
    | {{ label }} | {{ t[name] | spread }} | {{ t[name]["over the first"] | number }} |
    {% endfor %}

    `runtime.experts` takes {{ own["runtime.experts"]["over the first"] | number }} times as long as `overlap.MoE`'s experts.

checkpoints:
  run: [python launch/bench_checkpoints.py DIR --device cpu]
  gpu: false
  text: |
    {% set t = checkpoints | one(name="wall time") %}
    | ms | with checksums | without | added |
    |---|---|---|---|
    {% for name in ["save", "load from disk", "load from cache"] %}
    | {{ name | replace("cache", "the page cache") }} | {{ t[name] | spread }} | {{ t[name ~ " unchecked"] | spread }} | {{ t[name]["checksums add"] | percent }} ({{ t[name]["quartile 1"] | percent }} to {{ t[name]["quartile 3"] | percent }}) |
    {% endfor %}
    | the call of a background save | {{ t.background | spread }} | | |

    A background save holds training up for {{ t["background / save"] | number }} of a plain save's time.

pretrained:
  run: [python launch/bench_pretrained.py DIR]
  gpu: false
  text: |
    {% set size = pretrained | one(name="model") %}
    | of {{ size.MB | whole }} MB, {{ size.experts | percent }} of them experts | load | save |
    |---|---|---|
    {% for case, label in [
      ("bf16", "from bf16"),
      ("fp8", "from FP8"),
      ("bf16-sharded", "from bf16, with `fully_shard`"),
      ("fp8-sharded", "from FP8, with `fully_shard`"),
      ("whole", "transformers' own load, and then `parallelize`")] %}
    {% set t = pretrained | one(title=case) %}
    | {{ label }} | {{ t.load["of the model"] | percent }} | {{ t.save["of the model"] | percent }} |
    {% endfor %}

readme:  # repeats the headline figures of other parts
  text: |
    {% set link = "runtime.link_gb_s" %}
    | one layer, on an {{ cards }} | link | step / bound | faster than our kernels in series | faster than careful PyTorch |
    |---|---|---|---|---|
    {% for name, t in [
      ("DeepSeek-V3's experts", links | one(config="headline")),
      ("DeepSeek-V3's experts", links | one(link, 160, config="dsv3")),
      ("Qwen3-30B-A3B", links | one(link, 160, config="qwen3")),
      ("Qwen3-30B-A3B", links | one(link, 350, config="qwen3")),
      ("Mixtral 8x7B", links | one(link, 160, config="mixtral"))] %}
    | {{ name }} | {{ "PCIe, " if loop.first }}{{ t["link, GB/s"] | whole }} GB/s | **{{ t["step / bound"] | number }}** | {{ (t.serial.ms / t.overlapped.ms) | number }}x | {{ (t.pytorch.ms / t.overlapped.ms) | number }}x |
    {% endfor %}

    {% macro longer(rate) %}{{ ((model | one(link, rate))["step / local"] - 1) | percent }}{% endmacro %}
    {% set faster, kept, blocks_faster = [], [], families | map(attribute="speed-up") | list %}
    {% for t in experts | where("bench.skew", 1) %}
    {% set _ = faster.append(t.grouped_mm.ms / t.ours.ms), kept.append(t.ours["MiB kept"] / t.grouped_mm["MiB kept"]) %}
    {% endfor %}
    {% set lora = trainer | one(name="lora") %}
    - **Whole models.** [Paired micro-batches](docs/schedules.md#paired-micro-batches) run the forward pass
      of one micro-batch together with the backward pass of another. A 4-layer Qwen3 model then takes {{ longer(160) }}
      longer at 160 GB/s than with no traffic, and {{ longer(50) }} longer at 50 GB/s. A [slow CPU](docs/benchmarks.md#a-whole-model-on-each-link)
      limited the step with no traffic, so on a fast one these gaps are larger. Over PCIe, pairing hides {{ (blocks | one).hidden | percent }} of
      the traffic of DeepSeek-sized blocks.
    - **Uneven routing.** Under a real router's loads, [copies of busy experts](docs/spare_experts.md)
      make the slowest rank {{ (spares | one(name="mean"))["speed-up"] | number }}x faster.
    - **The experts alone,** with no traffic, are {{ faster | min | number }}x to {{ faster | max | number }}x as fast as compiled `grouped_mm`, and
      keep {{ kept | min | percent }} to {{ kept | max | percent }} as much memory for backward. In FP8, DeepSeek-V3's experts are another {{ fp8[1]["speed-up"] | number }}x faster.
    - **Against stock transformers,** the MoE blocks of gpt-oss, Gemma-4, Nemotron-3 and DeepSeek-V4
      train {{ blocks_faster | min | round(1) }}x to {{ blocks_faster | max | round(1) }}x faster. A Qwen3-MoE step is {{ (transformers | one)["speed-up"] | number }}x faster than with stock
      `grouped_mm` experts.
    - **LoRA** on the experts is {{ lora["stock PEFT / LoRA"] | round(1) }}x faster than stock PEFT's, in {{ (lora.LoRA["peak GiB"] / lora["stock PEFT"]["peak GiB"]) | percent }} of its memory.
