// Packs rows into the FP8 format of fp8.py, or with PACK = 0 unpacks them.
//
// Half a warp takes a tile of 128 channels, eight to a lane. Tiles are independent, and nobody
// waits. A thread loads kDepth tiles before it converts any, to keep enough bytes in flight.
#include "experts/fp8.cuh"

constexpr int kThreads = 1024, kDepth = 4;
constexpr int kTileLanes = 16, kPerLane = kTile / kTileLanes;

using Element = ELEMENT;

struct Args {
  char* plain;                     // [rows, hidden]
  char* packed;                    // [rows, packed_bytes]
  const int *first_row, *end_row;  // null, or where the rows to convert start and stop
  int first, end;                  // the same, if those are null
  int hidden, packed_bytes;
  float most;  // the largest finite Element
  int padding;
};

// A lane's part of one tile.
struct Share {
  char *plain, *values;
  u8* exponent;
  int padding;  // the bytes that follow the exponent, if the tile is its row's last
  bool tile_exists, lane_exists;

  DEVICE Share(const Args& args, u32 item, u32 end) {
    const u32 tiles = ceil_div(args.hidden, kTile), row = item / tiles, tile = item % tiles;
    const int channel = tile * kTile + lane_index() % kTileLanes * kPerLane;
    char* packed = args.packed + i64(row) * args.packed_bytes;
    plain = args.plain + (i64(row) * args.hidden + channel) * 2;
    values = packed + channel;
    exponent = reinterpret_cast<u8*>(packed) + args.hidden + tile;
    padding = tile == tiles - 1 ? args.packed_bytes - args.hidden - tiles : 0;
    tile_exists = row < end;
    lane_exists = tile_exists && channel < args.hidden;
  }
};

#if PACK

DEVICE Unit<16> load(const Share& share) {
  return share.lane_exists ? ld_global<16>(share.plain) : Unit<16>{};
}

DEVICE void store(const Args&, const Share& share, const Unit<16>& loaded) {
  float x[kPerLane];
#pragma unroll
  for (int w = 0; w < 4; ++w) Element::unpack(loaded.word[w], x + 2 * w);
  const u32 exponent = exponent_of_lanes(x);
  if (share.lane_exists) *reinterpret_cast<uint2*>(share.values) = quantize(x, exponent);
  for (int at = lane_index() % kTileLanes; share.tile_exists && at <= share.padding;
       at += kTileLanes) {
    share.exponent[at] = at > 0 ? 0 : exponent;
  }
}

#else

// The values in the first two words, and the exponent in the third.
DEVICE Unit<16> load(const Share& share) {
  if (!share.lane_exists) return {};
  const uint2 values = *reinterpret_cast<const uint2*>(share.values);
  return {values.x, values.y, *share.exponent};
}

DEVICE void store(const Args& args, const Share& share, const Unit<16>& loaded) {
  float x[kPerLane];
  E4M3::unpack(loaded.word[0], x);
  E4M3::unpack(loaded.word[1], x + 4);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    x[i] *= power_of_two(loaded.word[2]);
    if (fabsf(x[i]) > args.most) x[i] = copysignf(args.most, x[i]);  // fminf would drop a NaN
  }
  Unit<16> unit;
#pragma unroll
  for (int w = 0; w < 4; ++w) unit.word[w] = Element::pack(x + 2 * w);
  if (share.lane_exists) st_global(share.plain, unit);
}

#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    convert(const __grid_constant__ Args args, const Status status) {
  status.mark_sm();
  const u32 tiles = ceil_div(args.hidden, kTile), end = args.end_row ? *args.end_row : args.end;
  const u32 start = (args.first_row ? *args.first_row : args.first) * tiles, items = end * tiles;
  constexpr u32 kAtOnce = kThreads / kTileLanes;
  // The bound is the block's, so that all lanes reach the shuffles together.
  for (u32 first = start + blockIdx.x * kDepth * kAtOnce; first < items;
       first += gridDim.x * kDepth * kAtOnce) {
    const u32 item = first + threadIdx.x / kTileLanes;
    Unit<16> loaded[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) loaded[d] = load(Share(args, item + d * kAtOnce, end));
#pragma unroll
    for (int d = 0; d < kDepth; ++d) store(args, Share(args, item + d * kAtOnce, end), loaded[d]);
  }
}
