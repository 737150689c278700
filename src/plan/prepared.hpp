// How a prepared weight lies in its buffer: the codes of every batch, their scales, and then the global scales.
#pragma once

#include "blockscale/types.hpp"

namespace blockscale::plan {

class PreparedLayout {
 public:
  PreparedLayout(const QuantizedView& q, int device);

  [[nodiscard]] std::size_t bytes() const;

  /// The buffer has at least bytes().
  [[nodiscard]] QuantizedOutput in(std::span<std::byte> buffer) const;

 private:
  Format format_;
  Shape shape_;
  Storage storage_;
  ScaleLayout scale_layout_;
  std::size_t code_bytes_;
  std::size_t scale_bytes_;
  bool scale_by_row_;
  bool scale_by_batch_;

  [[nodiscard]] std::size_t global_scale_offset() const;
};

}  // namespace blockscale::plan
