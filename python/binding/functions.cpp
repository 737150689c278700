// Devices, the version, and array types that NumPy cannot export.
#include <tvm/ffi/container/array.h>

#include <vector>

#include "reader.hpp"

namespace blockscale::python {
namespace {

template <class Enum>
ffi::Array<ffi::String> names(const std::vector<Enum>& values) {
  ffi::Array<ffi::String> list;
  for (const Enum value : values) list.push_back(std::string(name(value)));
  return list;
}

/// (array, name of a type of the same size) -> the same memory as that type
ffi::Any retype(Reader& in) {
  struct Borrowed {
    ffi::Tensor owner;
    void AllocData(DLTensor* tensor) const {
      tensor->data = static_cast<std::byte*>(owner.data_ptr()) + owner.byte_offset();
    }
    void FreeData(DLTensor* /*tensor*/) const {}
  };
  const auto bits = in.next().cast<ffi::Tensor>();
  return ffi::Tensor::FromNDAllocStrided(Borrowed{bits}, bits.shape(), bits.strides(), in.next().cast<DLDataType>(),
                                         bits.device());
}

/// () -> for each device: its name, product, compute capability, processors, back ends and doubt
ffi::Any devices(Reader& /*in*/) {
  ffi::Array<ffi::Array<ffi::Any>> list;
  for (const DeviceInfo& info : blockscale::devices()) {
    list.push_back({ffi::String(device_name(info.device)), ffi::String(info.name), info.compute_capability,
                    info.processors, names(info.backends), ffi::String(info.doubt)});
  }
  return list;
}

ffi::Any built_backends(Reader& /*in*/) { return names(blockscale::built_backends()); }

/// (device number)
ffi::Any init(Reader& in) {
  blockscale::init(in.next().cast<int>());
  return {};
}

ffi::Any version(Reader& /*in*/) { return ffi::String(std::string(blockscale::version())); }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(retype)
BLOCKSCALE_BIND(devices)
BLOCKSCALE_BIND(built_backends)
BLOCKSCALE_BIND(init)
BLOCKSCALE_BIND(version)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
