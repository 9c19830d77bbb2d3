// Writes a tile out while the tensor cores work on the next.
//
// When a tile ends, its sums are rounded to 16 bits. The left half goes to the warpgroup's panel
// in shared memory and the right half waits in 32 registers, which frees the accumulators at once.
// Then the steps of the next tile work the panel off slice by slice, in which a lane has 8 columns
// of a row, so that global accesses are whole lines.
#pragma once

#include "experts/hopper/wgmma.cuh"

// Eight elements as floats.
struct Eight {
  float value[8];

  Eight() = default;
  DEVICE Eight(const Unit<16>& unit) {
#pragma unroll
    for (int w = 0; w < 4; ++w) Element::unpack(unit.word[w], value + 2 * w);
  }

  DEVICE void store(char* to) const {
    Unit<16> unit;
#pragma unroll
    for (int w = 0; w < 4; ++w) unit.word[w] = Element::pack(value + 2 * w);
    st_global(to, unit);
  }
};

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// A warp's part of the panel: 16 rows of 128 columns.
struct Strip {
  u32 base;
  int first_row;  // within the tile

  DEVICE Strip(u32 panel, int warp) : base(panel + warp % 4 * 4096), first_row(warp * 16) {}
  DEVICE void sync() const { __syncwarp(); }
  DEVICE u32 at(int row, int unit) const { return base + row * 256 + swizzled(unit, row); }

  DEVICE void fill(const u32* words) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      st_matrices<false>(at(lane_index() % 16, 2 * i + lane_index() / 16), words + 4 * i);
    }
  }
};

// Each writer below takes the slices of a half of a tile, in order.

// Down, InputGrad and DownGrad.
struct PlainWriter : Strip {
  static constexpr int kSlices = 2;
  using Strip::Strip;

  DEVICE void begin(const Args&, const Tile&) {}

  DEVICE void write(const Args& args, const Tile& tile, int half, int slice) {
    const int unit = lane_index() % 16, column = tile.n + half * 128 + unit * 8;
    const int top = slice * 8 + lane_index() / 16;
    const i64 first = (kOverPicks ? i64(tile.expert) * args.m : 0) + tile.m + first_row + top;
    char* to = args.out + (first * args.n + column) * 2;
    Unit<16> units[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) units[i] = ld_shared(at(top + 2 * i, unit));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_row + top + 2 * i < tile.rows && column < args.n) {
        st_global(to + i64(i) * args.n * 4, units[i]);
      }
    }
  }
};

// UpGrad. The panel holds the transpose, 128 lines of 64, so the whole warpgroup shares it.
struct TransposingWriter {
  static constexpr int kSlices = 2;
  u32 base;
  int warp;

  DEVICE TransposingWriter(u32 panel, int warp) : base(panel), warp(warp) {}
  DEVICE void sync() const { named_barrier_sync(1 + warp / 4, 128); }
  DEVICE u32 at(int line, int unit) const { return base + line * 128 + swizzled(unit, line); }
  DEVICE void begin(const Args&, const Tile&) {}

  DEVICE void fill(const u32* words) const {
    const int line = lane_index() / 16 * 8 + lane_index() % 8;
    const int unit = warp % 4 * 2 + lane_index() / 8 % 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) st_matrices<true>(at(line, unit) + i * 16 * 128, words + 4 * i);
  }

  DEVICE void write(const Args& args, const Tile& tile, int half, int slice) {
    const int unit = lane_index() % 8, column = warp / 4 * kBox + unit * 8;
    const int top = warp % 4 * 32 + slice * 16 + lane_index() / 8, row = tile.n + half * 128 + top;
    char* to = args.out + ((i64(tile.expert) * args.n + row) * args.m + tile.m + column) * 2;
    Unit<16> units[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) units[i] = ld_shared(at(top + 4 * i, unit));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row + 4 * i < args.n && column < tile.rows) st_global(to + i64(i) * args.m * 8, units[i]);
    }
  }
};

// A strip whose lanes 0 to 15 hold the routing weights of its rows.
struct WeightedStrip : Strip {
  float weights;
  using Strip::Strip;

  DEVICE void begin(const Args& args, const Tile& tile) {
    const int row = first_row + lane_index() % 16;
    weights = row < tile.rows ? args.weight_of[tile.m + row] : 0;
  }

  DEVICE float weight(int row) const { return __shfl_sync(kAllLanes, weights, row); }
};

// Up. A half is 64 gate columns and their up columns. Writes both, and the weighted SwiGLU.
struct SwiGluWriter : WeightedStrip {
  static constexpr int kSlices = 4;
  using WeightedStrip::WeightedStrip;

  DEVICE void write(const Args& args, const Tile& tile, int half, int slice) {
    const int unit = lane_index() % 8, row = slice * 4 + lane_index() / 8;
    const int column = tile.n + half * kBox + unit * 8;
    const Unit<16> gate_unit = ld_shared(at(row, unit)), up_unit = ld_shared(at(row, 8 + unit));
    const Eight gate = gate_unit, up = up_unit;
    const float w = weight(row);
    Eight activation;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      activation.value[i] = gate.value[i] * sigmoid(gate.value[i]) * up.value[i] * w;
    }
    if (first_row + row < tile.rows && column < args.n) {
      const i64 pick = tile.m + first_row + row;
      st_global(args.out + (2 * pick * args.n + column) * 2, gate_unit);
      st_global(args.out + ((2 * pick + 1) * args.n + column) * 2, up_unit);
      activation.store(args.activation + (pick * args.n + column) * 2);
    }
  }
};

// GateGrad. The tile is the gradient of the weighted activation. With the pre-activation, which
// is fetched a slice ahead, that gives the gradients of gate, up and the routing weight, and the
// weighted activation again for DownGrad.
struct SwiGluGradWriter : WeightedStrip {
  static constexpr int kSlices = 8;
  Unit<16> next_gate, next_up;
  using WeightedStrip::WeightedStrip;

  // What a lane works on in slice `slice` of the whole tile.
  struct Spot {
    int row, column;
    i64 pick;
    bool real_row, real;
  };

  DEVICE Spot spot(const Args& args, const Tile& tile, int slice) const {
    const int row = slice % kSlices * 2 + lane_index() / 16;
    const int column = tile.n + slice / kSlices * 128 + lane_index() % 16 * 8;
    const bool real_row = first_row + row < tile.rows && slice < 2 * kSlices;
    return {row, column, tile.m + first_row + row, real_row, real_row && column < args.n};
  }

  DEVICE void fetch(const Args& args, const Tile& tile, int slice) {
    const Spot s = spot(args, tile, slice);
    next_gate = next_up = {};
    if (!s.real) return;
    next_gate = ld_global<16>(args.preactivation + (2 * s.pick * args.n + s.column) * 2);
    next_up = ld_global<16>(args.preactivation + ((2 * s.pick + 1) * args.n + s.column) * 2);
  }

  DEVICE void begin(const Args& args, const Tile& tile) {
    WeightedStrip::begin(args, tile);
    fetch(args, tile, 0);
    const int row = first_row + lane_index() / 2;
    const char* line = args.preactivation + (2 * i64(tile.m + row) + lane_index() % 2) * args.n * 2;
#pragma unroll
    for (int i = 0; i < kTileN / kBox; ++i) {
      const int column = tile.n + i * kBox;
      if (row < tile.rows && column < args.n) prefetch_l2(line + column * 2);
    }
  }

  DEVICE void write(const Args& args, const Tile& tile, int half, int slice) {
    const Spot s = spot(args, tile, half * kSlices + slice);
    const Eight grad = ld_shared(at(s.row, lane_index() % 16)), gate = next_gate, up = next_up;
    const float w = weight(s.row);
    Eight grad_gate, grad_up, activation;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float open = sigmoid(gate.value[i]), silu = gate.value[i] * open;
      const float plain = silu * up.value[i], weighted_grad = grad.value[i] * w;
      dot += grad.value[i] * plain;
      activation.value[i] = plain * w;
      grad_up.value[i] = weighted_grad * silu;
      grad_gate.value[i] = weighted_grad * up.value[i] * (open + silu * (1 - open));
    }
    if (s.real) {
      grad_gate.store(args.out + (2 * s.pick * args.n + s.column) * 2);
      grad_up.store(args.out + ((2 * s.pick + 1) * args.n + s.column) * 2);
      if (args.activation) activation.store(args.activation + (s.pick * args.n + s.column) * 2);
    }
    fetch(args, tile, half * kSlices + slice + 1);
#pragma unroll
    for (int step = 8; step > 0; step /= 2) dot += __shfl_xor_sync(kAllLanes, dot, step);
    if (s.real && lane_index() % 16 == 0) {
      args.dots[s.pick * ceil_div(args.n, 128) + s.column / 128] = dot;
    }
  }
};

template <Product>
struct WriterOf {
  using Type = PlainWriter;
};
template <>
struct WriterOf<Product::Up> {
  using Type = SwiGluWriter;
};
template <>
struct WriterOf<Product::GateGrad> {
  using Type = SwiGluGradWriter;
};
template <>
struct WriterOf<Product::UpGrad> {
  using Type = TransposingWriter;
};

class Epilogue {
  using Writer = WriterOf<kProduct>::Type;
  static constexpr int kSlices = Writer::kSlices;

 public:
  static constexpr int kAllSlices = 2 * kSlices;

  DEVICE Epilogue(u32 panel, int warp) : writer_(panel, warp) {}

  DEVICE bool busy() const { return slice_ < kAllSlices; }

  // Takes a finished tile over. The one before must have been written.
  DEVICE void begin(const Args& args, const Tile& tile, const Accumulators& sums) {
    tile_ = tile, slice_ = 0;
    writer_.begin(args, tile);
    round(args, sums);
    show();
    round(args, sums + 64);
  }

  DEVICE void write_slice(const Args& args) {
    if (slice_ == kSlices) show();
    writer_.write(args, tile_, slice_ / kSlices, slice_ % kSlices);
    ++slice_;
  }

 private:
  DEVICE void round(const Args& args, const float* sums) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if constexpr (kOverPicks) {
        // An expert with no picks took no step, so the accumulators hold another tile's sums.
        const float pair[] = {sums[2 * i] * args.scale, sums[2 * i + 1] * args.scale};
        half_[i] = tile_.steps > 0 ? Element::pack(pair) : 0;
      } else {
        half_[i] = Element::pack(sums + 2 * i);
      }
    }
  }

  DEVICE void show() {
    writer_.sync();
    writer_.fill(half_);
    writer_.sync();
  }

  Writer writer_;
  Tile tile_ = {};
  u32 slice_ = kAllSlices;
  u32 half_[32] = {};
};
