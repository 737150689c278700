// How python/blockscale calls the library. Each function takes a flat list of arguments, the cheapest thing to pass.
#pragma once

#include "held_view.hpp"
#include "qtensor.hpp"

namespace blockscale::python {

/// Hands out a function's arguments in order, and after them None.
class Reader {
 public:
  Reader(const TVMFFIAny* values, int count) : values_(reinterpret_cast<const ffi::AnyView*>(values), count) {}

  [[nodiscard]] bool done() const { return next_ == values_.size(); }
  [[nodiscard]] ffi::AnyView peek() const { return done() ? ffi::AnyView() : values_[next_]; }
  ffi::AnyView next() { return done() ? ffi::AnyView() : values_[next_++]; }
  Array array(const Argument& argument) { return call.array(argument, next()); }

  const QuantizedView& held_view(const Argument& argument) {
    const HeldView& held = *next().cast<const HeldView*>();
    call.expect_device(argument, held.device);
    return held.view;
  }

  Encoding encoding() { return Encoding::from_tag(next().cast<int>()); }

  /// Reads a QTensor's data, scales (None for fp8), global scale and tag.
  QuantizedView qtensor(const Argument& argument) {
    const Array data = array(argument.dot("data"));
    const ffi::AnyView scales = next();
    const ffi::AnyView global_scale = next();
    QuantizedView view = quantized(call, data, argument.dot("scales"), scales, encoding());
    view.global_scale = call.factor(argument.dot("global_scale"), global_scale, view.shape);
    return view;
  }

  Call call;

 private:
  std::span<const ffi::AnyView> values_;
  std::size_t next_ = 0;
};

template <class Enum>
Enum parse_or_default(const Argument& argument, ffi::AnyView value) {
  return value == nullptr ? Enum{} : parse<Enum>(argument, value);
}

inline int invoke(ffi::Any (*function)(Reader&), const TVMFFIAny* values, int count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  try {
    Reader in(values, count);
    *reinterpret_cast<ffi::Any*>(result) = function(in);
  } catch (const InvalidArgument& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const std::runtime_error& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  } catch (const std::bad_alloc& error) {
    throw ffi::Error("MemoryError", error.what(), "");
  }
  TVM_FFI_SAFE_CALL_END();
}

#define BLOCKSCALE_BIND(function)                                                                                    \
  extern "C" BLOCKSCALE_EXPORT int __tvm_ffi_##function(void* /*self*/, const TVMFFIAny* values, std::int32_t count, \
                                                        TVMFFIAny* result) {                                         \
    return invoke(function, values, count, result);                                                                  \
  }

}  // namespace blockscale::python
