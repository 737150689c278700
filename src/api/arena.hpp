// The parts of a workspace.
#pragma once

#include <utility>

#include "blockscale/types.hpp"
#include "format/portable.hpp"

namespace blockscale {

/// Hands out aligned parts of a workspace. Plans depend only on alignment, so for them it starts anywhere.
class Arena {
 public:
  Arena() = default;
  explicit Arena(const std::byte* start) : next_(round_up(reinterpret_cast<std::uintptr_t>(start), kAlignment)) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t first = std::exchange(next_, next_ + round_up(count * sizeof(T), kAlignment));
    return reinterpret_cast<T*>(first);  // NOLINT(performance-no-int-to-ptr): there may be no workspace yet
  }

  Strided<std::uint8_t> take_rows(std::int64_t batches, std::int64_t rows, std::int64_t stride) {
    return {take<std::uint8_t>(batches * rows * stride), stride, rows * stride};
  }

  /// Of one that was made without a start: what a workspace at any address needs.
  [[nodiscard]] std::size_t needed() const { return next_; }

 private:
  static constexpr std::uintptr_t kAlignment = 256;

  std::uintptr_t next_ = kAlignment;
};

}  // namespace blockscale
