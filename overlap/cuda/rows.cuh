// A warp sums some rows into one, in fp32 and in a fixed order.
//
// The rows may be far away, so the speed is set by the bytes in flight. The loop is therefore
// specialised for the number of rows: each thread keeps about kLoads loads going, whether they
// come from two rows or from eight. That takes the 128 registers of a block of 512 threads.
#pragma once

#include "cuda/ptx.cuh"

constexpr int kSumThreads = 512;
constexpr int kLoads = 16;

template <class Element, int Bytes>
struct Sum {
  static constexpr int kWords = Unit<Bytes>::kWords;
  float value[kWords][Element::kPerWord] = {};

  DEVICE void add(const Unit<Bytes>& unit) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      float part[Element::kPerWord];
      Element::unpack(unit.word[w], part);
#pragma unroll
      for (int i = 0; i < Element::kPerWord; ++i) value[w][i] += part[i];
    }
  }

  DEVICE void store(char* to) const {
    Unit<Bytes> unit;
#pragma unroll
    for (int w = 0; w < kWords; ++w) unit.word[w] = Element::pack(value[w]);
    st_global(to, unit);
  }
};

// Takes the lowest lane out of `lanes` and returns that lane's row.
DEVICE const char* next_row(const char* row, u32& lanes) {
  const int lane = __ffs(lanes) - 1;
  lanes &= lanes - 1;
  return from_lane(row, lane);
}

template <class Element, int Bytes, int Count>
DEVICE void sum_some(char* to, const char* row, u32 lanes, int row_bytes) {
  constexpr int kDepth = Count == 1 ? 8 : (kLoads + Count / 2 + 1) / Count;
  constexpr int kStride = 32 * Bytes;
  const char* rows[Count];
#pragma unroll
  for (int r = 0; r < Count; ++r) rows[r] = next_row(row, lanes);

  for (int at = lane_index() * Bytes; at < row_bytes; at += kDepth * kStride) {
    Unit<Bytes> units[kDepth][Count] = {};
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int r = 0; r < Count; ++r) {
        if (at + d * kStride < row_bytes)
          units[d][r] = ld_global<Bytes>(rows[r] + at + d * kStride);
      }
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      Sum<Element, Bytes> sum;
#pragma unroll
      for (int r = 0; r < Count; ++r) sum.add(units[d][r]);
      if (at + d * kStride < row_bytes) sum.store(to + at + d * kStride);
    }
  }
}

template <class Element, int Bytes>
DEVICE void sum_any(char* to, const char* row, u32 lanes, int row_bytes) {
  for (int start = 0; start < row_bytes; start += 32 * Bytes) {
    const int at = start + lane_index() * Bytes;
    Sum<Element, Bytes> sum;
    for (u32 left = lanes; left != 0;) {
      Unit<Bytes> units[kLoads] = {};
#pragma unroll
      for (int r = 0; r < kLoads; ++r) {
        if (left == 0) continue;
        const char* from = next_row(row, left);
        if (at < row_bytes) units[r] = ld_global<Bytes>(from + at);
      }
#pragma unroll
      for (int r = 0; r < kLoads; ++r) sum.add(units[r]);
    }
    if (at < row_bytes) sum.store(to + at);
  }
}

// Each lane brings a row or null. They are added in lane order; none at all gives zeros.
template <class Element, int Bytes>
DEVICE void sum_rows(char* to, const char* row, int row_bytes) {
  const u32 lanes = __ballot_sync(kAllLanes, row != nullptr);
  // clang-format off
  switch (__popc(lanes)) {
    case 1: return sum_some<Element, Bytes, 1>(to, row, lanes, row_bytes);
    case 2: return sum_some<Element, Bytes, 2>(to, row, lanes, row_bytes);
    case 3: return sum_some<Element, Bytes, 3>(to, row, lanes, row_bytes);
    case 4: return sum_some<Element, Bytes, 4>(to, row, lanes, row_bytes);
    case 5: return sum_some<Element, Bytes, 5>(to, row, lanes, row_bytes);
    case 6: return sum_some<Element, Bytes, 6>(to, row, lanes, row_bytes);
    case 7: return sum_some<Element, Bytes, 7>(to, row, lanes, row_bytes);
    case 8: return sum_some<Element, Bytes, 8>(to, row, lanes, row_bytes);
    default: return sum_any<Element, Bytes>(to, row, lanes, row_bytes);
  }
  // clang-format on
}
