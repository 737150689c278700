// A QTensor as the library sees it: checked once, and watched in case PyTorch moves its memory.
#pragma once

#include <vector>

#include "arguments.hpp"

namespace blockscale::python {

/// Converting a tensor costs a quarter of a microsecond, which for eight groups is more than both launches.
/// So a view is kept, and each call only looks at where its tensors now are. Python keeps them alive.
class HeldView : public ffi::Object {
 public:
  HeldView(const QuantizedView& view, int device) : view(view), device(device) {}

  /// These two need Python's lock. `tensor` is the address of a Python object whose type has this DLPack table.
  void watch(const DLPackExchangeAPI* table, void* tensor) {
    watched_.push_back({table, tensor, locate(table, tensor)});
  }

  [[nodiscard]] bool has_moved() const {
    return std::ranges::any_of(watched_, [](const Watched& w) { return locate(w.table, w.tensor) != w.address; });
  }

  QuantizedView view;
  int device;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("blockscale.HeldView", HeldView, ffi::Object);

 private:
  struct Watched {
    const DLPackExchangeAPI* table;
    void* tensor;
    const void* address;
  };

  static const void* locate(const DLPackExchangeAPI* table, void* tensor) {
    DLTensor described;
    if (table->dltensor_from_py_object_no_sync(tensor, &described) != 0) throw ffi::EnvErrorAlreadySet();
    return static_cast<const std::byte*>(described.data) + described.byte_offset;
  }

  std::vector<Watched> watched_;
};

}  // namespace blockscale::python
