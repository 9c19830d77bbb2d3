// SwiGLU and its gradient, for eight columns of one pick.
#pragma once

#include "cuda/ptx.cuh"

using Element = ELEMENT;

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

DEVICE float sigmoid(float x) { return reciprocal_approx(1 + exp2_approx(x * -1.44269504f)); }

// The activation, times the routing weight.
DEVICE Unit<16> swiglu(const Eight& gate, const Eight& up, float weight) {
  Eight activation;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    activation.value[i] = gate.value[i] * sigmoid(gate.value[i]) * up.value[i] * weight;
  }
  return activation.rounded();
}

// From the gradient of that activation. Gives the activation again too, for DownGrad.
struct SwiGluGrad {
  Unit<16> gate, up, activation;
  float weight = 0;  // these columns' part of the routing weight's gradient

  DEVICE SwiGluGrad(const Eight& grad, const Eight& gate_in, const Eight& up_in, float weight_in) {
    Eight grad_gate, grad_up, weighted;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float open = sigmoid(gate_in.value[i]), silu = gate_in.value[i] * open;
      const float plain = silu * up_in.value[i], weighted_grad = grad.value[i] * weight_in;
      weight += grad.value[i] * plain;
      weighted.value[i] = plain * weight_in;
      grad_up.value[i] = weighted_grad * silu;
      grad_gate.value[i] = weighted_grad * up_in.value[i] * (open + silu * (1 - open));
    }
    gate = grad_gate.rounded(), up = grad_up.rounded(), activation = weighted.rounded();
  }
};

// The sum over each half of a warp, which covers 128 columns.
DEVICE float sum_of_16_lanes(float value) {
#pragma unroll
  for (int step = 8; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
