// Small helpers for code that both the host and the device compile.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define BLOCKSCALE_INLINE __host__ __device__ __forceinline__
#else
#define BLOCKSCALE_INLINE inline
#endif

/// For a large lambda in a kernel, where a call would put its captures in memory.
#define BLOCKSCALE_INLINE_LAMBDA __attribute__((always_inline))

namespace blockscale {

template <class To, class From>
BLOCKSCALE_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

/// For a >= 0. It cannot overflow.
template <class A, class B>
BLOCKSCALE_INLINE constexpr A ceil_div(A a, B b) {
  return static_cast<A>(a / b + (a % b != 0 ? 1 : 0));
}

template <class A, class B>
BLOCKSCALE_INLINE constexpr A round_up(A a, B b) {
  return static_cast<A>(ceil_div(a, b) * b);
}

}  // namespace blockscale
