// A router from its logits on: scores, top-k, weights and loads; or with BACKWARD their gradient.
//
// A warp takes one token at a time, with a word of shared memory for each expert, and each pick in
// a lane of its own. Nobody waits. Loads are sums of integers, so the results never depend on
// timing.
#include "cuda/ptx.cuh"

using Element = ELEMENT;

struct Args {
  char* logits;  // [tokens, experts]; in the backward pass their gradient
  const float* bias;
  const bool* mask;
  i64* ids;  // [tokens, top_k]
  float *weights, *scores;
  u64* load;                                // zero at the start
  const float *grad_weights, *grad_scores;  // either may be null
  int tokens, experts, top_k, sigmoid, renormalize, groups, top_groups, group_score_top;
  float scale;
  int padding;
};

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

#if BACKWARD

DEVICE void store_element(char* row, int index, float value) {
  const float pair[] = {value, 0};
  if constexpr (Element::kPerWord == 2) {
    reinterpret_cast<u16*>(row)[index] = Element::pack(pair);
  } else {
    reinterpret_cast<float*>(row)[index] = value;
  }
}

DEVICE void work_on(const Args& args, i64 token, u32* words, int*) {
  float* grads = reinterpret_cast<float*>(words);  // of the scores
  const float* scores = args.scores + token * args.experts;
  for (int e = lane_index(); e < args.experts; e += 32) {
    grads[e] = args.grad_scores ? args.grad_scores[token * args.experts + e] : 0;
  }
  __syncwarp();
  const i64 pick = token * args.top_k + lane_index();
  const int id = args.grad_weights && lane_index() < args.top_k ? args.ids[pick] : -1;
  const float score = id < 0 ? 0 : scores[id];
  float grad = id < 0 ? 0 : args.grad_weights[pick] * args.scale;
  if (args.renormalize) {
    const float total = warp_sum(score) + 1e-20f;
    grad = (grad - warp_sum(grad * (score / total))) / total;
  }
  if (id >= 0) grads[id] += grad;
  __syncwarp();

  float dot = 0;
  for (int e = lane_index(); e < args.experts; e += 32) dot += grads[e] * scores[e];
  dot = warp_sum(dot);
  char* out = args.logits + token * args.experts * (4 / Element::kPerWord);
  for (int e = lane_index(); e < args.experts; e += 32) {
    store_element(out, e, scores[e] * (args.sigmoid ? grads[e] * (1 - scores[e]) : grads[e] - dot));
  }
}

#else

DEVICE float load_element(const char* row, int index) {
  float pair[2];
  if constexpr (Element::kPerWord == 2) {
    Element::unpack(reinterpret_cast<const u16*>(row)[index], pair);
  } else {
    pair[0] = reinterpret_cast<const float*>(row)[index];
  }
  return pair[0];
}

// Integers in the order of the numbers, with NaN on top as in torch.topk. None of them is kTaken.
constexpr u32 kTaken = 0, kNan = 0xffffffffu;

DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? kNan : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// Writes the token's scores, and leaves the keys by which its experts are chosen.
DEVICE void score(const Args& args, i64 token, u32* keys) {
  const char* logits = args.logits + token * args.experts * (4 / Element::kPerWord);
  u32 largest = kTaken;
  for (int e = lane_index(); e < args.experts; e += 32) {
    largest = max(largest, keys[e] = key_of(load_element(logits, e)));
  }
  const float shift = value_of(__reduce_max_sync(kAllLanes, largest));
  float total = 0;
  for (int e = lane_index(); e < args.experts && !args.sigmoid; e += 32) {
    total += expf(value_of(keys[e]) - shift);
  }
  total = warp_sum(total);
  for (int e = lane_index(); e < args.experts; e += 32) {
    const float logit = value_of(keys[e]);
    const float score = args.sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - shift) / total;
    args.scores[token * args.experts + e] = score;
    keys[e] = key_of(args.bias ? score + args.bias[e] : score);
  }
  __syncwarp();
}

// A group's rank is the sum of its best few scores. Experts outside the best groups get -inf.
DEVICE void close_groups(const Args& args, u32* keys, u32* group_keys) {
  const int size = args.experts / args.groups;
  for (int group = lane_index(); group < args.groups; group += 32) {
    float total = 0;
    u64 last = ~0ull;
    for (int best = 0; best < min(args.group_score_top, size); ++best) {
      u64 next = 0;
      for (int i = 0; i < size; ++i) {
        const u64 distinct = u64(keys[group * size + i]) << 32 | i;
        if (distinct < last) next = max(next, distinct);
      }
      total += value_of(next >> 32), last = next;
    }
    group_keys[group] = key_of(total);
  }
  __syncwarp();
  for (int group = lane_index(); group < args.groups; group += 32) {
    int better = 0;
    for (int other = 0; other < args.groups; ++other) {
      better += group_keys[other] > group_keys[group] - (other < group);
    }
    for (int i = 0; i < size && better >= args.top_groups; ++i) {
      keys[group * size + i] = key_of(__uint_as_float(0xff800000u));
    }
  }
  __syncwarp();
}

// Lane i gets the i-th best expert. Each lane reads and writes only its own experts' keys.
DEVICE int choose(const Args& args, u32* keys) {
  int mine = -1;
  for (int pick = 0; pick < args.top_k; ++pick) {
    u32 best = kTaken, id = kNan;
    for (int e = lane_index(); e < args.experts; e += 32) {
      if (keys[e] > best) best = keys[e], id = e;
    }
    id = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? id : kNan);
    if (id % 32 == lane_index()) keys[id] = kTaken;
    if (pick == lane_index()) mine = id;
  }
  return mine;
}

DEVICE void work_on(const Args& args, i64 token, u32* keys, int* load) {
  score(args, token, keys);
  if (args.top_groups < args.groups) close_groups(args, keys, keys + args.experts);
  const int id = choose(args, keys);
  float weight = id < 0 ? 0 : args.scores[token * args.experts + id];
  if (args.renormalize) weight /= warp_sum(weight) + 1e-20f;
  const bool real = args.mask == nullptr || args.mask[token];
  if (id < 0) return;
  args.ids[token * args.top_k + lane_index()] = real ? id : -1;
  args.weights[token * args.top_k + lane_index()] = real ? weight * args.scale : 0;
  if (real) atomicAdd(&load[id], 1);
}

#endif

extern "C" __global__ void __launch_bounds__(512)
    route(const __grid_constant__ Args args, const Status status) {
  extern __shared__ int load[];  // [experts], then for each warp a word for each expert and group
  const int warps = blockDim.x / 32;
  u32* words =
      reinterpret_cast<u32*>(load) + args.experts + warp_index() * (args.experts + args.groups);
  status.mark_sm();
  for (int e = threadIdx.x; e < args.experts; e += blockDim.x) load[e] = 0;
  __syncthreads();
  for (int token = blockIdx.x * warps + warp_index(); token < args.tokens;
       token += gridDim.x * warps) {
    work_on(args, token, words, load);
    __syncwarp();
  }
  __syncthreads();
  for (int e = threadIdx.x; e < args.experts && !BACKWARD; e += blockDim.x) {
    if (load[e] > 0) atomicAdd(args.load + e, u64(load[e]));
  }
}
