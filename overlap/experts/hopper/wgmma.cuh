// A warpgroup's matrix product, with both operands in shared memory: 64 x TILE_N x 16, or in FP8
// 64 x 128 x 32.
#pragma once

#include "experts/hopper/problem.cuh"

// Thread t of warp w holds rows 16 w + t / 4 and 8 below it. Of each 8 columns j it holds columns
// 2 (t % 4) and the next: the upper row's in [4 j] and [4 j + 1], the lower row's after them.
using Accumulators = float[kTileN / 2];

// An operand in boxes with the 128-byte swizzle: groups of 8 lines lie 1024 bytes apart, and, if
// its lines do not run along k, groups of 64 columns lie a box apart.
// This is the lower word of its descriptor. The upper one is the same for all.
DEVICE u32 describe(u32 address) { return address % 0x40000 / 16 | kBoxBytes / 16 << 16; }
DEVICE u64 whole(u32 lower) { return lower | u64(1024 / 16) << 32 | u64(1) << 62; }

// What a descriptor grows by for the next instruction along k.
template <bool AlongK>
constexpr u32 kNextSlice = (AlongK ? 32 : 16 * 128) / 16;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from reading the accumulators before the wait that precedes this.
template <int Count>
DEVICE void settle(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// clang-format off
#define PTX_TYPE_BF16 ".bf16"
#define PTX_TYPE_F16 ".f16"
#define PASTE(a, b) a##b
#define PTX_TYPE(element) PASTE(PTX_TYPE_, element)
#define REGISTERS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define REGISTERS_16(i) REGISTERS_4(i), REGISTERS_4(i + 4), REGISTERS_4(i + 8), REGISTERS_4(i + 12)
#define REGISTERS_64(i) \
  REGISTERS_16(i), REGISTERS_16(i + 16), REGISTERS_16(i + 32), REGISTERS_16(i + 48)

DEVICE void wgmma(float (&d)[128], u32 a, u32 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32" PTX_TYPE(ELEMENT) PTX_TYPE(ELEMENT) " {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, "
      "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "
      "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127 "
      "}, %128, %129, accumulate, 1, 1, %131, %132; }"
      : REGISTERS_64(0), REGISTERS_64(64)
      : "l"(whole(a)), "l"(whole(b)), "r"(int(accumulate)), "n"(int(!kAAlongK)), "n"(int(!kBAlongK)));
}

#define NARROW_SUMS \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
  "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}"

DEVICE void wgmma(float (&d)[64], u32 a, u32 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32" PTX_TYPE(ELEMENT) PTX_TYPE(ELEMENT) NARROW_SUMS
      ", %64, %65, accumulate, 1, 1, %67, %68; }"
      : REGISTERS_64(0)
      : "l"(whole(a)), "l"(whole(b)), "r"(int(accumulate)), "n"(int(!kAAlongK)), "n"(int(!kBAlongK)));
}

DEVICE void wgmma_fp8(float (&d)[64], u32 a, u32 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3" NARROW_SUMS
      ", %64, %65, accumulate, 1, 1; }"
      : REGISTERS_64(0)
      : "l"(whole(a)), "l"(whole(b)), "r"(int(accumulate)));
}
// clang-format on
