// The six products of the experts, and the shapes that all of them share.
//
//   product       out              A (128 wide)         B (TILE_N wide)   sums over
//   Up            [picks, 2I]      x, gathered          gate_up           H
//   Down          [picks, H]       activation           down              I
//   GateGrad      [picks, 2I]      grad, gathered       down              H
//   InputGrad     [picks, H]       gate gradient        gate_up           2I
//   DownGrad      [E, H, I]        grad, gathered       activation        picks
//   UpGrad        [E, 2I, H]       x, gathered          gate gradient     picks
//
// UpGrad is computed transposed, so that the gathered operand is always the narrow one. For a
// matrix that lies as [E, in, out], the first four are TRANSPOSED, and the last two change places.
// Up and Down can add a BIAS. Where the activation has no gate, 2I is I.
//
// With LORA the first four go on to sum over an adapter's rank r, with a shrunk A [picks, r] and
// one of the adapter's factors as B. The last two, which then give the factors' gradients, can
// take an A that has a row for each pick. Two more products make a shrunk A from gathered rows:
//
//   Shrink        [picks, r]       x, gathered          a [E, r, H]       H
//   ShrinkGrad    [picks, r]       grad, gathered       b [E, H, r]       H
//
// In FP8 the first four are one kernel, Fp8Rows, whose A is packed rows, and the last two another,
// Fp8Picks, whose operands lie in slots. Neither has an activation in its epilogue.
#pragma once

#include "cuda/ptx_hopper.cuh"
#include "experts/fused/activation.cuh"
#include "experts/hopper/slots.cuh"

#ifndef TRANSPOSED
#define TRANSPOSED 0
#endif
#ifndef BIAS
#define BIAS 0
#endif

enum class Product {
  Up,
  Down,
  GateGrad,
  InputGrad,
  DownGrad,
  UpGrad,
  Shrink,
  ShrinkGrad,
  Fp8Rows,
  Fp8Picks
};

constexpr Product kProduct = Product::PRODUCT;
constexpr bool kFp8 = kProduct == Product::Fp8Rows || kProduct == Product::Fp8Picks;
constexpr bool kOverPicks =
    kProduct == Product::DownGrad || kProduct == Product::UpGrad || kProduct == Product::Fp8Picks;
constexpr bool kGathers =
    kProduct != Product::Down && kProduct != Product::InputGrad && kProduct != Product::Fp8Picks;
// Whether an operand's rows in memory run along the summed dimension.
constexpr bool kAAlongK = !kOverPicks || kFp8;
constexpr bool kBAlongK = (kProduct == Product::Up || kProduct == Product::Down ||
                           kProduct == Product::Shrink || kFp8) != bool(TRANSPOSED);

// Operands are loaded in boxes of 64 lines. A line is 128 bytes, whose 16-byte units are swizzled
// by the line's number. A stage is two boxes of A and two or four of B. To the TMA, two FP8 values
// are one.
constexpr int kBox = 64, kBoxBytes = kBox * kBox * 2;
constexpr int kStep = kFp8 ? 2 * kBox : kBox;  // along the summed dimension
constexpr int kTileM = 128, kTileN = TILE_N, kBoxesOfB = kTileN / kBox;
constexpr int kStages = 24 / (2 + kBoxesOfB), kStageBytes = (2 + kBoxesOfB) * kBoxBytes;
constexpr int kPanelBytes = 2 * kBoxBytes, kScaleBytes = 5 * kTile;
static_assert(kTileN == 256 || (kTileN == 128 && !kFp8));
// A tile of Up has the gate's and the up columns of the same columns of the activation.
constexpr int kTileColumns = kProduct == Product::Up ? kTileN / kOutputs : kTileN;

DEVICE u32 swizzled(int unit, int line) { return (unit ^ (line & 7)) * 16; }

// Tensors with a row for each pick cover the whole call. Only `out` may hold just one chunk's.
struct Args {
  TensorMap a, b, c;           // over picks and in FP8, `c` takes the place of `out`
  const char *own, *received;  // the rows that A is gathered from, as in chunk.cuh
  const char *a_scales, *b_scales;
  const int* row_of;  // for Fp8Rows and with LORA, null if `own` has a row for each pick
  const float* weight_of;
  const int* offsets;  // [chunks, experts + 1]
  u32* next_work;      // zero between kernels
  char* out;
  const char* preactivation;  // read by GateGrad. It is never interleaved
  char* activation;           // written by Up, and by GateGrad if it is not null
  float* dots;                // written by GateGrad
  int experts, chunks;
  int m, n, k;  // m or k is unused where picks take its place. For Up, n is I.
  float scale;
  int row_bytes;
  u32 tokens;        // the rows of `own`
  int out_of_chunk;  // whether `out` begins at the chunk's first pick
  int adds;          // over picks: whether the result is added to what `c` holds
  const char* bias;  // [E, outputs]
  int padding[12];
#if LORA
  TensorMap shrunk, factor;
  int rank, lora_padding[15];
#endif
};

// How many of a tile's steps, at its end, are an adapter's.
DEVICE int lora_steps(const Args& args) {
#if LORA
  return kOverPicks ? 0 : ceil_div(args.rank, kStep);
#else
  return 0;
#endif
}

struct alignas(16) Tile {
  int expert;
  int m, rows;  // the first row, and how many of the 128 are real
  int n;
  int steps;     // negative when there are no more tiles
  int shares_b;  // both blocks of the cluster have the same B, and each loads half of it
  // Over picks: the expert's, in the first chunk. Otherwise `first_pick` is that of `out`'s row 0.
  int first_pick, end_pick;
};

// Addresses in a block's shared memory.
struct Shared {
  u32 base;

  DEVICE u32 a(int stage) const { return base + stage * kStageBytes; }
  DEVICE u32 b(int stage) const { return a(stage) + 2 * kBoxBytes; }
  DEVICE u32 panel(int warpgroup) const { return a(kStages) + warpgroup * kPanelBytes; }
  // Two in turn: a reader's loads can still be under way when its arrival on tile_taken lands.
  DEVICE u32 tile(u32 parity) const { return panel(2) + parity * sizeof(Tile); }
  DEVICE u32 tile_posted() const { return tile(2); }
  DEVICE u32 tile_taken() const { return tile_posted() + 8; }  // used in block 0 only
  DEVICE u32 stage_loaded(int stage) const { return tile_taken() + 8 + 8 * stage; }
  DEVICE u32 stage_used(int stage) const { return stage_loaded(kStages) + 8 * stage; }
  // Fp8Rows, in every fourth step: four steps' exponents for each row, then for each half of B.
  // Fp8Picks: the `exponents` of A's SlotScales, then the `pairs` of B's two.
  DEVICE u32 scales(int stage) const { return panel(2) + 256 + stage * kScaleBytes; }
};

// A position in the ring of stages.
struct Ring {
  int stage = 0;
  u32 parity = 0;

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};
