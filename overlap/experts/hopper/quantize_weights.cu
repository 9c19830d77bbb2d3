// Quantises a stack of matrices in squares of 128 x 128, as they are and transposed: the forward
// products sum along a matrix's rows, and the input gradients along its columns.
#include "experts/hopper/tiles_fp8.cuh"

using Element = ELEMENT;

struct Quantized {
  char* values;   // [matrices, rows, columns]
  u8* exponents;  // [matrices, rows / 128, columns / 128 rounded up to a multiple of 4]
};

struct Args {
  const char* matrices;
  const bool* needed;  // null, or whether there is anything to do
  Quantized plain, transposed;
  int count, rows, columns;
};

DEVICE u8& exponent_at(const Quantized& to, i64 row, int columns, int square) {
  return to.exponents[row / kTile * (ceil_div(columns, 4 * kTile) * 4) + square];
}

extern "C" __global__ void __launch_bounds__(kTeamThreads, 1)
    quantize_weights(const __grid_constant__ Args args, const Status status) {
  __shared__ TeamMemory memory[1];
  const Team team(memory);
  status.mark_sm();
  if (args.needed != nullptr && !*args.needed) return;
  const int down = args.rows / kTile, across = args.columns / kTile;
  for (int item = blockIdx.x; item < args.count * down * across; item += gridDim.x) {
    const i64 matrix = item / across / down;
    const int y = item / across % down, x = item % across;
    const i64 row = matrix * args.rows + y * kTile, column = matrix * args.columns + x * kTile;
    const i64 mine = (row + Team::first_row()) * args.columns + x * kTile + Team::first_column();

    constexpr int kBytes = 4 / Element::kPerWord;
    Patch patch;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; c += 16 / kBytes) {
        const Unit<16> unit = ld_global<16>(args.matrices + (mine + r * args.columns + c) * kBytes);
#pragma unroll
        for (int w = 0; w < 4; ++w)
          Element::unpack(unit.word[w], patch[r] + c + w * Element::kPerWord);
      }
    }
    team.measure_columns(patch);
    const u32 exponent = team.square_exponent();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      *reinterpret_cast<uint2*>(args.plain.values + mine + r * args.columns) =
          quantize(patch[r], exponent);
    }
    float factors[kColumns];
#pragma unroll
    for (float& factor : factors) factor = factor_for(exponent);
    team.store_transposed(patch, factors, args.transposed.values + column * args.rows + y * kTile,
                          args.rows);
    if (Team::thread() == 0) {
      exponent_at(args.plain, row, args.columns, x) = exponent;
      exponent_at(args.transposed, column, args.rows, y) = exponent;
    }
  }
}
