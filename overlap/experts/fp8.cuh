// The scales of the FP8 format, which fp8.py describes.
#pragma once

#include "cuda/ptx.cuh"

constexpr int kTile = 128;

DEVICE float power_of_two(u32 exponent) { return __uint_as_float(exponent << 23); }

// The largest magnitude. As integers, magnitudes keep their order, and NaN lies above infinity.
template <int Count>
DEVICE u32 largest_of(const float (&values)[Count]) {
  float largest = values[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(largest) : "f"(fabsf(largest)), "f"(fabsf(values[i])));
  }
  return __float_as_uint(largest);
}

// The largest `value` among each `Lanes` neighbouring lanes.
template <int Lanes>
DEVICE u32 largest_of_lanes(u32 value) {
#pragma unroll
  for (int other = 1; other < Lanes; other *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, other));
  }
  return value;
}

// The exponent of a tile whose largest magnitude this is.
DEVICE u32 exponent_for(u32 largest) {
  return largest >= 0x7f800000u ? 255 : max(int((largest + 0x1fffff) >> 23) - 8, 1);
}

// What a tile's numbers are multiplied by.
DEVICE float factor_for(u32 exponent) {
  return exponent == 255 ? __uint_as_float(0x7fffffff) : power_of_two(254 - exponent);
}

DEVICE u32 quantize(float a, float b, float c, float d, float factor) {
  const float scaled[] = {a * factor, b * factor, c * factor, d * factor};
  return E4M3::pack(scaled);
}

// Sixteen lanes with eight numbers each make a tile.
DEVICE u32 exponent_of_lanes(const float (&x)[8]) {
  return exponent_for(largest_of_lanes<16>(largest_of(x)));
}

DEVICE uint2 quantize(const float (&x)[8], u32 exponent) {
  const float factor = factor_for(exponent);
  return {quantize(x[0], x[1], x[2], x[3], factor), quantize(x[4], x[5], x[6], x[7], factor)};
}
