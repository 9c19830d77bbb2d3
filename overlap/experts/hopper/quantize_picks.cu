// Makes the FP8 operands that have a row for each pick, a slot at a time (slots.cuh).
//
//   job         reads                            writes packed rows   and transposed
//   Activation  pre-activation                   activation
//   GateGrad    that, the activation's gradient  gate gradient        that, the activation
//   Arrived     packed rows, gathered                                 the same
//
// The BF16 products do the first two in their epilogues. The FP8 ones have no time to spare there,
// and the transposes need this pass over the rows anyway.
#include "experts/chunk.cuh"
#include "experts/fused/activation.cuh"
#include "experts/hopper/tiles_fp8.cuh"

enum class Job { Activation, GateGrad, Arrived };

constexpr Job kJob = Job::JOB;
static_assert(!kInterleaved);
// Arrived needs few registers, so one team can load while another works.
constexpr int kTeams = kJob == Job::Arrived ? 2 : 1;
// Either is null if no weight gradient needs it.
struct Transposed {
  char* values;        // [slots, channels, 128]
  SlotScales* scales;  // [slots, channels / 128]
};

struct Args {
  const int* offsets;  // [chunks, experts + 1], of the whole call
  const int* row_of;
  const float* weight_of;
  const char* source;         // the pre-activation
  Split<const char> arrived;  // for that job
  const char* grad;
  char* packed;
  float* dots;
  Transposed transposed, activation;
  int first_group, groups, experts;
  int tokens;     // the rows of `arrived.own`
  int channels;   // I, or for Arrived H
  int row_bytes;  // of packed rows
};

struct Slot {
  int number, first, count;

  DEVICE Slot(const Args& args, int number) : number(number) {
    int group = args.first_group;
    for (int step = 1 << 31 - __clz(args.groups); step > 0; step /= 2) {
      const int next = group + step;
      const bool exists = next < args.first_group + args.groups;
      if (exists && slot_of(args.offsets[next], next) <= number) group = next;
    }
    const int start = args.offsets[group];
    const bool is_expert = group % (args.experts + 1) < args.experts;
    first = start + (number - slot_of(start, group)) * kTile;
    count = is_expert && first >= start ? args.offsets[group + 1] - first : 0;
  }

  DEVICE bool has(int r) const { return Team::first_row() + r < count; }
  DEVICE u32 pick(int r) const { return first + Team::first_row() + r; }
};

using Rounded = Unit<16>[kRows];

DEVICE void expand(const Rounded& units, Patch& patch) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int w = 0; w < 4; ++w) Element::unpack(units[r].word[w], patch[r] + 2 * w);
  }
}

// Or the compiler would put the sums off until they are needed, and keep all their terms.
DEVICE void pin(Unit<16>& unit) {
#pragma unroll
  for (u32& word : unit.word) asm volatile("" : "+r"(word));
}

// Square `square` of a tensor of [picks, width].
DEVICE void load(const char* tensor, int width, const Slot& slot, int square, Rounded& units) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const char* column = tensor + (square * kTile + Team::first_column()) * 2;
    units[r] = {};
    if (slot.has(r)) units[r] = ld_global<16>(row_address(column, slot.pick(r), 2 * width));
  }
}

DEVICE void store_rows(const Args& args, int width, const Slot& slot, int square,
                       const Patch& patch) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const u32 exponent = exponent_of_lanes(patch[r]);
    if (!slot.has(r)) continue;
    char* row = args.packed + u64(slot.pick(r)) * u32(args.row_bytes);
    *reinterpret_cast<uint2*>(row + square * kTile + Team::first_column()) =
        quantize(patch[r], exponent);
    if (Team::first_column() == 0) row[width + square] = exponent;
  }
}

DEVICE void store_columns(const Team& team, Transposed to, int width, const Slot& slot, int square,
                          const Patch& patch) {
  if (to.values == nullptr) return;
  const i64 at = i64(slot.number) * (width / kTile) + square;
  team.measure_columns(patch, to.scales + at);
  float factors[kColumns];
  team.column_factors(factors);
  team.store_transposed(patch, factors, to.values + at * kTile * kTile, kTile);
}

DEVICE void activated(const Args& args, const Team& team, const Slot& slot, int square) {
  const int width = args.channels, squares = width / kTile;
  Rounded gate, up = {}, other;
  load(args.source, kOutputs * width, slot, square, gate);
  if constexpr (kGated) load(args.source, 2 * width, slot, squares + square, up);
  if constexpr (kJob == Job::GateGrad) load(args.grad, width, slot, square, other);
  float weights[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) weights[r] = slot.has(r) ? args.weight_of[slot.pick(r)] : 0;

  Patch patch;
  if constexpr (kJob == Job::Activation) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) other[r] = activate(gate[r], up[r], weights[r]);
    expand(other, patch);
    store_rows(args, width, slot, square, patch);
  } else {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const ActivationGrad grad(other[r], gate[r], up[r], weights[r]);
      gate[r] = grad.gate, up[r] = grad.up, other[r] = grad.activation;
      pin(gate[r]), pin(up[r]), pin(other[r]);
      const float dot = sum_of_16_lanes(grad.weight);
      if (slot.has(r) && Team::first_column() == 0)
        args.dots[u64(slot.pick(r)) * squares + square] = dot;
    }
#pragma unroll
    for (int half = 0; half < kOutputs; ++half) {
      expand(half ? up : gate, patch);
      store_rows(args, kOutputs * width, slot, half * squares + square, patch);
      store_columns(team, args.transposed, kOutputs * width, slot, half * squares + square, patch);
    }
    expand(other, patch);
    store_columns(team, args.activation, width, slot, square, patch);
  }
}

DEVICE void arrived(const Args& args, const Team& team, const Slot& slot, u32 first, u32 end) {
  u32 rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = slot.has(r) ? args.row_of[slot.pick(r)] : 0;
#pragma unroll 1
  for (u32 square = first; square < end; ++square) {
    const u32 column = square * kTile + Team::first_column();
    uint2 values[kRows] = {};
    u8 exponents[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!slot.has(r)) continue;
      asm volatile("" : "+r"(rows[r]));  // or the addresses would stay in registers, and spill
      const char* row = args.arrived.at(rows[r], args.tokens, args.row_bytes);
      values[r] = __ldca(reinterpret_cast<const uint2*>(row + column));
      exponents[r] = __ldca(row + args.channels + square);
    }
    Patch patch;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      E4M3::unpack(values[r].x, patch[r]);
      E4M3::unpack(values[r].y, patch[r] + 4);
#pragma unroll
      for (float& x : patch[r]) x *= power_of_two(exponents[r]);
    }
    store_columns(team, args.transposed, args.channels, slot, square, patch);
  }
}

extern "C" __global__ void __launch_bounds__(kTeams* kTeamThreads, 1)
    quantize_picks(const __grid_constant__ Args args, const Status status) {
  __shared__ TeamMemory memory[kTeams];
  const Team team(memory);
  status.mark_sm();
  const u32 squares = u32(args.channels) / kTile, teams = kTeams * gridDim.x;
  const int last_group = args.first_group + args.groups - 1;
  const int first_slot = slot_of(args.offsets[args.first_group], args.first_group);
  const u32 slots = slot_of(args.offsets[last_group], last_group) + 1 - first_slot;
  u32 item = Team::index() * gridDim.x + blockIdx.x;
  if constexpr (kJob == Job::Arrived) {
    // All slots, a few columns at a time, so that a row that several experts share stays in L2.
    constexpr u32 kBand = 4;
    for (; item < ceil_div(squares, kBand) * slots; item += teams) {
      const Slot slot(args, first_slot + item % slots);
      const u32 first = item / slots * kBand, end = min(first + kBand, squares);
      if (slot.count > 0) arrived(args, team, slot, first, end);
    }
  } else {
    for (; item < squares * slots; item += teams) {
      const Slot slot(args, first_slot + item / squares);
      if (slot.count > 0) activated(args, team, slot, item % squares);
    }
  }
}
