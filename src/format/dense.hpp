// The unquantized element types, and addressing of views.
#pragma once

#include "blockscale/types.hpp"
#include "format/minifloat.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace blockscale {

// Each type widens exactly, and narrows to nearest, ties to even, overflowing to infinity.

struct Float32 {
  using Bits = std::uint32_t;
  BLOCKSCALE_INLINE static float widen(Bits bits) { return bits_as<float>(bits); }
  BLOCKSCALE_INLINE static Bits narrow(float x) { return bits_as<Bits>(x); }
};

struct Float16 {
  using Bits = std::uint16_t;
  using Finite = Minifloat<5, 10, 0x7BFF>;
  static constexpr std::uint32_t kInfinity = 0x7C00;
  static constexpr std::uint32_t kOverflow = 0x47800000;  // 65536 as FP32 bits: it rounds to infinity's code

  BLOCKSCALE_INLINE static float widen(Bits bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    if ((bits & ~Finite::kSign) == kInfinity) return bits_as<float>(kFloatInfinity | (bits & Finite::kSign) << 16);
    return Finite::decode(bits);
#endif
  }

  BLOCKSCALE_INLINE static Bits narrow(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    const std::uint32_t magnitude = magnitude_bits(x);
    if (magnitude > kFloatInfinity) return 0x7FFF;
    return static_cast<Bits>(Finite::round(std::min(magnitude, kOverflow)) | Finite::sign_of(x));
#endif
  }
};

struct BFloat16 {
  using Bits = std::uint16_t;

  BLOCKSCALE_INLINE static float widen(Bits bits) { return bits_as<float>(std::uint32_t{bits} << 16); }

  BLOCKSCALE_INLINE static Bits narrow(float x) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
    if (magnitude_bits(x) > kFloatInfinity) return 0x7FFF;
    const auto bits = bits_as<std::uint32_t>(x);
    return static_cast<Bits>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
  }
};

/// Calls `visit` with the traits of `dtype`.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
BLOCKSCALE_INLINE void with_dtype(DType dtype, Visit visit) {
  if (dtype == DType::float16) {
    visit(Float16{});
  } else if (dtype == DType::bfloat16) {
    visit(BFloat16{});
  } else {
    visit(Float32{});
  }
}

BLOCKSCALE_INLINE constexpr int element_bytes(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

template <class T>
BLOCKSCALE_INLINE T* row_of(const Strided<T>& rows, std::int64_t row, std::int64_t batch = 0) {
  return rows.data + batch * rows.batch_stride + row * rows.row_stride;
}

template <class Bits, class Void>
BLOCKSCALE_INLINE Bits* row_of(const BasicDenseView<Void>& view, std::int64_t row, std::int64_t batch = 0) {
  return static_cast<Bits*>(view.data) + batch * view.batch_stride + row * view.row_stride;
}

BLOCKSCALE_INLINE float value_of(const Factor& factor, std::int64_t row, std::int64_t batch = 0) {
  return factor.array.data == nullptr ? factor.value : *row_of(factor.array, row, batch);
}

BLOCKSCALE_INLINE bool is_aligned(const void* pointer, std::int64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

BLOCKSCALE_INLINE bool rows_aligned(const std::uint8_t* first, std::int64_t stride, int bytes) {
  return is_aligned(first, bytes) && stride % bytes == 0;
}

}  // namespace blockscale
