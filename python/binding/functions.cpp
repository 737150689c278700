// The functions that python/blockscale calls. Each takes a flat list of arguments, which is the cheapest to pass.
#include <tvm/ffi/container/array.h>

#include <vector>

#include "api/gemm.hpp"
#include "held_view.hpp"
#include "plan/validate.hpp"

namespace blockscale::python {
namespace {

/// Hands out a function's arguments in order.
class Reader {
 public:
  Reader(const TVMFFIAny* values, int count) : values_(reinterpret_cast<const ffi::AnyView*>(values), count) {}

  [[nodiscard]] bool done() const { return next_ == values_.size(); }
  ffi::AnyView next() { return done() ? ffi::AnyView() : values_[next_++]; }
  Array array(const Argument& argument) { return call.array(argument, next()); }

  const QuantizedView& held_view(const Argument& argument) {
    const HeldView& held = *next().cast<const HeldView*>();
    call.expect_device(argument, held.device);
    return held.view;
  }

  /// Reads a QTensor's data, scales, global scale and tag.
  QuantizedView qtensor(const Argument& argument) {
    const Array data = array(argument.dot("data"));
    const Array scales = array(argument.dot("scales"));
    const ffi::AnyView global_scale = next();
    const int tag = next().cast<int>();
    QuantizedView view = quantized(data, scales, static_cast<Format>(tag / 2), static_cast<ScaleLayout>(tag % 2));
    view.global_scale = call.factor(argument.dot("global_scale"), global_scale, view.shape);
    return view;
  }

  Call call;

 private:
  std::span<const ffi::AnyView> values_;
  int next_ = 0;
};

template <class Enum>
Enum parse_or_default(const Argument& argument, ffi::AnyView value) {
  return value == nullptr ? Enum{} : parse<Enum>(argument, value);
}

template <class Enum>
ffi::Array<ffi::String> names(const std::vector<Enum>& values) {
  ffi::Array<ffi::String> list;
  for (const Enum value : values) list.push_back(std::string(name(value)));
  return list;
}

template <class T>
Strided<T> writable(const Strided<const T>& rows) {
  return {const_cast<T*>(rows.data), rows.row_stride, rows.batch_stride};
}

/// (format, scale layout) -> the number that stands for both, and spares each call parsing their names.
ffi::Any tag(Reader& in) {
  const auto format = parse<Format>({"format"}, in.next());
  return static_cast<int>(format) * 2 + static_cast<int>(parse<ScaleLayout>({"scale_layout"}, in.next()));
}

/// (data, scales, global scale, tag, then a DLPack table and a Python object for each tensor) -> a HeldView, and K
ffi::Any view_qtensor(Reader& in) {
  const QuantizedView view = in.qtensor({});
  const auto held = ffi::make_object<HeldView>(view, in.call.device());
  while (!in.done()) {
    const auto* table = static_cast<const DLPackExchangeAPI*>(in.next().cast<void*>());
    held->watch(table, in.next().cast<void*>());
  }
  return ffi::Array<ffi::Any>{ffi::ObjectRef(held), view.shape.cols};
}

/// (HeldView, ...) -> whether a tensor of any has been moved or reshaped
ffi::Any any_stale(Reader& in) {
  bool stale = false;
  while (!in.done() && !stale) stale = in.next().cast<const HeldView*>()->is_stale();
  return stale;
}

/// (x, tag) -> the bytes of a row's codes, of a row's plain scales, and of a batch's scales
ffi::Any quantized_sizes(Reader& in) {
  const Shape shape = dense(in.array({"x"})).shape;
  const int tag = in.next().cast<int>();
  const auto format = static_cast<Format>(tag / 2);
  const auto layout = static_cast<ScaleLayout>(tag % 2);
  plan::validate_shape({"x"}, format, layout, shape);
  const Shape row{1, shape.cols};
  return ffi::Array<std::int64_t>{code_bytes(format, row), scale_bytes(format, ScaleLayout::plain, row),
                                  scale_bytes(format, layout, shape)};
}

/// (x, rule, mode, given scale, counts, then the data, scales and global scale to fill, and their tag)
ffi::Any quantize(Reader& in) {
  const DenseOutput x = dense(in.array({"x"}));
  QuantizeOptions options{parse_or_default<Rule>({"rule"}, in.next()),
                          parse<GlobalScaleMode>({"global_scale"}, in.next())};
  const bool inverse = options.global_scale == GlobalScaleMode::inverse;
  options.given = in.call.factor({inverse ? "inverse_global_scale" : "global_scale"}, in.next(), x.shape);
  options.counts = in.call.counts(in.next(), x.shape);
  const QuantizedView out = in.qtensor({"out"});
  blockscale::quantize({x.data, x.dtype, x.shape, x.row_stride, x.batch_stride},
                       {out.format, out.shape, writable(out.codes), writable(out.scales), out.scale_layout,
                        writable(out.global_scale.array)},
                       in.call.context(quantize_workspace(x.shape, options)), options);
  return {};
}

/// (HeldView, out)
ffi::Any dequantize(Reader& in) {
  const QuantizedView& q = in.held_view({"q"});
  const DenseOutput out = dense(in.array({"out"}));
  blockscale::dequantize(q, out, in.call.context());
  return {};
}

void run(const GroupedGemm& product, Call& call) { product.run(call.context(product.workspace_bytes())); }

/// (whether only to explain, backend, tile rows, tile tokens, out_dtype, the group count, then every a, every b,
/// every out and, if there are any, every alpha)
ffi::Any grouped_gemm(Reader& in) {
  const bool explain = in.next().cast<bool>();
  GemmOptions options{parse_or_default<Backend>({"backend"}, in.next()),
                      {in.next().cast<int>(), in.next().cast<int>()}};
  const ffi::AnyView out_dtype = in.next();
  std::vector<Group> groups(in.next().cast<int>());
  for (std::int64_t i = 0; Group& group : groups) group.a = in.held_view({"a", i++});
  for (std::int64_t i = 0; Group& group : groups) group.b = in.held_view({"b", i++});
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    Group& group = groups[i];
    group.out = dense(in.array({"out", i}));
    if (out_dtype != nullptr && parse<DType>({"out_dtype"}, out_dtype) != group.out.dtype) {
      refuse_type(Argument{"out", i}, " has dtype ", name(group.out.dtype), "; expected ",
                  out_dtype.cast<std::string>(), ", the out_dtype");
    }
  }
  for (std::int64_t i = 0; Group& group : groups)
    group.alpha = in.call.factor({"alpha", i++}, in.next(), {1, 1, group.a.shape.batches});
  if (groups.empty()) options.backend = Backend::automatic;  // with no data there is no device for it to suit
  const GroupedGemm product(groups, in.call.device(), options);
  if (explain) return ffi::String(product.explain());
  run(product, in.call);
  return {};
}

/// (a, b, c, sfa, sfb, M, N, K and L of each group), as the GPU MODE task lays them out
ffi::Any gpumode(Reader& in) {
  std::vector<Group> groups;
  for (std::int64_t i = 0; !in.done(); ++i) {
    const Array a = in.array({"a", i}).batches_first();
    const Array b = in.array({"b", i}).batches_first();
    const DenseOutput c = dense(in.array({"c", i}).batches_first());
    const Group& group =
        groups.emplace_back(Group{quantized(a, in.array({"sfa", i}), Format::nvfp4, ScaleLayout::interleaved),
                                  quantized(b, in.array({"sfb", i}), Format::nvfp4, ScaleLayout::interleaved), c});
    const std::array found{group.a.shape.rows, group.b.shape.rows, group.a.shape.cols, group.a.shape.batches};
    for (std::size_t d = 0; d < found.size(); ++d) {
      if (const auto stated = in.next().cast<std::int64_t>(); stated != found[d]) {
        refuse(Argument{"problem_sizes", i}, " has ", "MNKL"[d], " = ", stated, "; expected ", found[d],
               ", as in the tensors");
      }
    }
  }
  run(GroupedGemm(groups, in.call.device(), {}), in.call);
  return {};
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

/// () -> for each device: its name, product, compute capability, processors and back ends
ffi::Any devices(Reader& /*in*/) {
  ffi::Array<ffi::Array<ffi::Any>> list;
  for (const DeviceInfo& info : blockscale::devices()) {
    list.push_back({ffi::String(device_name(info.device)), ffi::String(info.name), info.compute_capability,
                    info.processors, names(info.backends)});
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

int invoke(ffi::Any (*function)(Reader&), const TVMFFIAny* values, int count, TVMFFIAny* result) {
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

}  // namespace

#define BLOCKSCALE_BIND(function)                                                                                    \
  extern "C" BLOCKSCALE_EXPORT int __tvm_ffi_##function(void* /*self*/, const TVMFFIAny* values, std::int32_t count, \
                                                        TVMFFIAny* result) {                                         \
    return invoke(function, values, count, result);                                                                  \
  }

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(tag)
BLOCKSCALE_BIND(view_qtensor)
BLOCKSCALE_BIND(any_stale)
BLOCKSCALE_BIND(quantized_sizes)
BLOCKSCALE_BIND(quantize)
BLOCKSCALE_BIND(dequantize)
BLOCKSCALE_BIND(grouped_gemm)
BLOCKSCALE_BIND(gpumode)
BLOCKSCALE_BIND(retype)
BLOCKSCALE_BIND(devices)
BLOCKSCALE_BIND(built_backends)
BLOCKSCALE_BIND(init)
BLOCKSCALE_BIND(version)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
