// Writes a tile out while the tensor cores work on the next.
//
// When a tile ends, its sums are rounded to 16 bits. The left half goes to the warpgroup's panel
// in shared memory and the right half waits in 32 registers, which frees the accumulators at once.
// Then the steps of the next tile work the panel off slice by slice, in which a lane has 8 columns
// of a row, so that global accesses are whole lines. The weight gradients have registers for both
// halves, so they leave even the first to the next tile's steps.
#pragma once

#include "experts/hopper/wgmma.cuh"

// A narrow tile is only a left half.
constexpr int kHalves = kTileN / 128;

// A warp's part of the panel: 16 rows of 128 columns.
struct Strip {
  u32 base;
  int first_row;  // within the tile

  DEVICE Strip(u32 panel, int warp) : base(panel + warp % 4 * 4096), first_row(warp * 16) {}
  DEVICE void wait_until_read() const { __syncwarp(); }
  DEVICE u32 at(int row, int unit) const { return base + row * 256 + swizzled(unit, row); }

  DEVICE void fill(const u32* words) const {
    wait_until_read();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      st_matrices<false>(at(lane_index() % 16, 2 * i + lane_index() / 16), words + 4 * i);
    }
    __syncwarp();
  }
};

// As in PyTorch, a bias is added to the rounded product.
DEVICE Unit<16> plus(const Eight& product, const Eight& bias, float weight = 1) {
  Eight sum;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum.value[i] = product.value[i] + bias.value[i] * weight;
  return sum.rounded();
}

// Each writer below takes the slices of a half of a tile, in order. `fetch` starts the loads of the
// `write` that follows it. They cannot start a step earlier: the assembler would wait for them in
// front of the next step's barrier, with the tensor cores idle.

// Down, InputGrad, and the two that shrink. Down's bias is multiplied by the pick's weight.
struct PlainWriter : Strip {
  static constexpr int kSlices = 2;
  Unit<16> bias = {};
  float weights[4] = {};
  using Strip::Strip;

  DEVICE void begin(const Args&, const Tile&) {}

  DEVICE void fetch(const Args& args, const Tile& tile, int half, int slice) {
    if constexpr (BIAS) {
      const int column = tile.n + half * 128 + lane_index() % 16 * 8;
      if (column < args.n) bias = ld_global<16>(args.bias + (tile.expert * args.n + column) * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row + slice * 8 + lane_index() / 16 + 2 * i;
        if (row < tile.rows) weights[i] = args.weight_of[tile.first_pick + tile.m + row];
      }
    }
  }

  DEVICE void write(const Args& args, const Tile& tile, int half, int slice) {
    const int unit = lane_index() % 16, column = tile.n + half * 128 + unit * 8;
    const int top = slice * 8 + lane_index() / 16;
    const i64 first = tile.m + first_row + top;
    char* to = args.out + (first * args.n + column) * 2;
    Unit<16> units[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) units[i] = ld_shared(at(top + 2 * i, unit));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_row + top + 2 * i < tile.rows && column < args.n) {
        st_global(to + i64(i) * args.n * 4, BIAS ? plus(units[i], bias, weights[i]) : units[i]);
      }
    }
  }
};

// The weight gradients, whose tiles can be only a few steps long, and FP8, whose steps have no time
// to spare: the TMA writes them. A half is two boxes, which the whole warpgroup fills; UpGrad
// transposes them. A tile is rounded before it is added, so a sum has the bits of autograd's.
struct BoxWriter {
  static constexpr int kSlices = 1;
  static constexpr bool kTransposes = kProduct == Product::UpGrad;
  u32 base;
  int warp;

  DEVICE BoxWriter(u32 panel, int warp) : base(panel), warp(warp) {}
  DEVICE void begin(const Args&, const Tile&) {}
  DEVICE void fetch(const Args&, const Tile&, u32, u32) {}
  DEVICE bool stores() const { return warp % 4 == 0 && lane_index() == 0; }
  DEVICE void sync() const { named_barrier_sync(1 + warp / 4, 128); }

  DEVICE void wait_until_read() const {
    if (stores()) bulk_wait_read();
    __syncwarp();
  }

  DEVICE void fill(const u32* words) const {
    wait_until_read();
    sync();
    int lane = lane_index();
    // Or the addresses would be kept from tile to tile, in registers that FP8 does not have.
    if constexpr (kFp8) asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    const int own = warp % 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int line = kTransposes ? i % 4 * 16 + lane / 16 * 8 + lane % 8 : own * 16 + lane % 16;
      const int unit = kTransposes ? own * 2 + lane / 8 % 2 : i % 4 * 2 + lane / 16;
      const u32 to = base + i / 4 * kBoxBytes + line * 128 + swizzled(unit, line);
      st_matrices<kTransposes>(to, words + 4 * i);
    }
    fence_proxy_async_shared();
    sync();
  }

  DEVICE void write(const Args& args, const Tile& tile, int half, int) const {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const int m = tile.m + warp / 4 * kBox, n = tile.n + half * 128 + box * kBox;
      if (!stores() || n >= args.n) continue;
      const u32 from = base + box * kBoxBytes;
      if constexpr (kOverPicks) {
        tma_store(args.c, kTransposes ? m : n, kTransposes ? n : m, tile.expert, from, args.adds);
      } else {
        // The window ends with the expert's last pick, as in `b_corner`.
        const int count = min(kBox, tile.m + tile.rows - m);
        tma_store(args.c, n, kBox - count, m + count, from, false);
      }
    }
    __syncwarp();
  }
};

// A strip of the products that end in the activation, where `Lanes` lanes share a row.
template <int Lanes>
struct ActivationStrip : Strip {
  static constexpr int kSlices = 16 * Lanes / 32;
  float weight = 0;
  using Strip::Strip;

  // What a lane works on in a slice.
  struct Spot {
    int row, column;  // in the strip, and among the I
    u32 pick;
    bool real;

    // In a tensor of [picks, width], as a number of bytes.
    DEVICE u64 offset(u32 width) const { return (u64(pick) * width + column) * 2; }
  };

  DEVICE Spot spot(const Args& args, const Tile& tile, u32 half, u32 slice) const {
    const int row = slice * (32 / Lanes) + lane_index() / Lanes;
    const int column = tile.n + (half * Lanes + lane_index() % Lanes) * 8;
    const bool real = first_row + row < tile.rows && column < args.n;
    return {row, column, u32(tile.m + first_row + row), real};
  }

  DEVICE void begin(const Args& args, const Tile& tile) const {
    const int row = first_row + lane_index() % 16;
    if (row < tile.rows) prefetch_l1(args.weight_of + tile.m + row);
  }

  DEVICE void fetch(const Args& args, const Tile& tile, u32 half, u32 slice) {
    const Spot s = spot(args, tile, half, slice);
    if (s.real) weight = args.weight_of[s.pick];
  }
};

// Up. A half is 64 gate columns and their up columns, or 128 columns with no gate. Writes those,
// and the weighted activation.
struct ActivationWriter : ActivationStrip<16 / kOutputs> {
  Unit<16> biases[kOutputs] = {};
  using ActivationStrip::ActivationStrip;

  DEVICE void fetch(const Args& args, const Tile& tile, u32 half, u32 slice) {
    ActivationStrip::fetch(args, tile, half, slice);
    if constexpr (BIAS) {
      const Spot s = spot(args, tile, half, slice);
      if (!s.real) return;
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        const int output = kInterleaved ? 2 * s.column + 8 * i : s.column + i * args.n;
        biases[i] = ld_global<16>(args.bias + (tile.expert * kOutputs * args.n + output) * 2);
      }
    }
  }

  DEVICE void write(const Args& args, const Tile& tile, u32 half, u32 slice) {
    const Spot s = spot(args, tile, half, slice);
    if (!s.real) return;
    const int unit = lane_index() % (16 / kOutputs);
    Unit<16> units[2] = {};
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      units[i] = ld_shared(at(s.row, kInterleaved ? 2 * unit + i : 8 * i + unit));
      if constexpr (BIAS) units[i] = plus(units[i], biases[i]);
    }
    if constexpr (kInterleaved) separate(units[0], units[1]);
    char* to = args.out + s.offset(kOutputs * args.n);
    st_global(to, units[0]);
    if constexpr (kGated) st_global(to + 2 * args.n, units[1]);
    st_global(args.activation + s.offset(args.n), activate(units[0], units[1], weight));
  }
};

// GateGrad. The tile is the gradient of the weighted activation.
struct ActivationGradWriter : ActivationStrip<16> {
  static constexpr int kAhead = 3;  // slices by which L2 is asked for the pre-activation early
  Unit<16> gate_unit = {}, up_unit = {};
  using ActivationStrip::ActivationStrip;

  DEVICE void prefetch(const Args& args, const Tile& tile, u32 slice) const {
    const Spot s = spot(args, tile, slice / kSlices, slice % kSlices);
    const char* from =
        args.preactivation + s.offset(kOutputs * args.n) + lane_index() % kOutputs * 2 * args.n;
    if (s.real && slice < kHalves * kSlices) prefetch_l2(from);
  }

  DEVICE void begin(const Args& args, const Tile& tile) const {
    ActivationStrip::begin(args, tile);
#pragma unroll
    for (int slice = 0; slice < kAhead; ++slice) prefetch(args, tile, slice);
  }

  DEVICE void fetch(const Args& args, const Tile& tile, u32 half, u32 slice) {
    ActivationStrip::fetch(args, tile, half, slice);
    const Spot s = spot(args, tile, half, slice);
    const char* from = args.preactivation + s.offset(kOutputs * args.n);
    if (!s.real) return;
    gate_unit = ld_global<16>(from);
    if constexpr (kGated) up_unit = ld_global<16>(from + 2 * args.n);
  }

  DEVICE void write(const Args& args, const Tile& tile, u32 half, u32 slice) {
    prefetch(args, tile, half * kSlices + slice + kAhead);
    const Spot s = spot(args, tile, half, slice);
    ActivationGrad grad(ld_shared(at(s.row, lane_index() % 16)), gate_unit, up_unit, weight);
    if (s.real) {
      // In the order of the projection's outputs.
      char* to = args.out + s.offset(kOutputs * args.n) + (kInterleaved ? 2 * s.column : 0);
      if constexpr (kInterleaved) interleave(grad.gate, grad.up);
      st_global(to, grad.gate);
      if constexpr (kGated) st_global(to + (kInterleaved ? 16 : 2 * args.n), grad.up);
      if (args.activation) st_global(args.activation + s.offset(args.n), grad.activation);
    }
    const float dot = sum_of_16_lanes(s.real ? grad.weight : 0);
    if (s.real && lane_index() % 16 == 0) {
      args.dots[u64(s.pick) * (u32(args.n + 127) / 128) + u32(s.column) / 128] = dot;
    }
  }
};

template <Product, bool OverPicks = kOverPicks>
struct WriterOf {
  using Type = PlainWriter;
};
template <>
struct WriterOf<Product::Up, false> {
  using Type = ActivationWriter;
};
template <>
struct WriterOf<Product::GateGrad, false> {
  using Type = ActivationGradWriter;
};
template <Product Any>
struct WriterOf<Any, true> {
  using Type = BoxWriter;
};

class Epilogue {
  using Writer = WriterOf<kProduct>::Type;
  static constexpr int kSlices = Writer::kSlices, kWords = 32 * (kOverPicks ? kHalves : 1);

 public:
  static constexpr int kAllSlices = kHalves * kSlices;

  DEVICE Epilogue(u32 panel, int warp) : writer_(panel, warp) {}

  DEVICE bool busy() const { return slice_ < kAllSlices; }

  // Takes a finished tile over. The one before must have been written.
  DEVICE void begin(const Args& args, const Tile& tile, const float* sums) {
    tile_ = tile, slice_ = 0;
    writer_.begin(args, tile);
    if constexpr (kOverPicks) {
      args.scale == 1 ? round(sums) : round(sums, args.scale);
    } else {
      round(sums), writer_.fill(words_);
      if constexpr (kHalves == 2) round(sums + 64);
    }
  }

  DEVICE void fetch_slice(const Args& args) {
    writer_.fetch(args, tile_, slice_ / kSlices, slice_ % kSlices);
  }

  DEVICE void write_slice(const Args& args) {
    if (kOverPicks && slice_ == 0) writer_.fill(words_);
    if (kHalves == 2 && slice_ == kSlices) writer_.fill(words_ + kWords - 32);
    writer_.write(args, tile_, slice_ / kSlices, slice_ % kSlices);
    ++slice_;
  }

  DEVICE void finish(const Args& args) {
    while (busy()) fetch_slice(args), write_slice(args);
  }

  // The panel must outlast what reads it.
  DEVICE void end(const Args& args) { finish(args), writer_.wait_until_read(); }

 private:
  DEVICE void round(const float* sums, float scale = 1) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float pair[] = {sums[2 * i] * scale, sums[2 * i + 1] * scale};
      words_[i] = Element::pack(pair);
    }
  }

  Writer writer_;
  Tile tile_ = {};
  u32 slice_ = kAllSlices;
  u32 words_[kWords] = {};
};
