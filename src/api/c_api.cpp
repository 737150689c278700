// The C interface of products, sizes and devices.
#include "api/c_api.hpp"

#include <vector>

using namespace blockscale;
using namespace blockscale::c_api;

namespace blockscale::c_api {

VectorView vector_of(const bs_vector& from) {
  return {from.values.data, static_cast<DType>(from.dtype), from.values.row_stride, from.values.batch_stride};
}

std::optional<Quantization> quantization_of(const bs_quantization* from) {
  if (from == nullptr) return std::nullopt;
  if (from->has_global_scale == 0 && from->global_scale != 0) {
    refuse("quantize_a has global_scale ", from->global_scale, "; expected has_global_scale to be set");
  }
  const auto mode = static_cast<GlobalScaleMode>(from->global_scale);
  return Quantization{static_cast<Format>(from->format), static_cast<Rule>(from->rule),
                      from->has_global_scale != 0 ? std::optional(mode) : std::nullopt, convert(from->given),
                      from->block_rows};
}

std::optional<QuantizedResult> result_of(const bs_quantized_result* from) {
  if (from == nullptr) return std::nullopt;
  return QuantizedResult{output_of(from->out), static_cast<Rule>(from->rule),
                         from->inverse != 0 ? GlobalScaleMode::inverse : GlobalScaleMode::given, convert(from->given)};
}

Group group_of(const bs_group& from) {
  return {convert(from.a),
          convert(from.b),
          dense<void>(from.out),
          convert(from.alpha),
          from.dense_a == nullptr ? std::nullopt : std::optional(dense<const void>(*from.dense_a)),
          vector_of(from.bias),
          vector_of(from.row_scale),
          convert(from.input),
          quantization_of(from.quantize_a),
          result_of(from.quantized_out)};
}

GemmOptions options_of(const bs_gemm_options* from) {
  if (from == nullptr) return {};
  return {static_cast<Backend>(from->backend),
          {from->tile.weight_rows, from->tile.tokens},
          from->expected_m,
          from->batch_invariant != 0};
}

}  // namespace blockscale::c_api

namespace {

static_assert(BS_FP8_BLOCK == static_cast<int>(Format::fp8_block) &&
              BS_INTERLEAVED == static_cast<int>(ScaleLayout::interleaved) &&
              BS_CODES_PREPARED == static_cast<int>(CodeLayout::prepared) &&
              BS_BFLOAT16 == static_cast<int>(DType::bfloat16) &&
              BS_BACKEND_SM120 == static_cast<int>(Backend::sm120) && BS_CPU == kCpu);

std::vector<Group> groups_of(const bs_group* from, std::size_t count) {
  std::vector<Group> groups;
  groups.reserve(count);
  for (const bs_group& group : std::span(count == 0 ? from : &required(from, "groups"), count)) {
    groups.push_back(group_of(group));
  }
  return groups;
}

Storage storage_of(const bs_storage* from) { return from == nullptr ? Storage{} : convert(*from); }

}  // namespace

bs_status bs_gemm(const bs_group* product, const bs_context* context, const bs_gemm_options* options) {
  return guarded([&] { gemm(group_of(required(product, "product")), convert(context), options_of(options)); });
}

bs_status bs_gemm_workspace(const bs_group* product, const bs_context* context, const bs_gemm_options* options,
                            size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        gemm_workspace(group_of(required(product, "product")), convert(context), options_of(options));
  });
}

bs_status bs_grouped_gemm(const bs_group* groups, size_t count, const bs_context* context,
                          const bs_gemm_options* options) {
  return guarded([&] { grouped_gemm(groups_of(groups, count), convert(context), options_of(options)); });
}

bs_status bs_grouped_gemm_workspace(const bs_group* groups, size_t count, const bs_context* context,
                                    const bs_gemm_options* options, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = grouped_gemm_workspace(groups_of(groups, count), convert(context), options_of(options));
  });
}

bs_status bs_scale_bytes(int32_t format, int32_t scale_layout, bs_shape shape, int64_t* bytes) {
  return bs_stored_scale_bytes(format, scale_layout, shape, nullptr, bytes);
}

bs_status bs_stored_scale_bytes(int32_t format, int32_t scale_layout, bs_shape shape, const bs_storage* storage,
                                int64_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = scale_bytes(static_cast<Format>(format), static_cast<ScaleLayout>(scale_layout),
                                           convert(shape), storage_of(storage));
  });
}

bs_status bs_code_bytes(int32_t format, bs_shape shape, const bs_storage* storage, int64_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = code_bytes(static_cast<Format>(format), convert(shape), storage_of(storage)); });
}

bs_status bs_init(int32_t device) {
  return guarded([&] { init(device); });
}

const char* bs_version() { return version().data(); }  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal

const char* bs_last_error() { return last_error.c_str(); }
