// What the kernels that move rows have in common.
#pragma once

#include "cuda/ptx.cuh"

// Where one of a token's rows goes. A token's routes are sorted by rank and padded with -1.
struct alignas(8) Route {
  int rank;
  int row;  // in that rank's buffer
};

// All ones: NaN in every float format, and "no pick" as an id. The whole grid runs it.
DEVICE void poison(void* to, i64 bytes) {
  const i64 threads = gridDim.x * blockDim.x;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / 2; i += threads) {
    static_cast<u16*>(to)[i] = 0xffff;
  }
}
