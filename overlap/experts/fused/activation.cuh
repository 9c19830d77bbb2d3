// The `Activation` of activation.py and its gradient, for eight columns of one pick.
//
// Its fields are macros, of which a variant defines those that differ from SwiGLU's.
#pragma once

#include "cuda/ptx.cuh"

#ifndef FUNCTION
#define FUNCTION silu
#endif
#ifndef GATED
#define GATED 1
#endif
#ifndef LIMIT
#define LIMIT 0  // none
#endif
#ifndef ALPHA
#define ALPHA 1
#endif
#ifndef OFFSET
#define OFFSET 0
#endif
#ifndef INTERLEAVED
#define INTERLEAVED 0
#endif
#ifndef CLAMPS_RESULT
#define CLAMPS_RESULT 0
#endif
#ifndef WEIGHTS_INPUT
#define WEIGHTS_INPUT 0
#endif
#ifndef GATE_SOFTCAP
#define GATE_SOFTCAP 0  // none
#endif
#ifndef UP_SOFTCAP
#define UP_SOFTCAP 0  // none
#endif

using Element = ELEMENT;

enum class Function { silu, gelu, gelu_tanh, relu, relu2 };

constexpr Function kFunction = Function::FUNCTION;
constexpr float kLimit = LIMIT, kAlpha = ALPHA, kOffset = OFFSET;
constexpr float kGateSoftcap = GATE_SOFTCAP, kUpSoftcap = UP_SOFTCAP;
constexpr bool kGated = GATED, kInterleaved = INTERLEAVED, kWeightsInput = WEIGHTS_INPUT;
// The first projection's outputs for each column of the activation.
constexpr int kOutputs = kGated ? 2 : 1;

// Eight elements as floats.
struct Eight {
  float value[8];

  Eight() = default;
  DEVICE Eight(const Unit<16>& unit) {
#pragma unroll
    for (int w = 0; w < 4; ++w) Element::unpack(unit.word[w], value + 2 * w);
  }

  DEVICE Unit<16> rounded() const {
    Unit<16> unit;
#pragma unroll
    for (int w = 0; w < 4; ++w) unit.word[w] = Element::pack(value + 2 * w);
    return unit;
  }
};

// A function's value at some point, and its derivative there.
struct Point {
  float value, slope;
};

// That of `x` times `scale`, which is a constant.
DEVICE float sigmoid(float x, float scale = 1) {
  return reciprocal_approx(1 + exp2_approx(x * (scale * -1.44269504f)));
}

DEVICE Point softcap_at(float x, float cap) {
  const float share = tanhf(x * (1 / cap));
  return {cap * share, 1 - share * share};
}

// Here and in the clamps a NaN stays one, since that is how poisoned rows show.
DEVICE Point function_at(float x) {
  if constexpr (kGateSoftcap > 0) {  // which only silu has
    const Point capped = softcap_at(x, kGateSoftcap);
    const float open = sigmoid(x, kAlpha), value = capped.value * open;
    return {value, capped.slope * open + kAlpha * value * (1 - open)};
  } else if constexpr (kFunction == Function::silu) {
    const float open = sigmoid(x, kAlpha), value = x * open;
    return {value, open + kAlpha * value * (1 - open)};
  } else if constexpr (kFunction == Function::gelu) {
    const float below = 0.5f + 0.5f * erff(x * 0.70710678f);
    return {x * below, below + x * 0.39894228f * exp2_approx(x * x * -0.72134752f)};
  } else if constexpr (kFunction == Function::gelu_tanh) {
    // (1 + tanh(y)) / 2 is sigmoid(2 y).
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const float open = sigmoid(x * (kLinear + kCubic * x * x)), value = x * open;
    return {value, open + value * (1 - open) * (kLinear + 3 * kCubic * x * x)};
  } else {
    const float positive = x < 0 ? 0 : x;
    if constexpr (kFunction == Function::relu) return {positive, float(x > 0)};
    return {positive * positive, 2 * positive};
  }
}

DEVICE Point gate_at(float x) {
  const bool clamps_input = kLimit > 0 && !CLAMPS_RESULT && x > kLimit;
  const Point point = function_at(clamps_input ? kLimit : x);
  if (kLimit > 0 && CLAMPS_RESULT && point.value > kLimit) return {kLimit, 0};
  return {point.value, clamps_input ? 0 : point.slope};
}

DEVICE Point up_at(float x) {
  if constexpr (!kGated) return {1, 0};
  if constexpr (kUpSoftcap > 0) {
    const Point capped = softcap_at(x, kUpSoftcap);
    return {capped.value + kOffset, capped.slope};
  }
  const bool clamps = kLimit > 0 && fabsf(x) > kLimit;
  const float value = clamps ? copysignf(kLimit, x) : x;
  return {kOffset != 0 ? value + kOffset : value, float(!clamps)};
}

// The activation, with the routing weight. `up` is not read unless it is gated.
DEVICE float activate(float gate, float up, float weight) {
  const float before = kWeightsInput ? weight : 1, after = kWeightsInput ? 1 : weight;
  return gate_at(gate * before).value * up_at(up * before).value * after;
}

DEVICE Unit<16> activate(const Eight& gate, const Eight& up, float weight) {
  Eight activation;
#pragma unroll
  for (int i = 0; i < 8; ++i) activation.value[i] = activate(gate.value[i], up.value[i], weight);
  return activation.rounded();
}

// From the gradient of that activation. Gives the activation again too, for DownGrad.
struct ActivationGrad {
  Unit<16> gate, up, activation;
  float weight = 0;  // these columns' part of the routing weight's gradient

  DEVICE ActivationGrad(const Eight& grad, const Eight& gate_in, const Eight& up_in,
                        float weight_in) {
    const float before = kWeightsInput ? weight_in : 1, after = kWeightsInput ? 1 : weight_in;
    Eight grad_gate, grad_up, weighted;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Point g = gate_at(gate_in.value[i] * before), u = up_at(up_in.value[i] * before);
      const float plain = g.value * u.value, weighted_grad = grad.value[i] * weight_in;
      float by_weight = plain;
      if constexpr (kWeightsInput) {
        by_weight = g.slope * u.value * gate_in.value[i];
        if constexpr (kGated) by_weight += g.value * u.slope * up_in.value[i];
      }
      weight += grad.value[i] * by_weight;
      weighted.value[i] = plain * after;
      grad_up.value[i] = weighted_grad * g.value * u.slope;
      grad_gate.value[i] = weighted_grad * u.value * g.slope;
    }
    gate = grad_gate.rounded(), up = grad_up.rounded(), activation = weighted.rounded();
  }
};

// Sixteen interleaved outputs in two units become eight of the gate and eight of up, or the
// reverse.
DEVICE void separate(Unit<16>& first, Unit<16>& second) {
  const Unit<16> both[] = {first, second};
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const u32* pairs = both[w / 2].word + w % 2 * 2;
    first.word[w] = __byte_perm(pairs[0], pairs[1], 0x5410);
    second.word[w] = __byte_perm(pairs[0], pairs[1], 0x7632);
  }
}

DEVICE void interleave(Unit<16>& first, Unit<16>& second) {
  const Unit<16> gate = first, up = second;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const u32 halves = w % 2 ? 0x7632 : 0x5410;
    first.word[w] = __byte_perm(gate.word[w / 2], up.word[w / 2], halves);
    second.word[w] = __byte_perm(gate.word[2 + w / 2], up.word[2 + w / 2], halves);
  }
}

// The sum over each half of a warp, which covers 128 columns.
DEVICE float sum_of_16_lanes(float value) {
#pragma unroll
  for (int step = 8; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
