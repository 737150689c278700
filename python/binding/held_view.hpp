// A QTensor as the library sees it: checked once, and watched in case PyTorch moves or reshapes its tensors.
#pragma once

#include <algorithm>
#include <vector>

#include "arguments.hpp"

namespace blockscale::python {

/// Converting a tensor costs a quarter of a microsecond, which for eight groups is more than both launches.
/// So a view is kept, and each call only compares its tensors with what they were. Python keeps them alive.
class HeldView : public ffi::Object {
 public:
  HeldView(const QuantizedView& view, int device) : view(view), device(device) {}

  /// These two need Python's lock. `tensor` is the address of a Python object whose type has this DLPack table.
  void watch(const DLPackExchangeAPI* table, void* tensor) { watched_.emplace_back(table, tensor); }

  [[nodiscard]] bool is_stale() const { return std::ranges::any_of(watched_, &Watched::has_changed); }

  QuantizedView view;
  int device;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("blockscale.HeldView", HeldView, ffi::Object);

 private:
  class Watched {
   public:
    Watched(const DLPackExchangeAPI* table, void* tensor) : table_(table), tensor_(tensor), then_(describe()) {
      for (int d = 0; d < then_.ndim; ++d) axes_.at(d) = {then_.shape[d], then_.strides[d]};
    }

    [[nodiscard]] bool has_changed() const {
      const DLTensor now = describe();
      bool same = now.data == then_.data && now.byte_offset == then_.byte_offset && now.ndim == then_.ndim &&
                  now.dtype == then_.dtype;
      for (int d = 0; same && d < now.ndim; ++d) same = axes_[d] == std::pair(now.shape[d], now.strides[d]);
      return !same;
    }

   private:
    [[nodiscard]] DLTensor describe() const {
      DLTensor described;
      if (table_->dltensor_from_py_object_no_sync(tensor_, &described) != 0) throw ffi::EnvErrorAlreadySet();
      return described;
    }

    const DLPackExchangeAPI* table_;
    void* tensor_;
    DLTensor then_;  ///< Its shape and strides point into the tensor, so axes_ has copies.
    std::array<std::pair<std::int64_t, std::int64_t>, Array::kMaxDims> axes_{};
  };

  std::vector<Watched> watched_;
};

}  // namespace blockscale::python
