// The inline PTX that every GPU from sm_80 on has. Hopper's is in ptx_hopper.cuh.
// A wrapper's name gives its memory order and scope.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kAllLanes = 0xffffffffu;

DEVICE int lane_index() { return threadIdx.x % 32; }
// Through a shuffle, so that the compiler knows that it is the same in every lane. So all lanes
// must call it together.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE u32 lanes_below() { return (1u << lane_index()) - 1; }

template <class T>
DEVICE T* from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));
}

// One warp turns counts into the sums of those before, with the total at the end.
DEVICE void scan(int* values, int count) {
  int carry = 0;
  for (int first = 0; first <= count; first += 32) {
    const int i = first + lane_index(), mine = i < count ? values[i] : 0;
    int sum = mine;
    for (int step = 1; step < 32; step *= 2) {
      const int below = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_index() >= step) sum += below;
    }
    if (i <= count) values[i] = carry + sum - mine;
    carry += __shfl_sync(kAllLanes, sum, 31);
  }
}

// One instruction, and opaque: the compiler would otherwise keep each row's 64-bit offset.
DEVICE const char* row_address(const char* base, u32 row, u32 row_bytes) {
  const char* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(base));
  return address;
}

DEVICE u64 nanoseconds_now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// The second argument of every kernel.
struct Status {
  u8* visited;   // a byte for each SM, or null
  u32* stalled;  // host memory; set when a wait inside the kernel runs out of time

  DEVICE void mark_sm() const {
    if (visited == nullptr || threadIdx.x != 0) return;
    u32 sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    visited[sm] = 1;
  }
};

// Flags

DEVICE u32 ld_acquire_sys(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void st_release_sys(u32* flag, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE void st_relaxed_sys(u32* flag, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE u32 ld_acquire_gpu(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void st_release_gpu(u32* flag, u32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE void fence_acq_rel_sys() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Data. A unit is what one thread moves at once: 16 bytes, unless rows are not aligned to that.

template <int Bytes>
struct Unit {
  static_assert(Bytes == 16 || Bytes == 4 || Bytes == 2 || Bytes == 1);
  static constexpr int kWords = (Bytes + 3) / 4;
  u32 word[kWords];
};

// Coherent, unlike ld.global.nc, so it may read what another GPU wrote.
template <int Bytes>
DEVICE Unit<Bytes> ld_global(const char* from) {
  Unit<Bytes> unit;
  if constexpr (Bytes == 16) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(unit.word[0]), "=r"(unit.word[1]), "=r"(unit.word[2]), "=r"(unit.word[3])
                 : "l"(from)
                 : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(unit.word[0]) : "l"(from) : "memory");
  } else if constexpr (Bytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(unit.word[0]) : "l"(from) : "memory");
  } else {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(unit.word[0]) : "l"(from) : "memory");
  }
  return unit;
}

template <int Bytes>
DEVICE void st_global(char* to, const Unit<Bytes>& unit) {
  if constexpr (Bytes == 16) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(unit.word[0]),
                 "r"(unit.word[1]), "r"(unit.word[2]), "r"(unit.word[3])
                 : "memory");
  } else if constexpr (Bytes == 4) {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(to), "r"(unit.word[0]) : "memory");
  } else if constexpr (Bytes == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(to), "r"(unit.word[0]) : "memory");
  } else {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(to), "r"(unit.word[0]) : "memory");
  }
}

// One instruction each: subnormal numbers count as zero.

DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Element types. Each converts a 32-bit word to kPerWord floats and back, rounding to nearest.

struct BF16 {
  static constexpr int kPerWord = 2;
  static DEVICE void unpack(u32 word, float* values) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000u);
  }
  static DEVICE u32 pack(const float* values) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
    return word;
  }
};

struct F16 {
  static constexpr int kPerWord = 2;
  static DEVICE void unpack(u32 word, float* values) {
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values[0]), "=f"(values[1])
        : "r"(word));
  }
  static DEVICE u32 pack(const float* values) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
    return word;
  }
};

struct F32 {
  static constexpr int kPerWord = 1;
  static DEVICE void unpack(u32 word, float* values) { values[0] = __uint_as_float(word); }
  static DEVICE u32 pack(const float* values) { return __float_as_uint(values[0]); }
};

#if __CUDA_ARCH__ >= 890
// Values past 448 become 448.
struct E4M3 {
  static constexpr int kPerWord = 4;
  static DEVICE void unpack(u32 word, float* values) {
    u32 low, high;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(low), "=r"(high)
        : "r"(word));
    F16::unpack(low, values);
    F16::unpack(high, values + 2);
  }
  static DEVICE u32 pack(const float* values) {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
    return word;
  }
};
#endif
