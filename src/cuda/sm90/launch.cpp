// Turns products and their plan into the wide kernel's arguments.
#include "cuda/common/expand.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/sm90.hpp"

namespace blockscale::cuda::sm90 {
namespace {

const void* kernel_of(Scheme scheme, bool converts) {
  return plan::with_scheme(scheme, [&]<Scheme S> { return kernel<S>(converts); });
}

/// Where a group's maps start in a launch of that many groups, or for the one after the last, where they all end.
int first_map(const Params& params, Scheme scheme, std::size_t index, std::size_t groups) {
  const auto bytes =
      reinterpret_cast<const std::byte*>(params.groups.data() + groups) - reinterpret_cast<const std::byte*>(&params);
  return static_cast<int>(ceil_div<std::size_t>(bytes, sizeof(CUtensorMap)) + index * maps_of(scheme));
}

CUtensorMap& map_of(Params& params, const GroupParams& group, Map which) {
  return const_cast<CUtensorMap&>(params.map(group, which));
}

/// An operand of each expert, or of a product that has none.
struct Operand {
  const Matrix& first;
  MatrixSteps steps;
  int experts;

  /// If two neighbours are aligned, all experts are.
  [[nodiscard]] Matrix second() const { return part_of(first, steps, 1); }
};

/// Fills in the map if TMA can read the codes.
Transport describe_codes(const Operand& operand, int box_rows, bool swizzled, CUtensorMap& map) {
  const Matrix& x = operand.first;
  const plan::ByteMatrices codes = plan::codes_of(x, operand.experts, operand.steps.codes);
  if (!x.tiled && !plan::suits_tma(codes)) {
    const bool aligned = rows_aligned(x.codes, x.code_stride, 8) && is_aligned(operand.second().codes, 8);
    return aligned ? Transport::async : Transport::bytes;
  }
  encode_tensor_map(map, codes, {std::min(kStageK / 8 * x.bits, kSliceBytes), box_height(x, box_rows), swizzled});
  return Transport::tma;
}

Transport describe_scales(const Matrix& x) {
  if (x.interleaved) return is_aligned(x.scales, 16) ? Transport::tma : Transport::bytes;
  return rows_aligned(x.scales, x.scale_stride, 4) ? Transport::async : Transport::bytes;
}

void describe_output(const Product& product, const Params& params, bool exchanged, GroupParams& group) {
  const Epilogue& epilogue = product.epilogue;
  const auto in_runs_of = [&](std::int64_t count) {
    const std::int64_t bytes = count * element_bytes(epilogue.dtype);
    const bool staged = epilogue.ending != Ending::plain;
    return staged || (product.b.rows % count == 0 && epilogue.stride % count == 0 && is_aligned(epilogue.out, bytes) &&
                      params.experts.epilogue.out % bytes == 0);
  };
  group.paired = in_runs_of(2);
  group.direct = in_runs_of(exchanged ? 4 : 2) && suits_direct_store(epilogue);
  group.uniform = exchanged ? epilogue.b_scale.stride == 0 && epilogue.bias.data == nullptr
                            : epilogue.a_scale.stride == 0 && epilogue.row_scale.data == nullptr;
  group.bare = group.uniform && epilogue.bias.data == nullptr;
}

/// All of a group but its tiling. `expansion` is the shape of what is at `expanded`, if the route has one.
void describe_group(const Product& given, const plan::Route& route, const std::byte* expanded, const Matrix& expansion,
                    std::size_t index, std::size_t groups, Params& params) {
  const bool exchanged = plan::is_fp8_pair(route.scheme);
  GroupParams& group = params.groups[index];
  group.first_map = static_cast<std::uint8_t>(first_map(params, route.scheme, index, groups));
  Product& product = group.product = given;
  describe_output(product, params, exchanged, group);
  if (exchanged) std::swap(product.a, product.b);
  const Operand weights{product.b, params.experts.b, params.experts.count};
  group.code_transport =
      describe_codes(weights, product.epilogue.gate.half != 0 ? kHalvesBox : weight_box(route.scheme),
                     swizzles_weights(route.scheme), map_of(params, group, kCodeMap));
  group.scale_transport = std::max(describe_scales(weights.first), describe_scales(weights.second()));
  const bool has_bytes = keeps_scale_bytes(route.scheme) && product.b.scales != nullptr;
  group.copies_scales = has_bytes && group.scale_transport == Transport::tma && product.epilogue.gate.half == 0;
  group.needs_scale_warps = has_bytes && !group.copies_scales;
  params.has_scale_warps = group.needs_scale_warps || (index > 0 && params.has_scale_warps);
  group.expanded = expanded;
  group.expanded_octets = ceil_div(expansion.rows, kOctet);
  group.token_flags = route.expands ? flags_of(expanded, expansion, route) : nullptr;
  if (!plan::reads_a_in_place(route.scheme)) return;
  group.token_transport = describe_codes({product.a, params.experts.a, params.experts.count}, token_box(route.scheme),
                                         true, map_of(params, group, kTokenMap));
  // wgmma would need a fence after cp.async, which the warp that copies cannot give without waiting.
  if (group.token_transport == Transport::async) group.token_transport = Transport::bytes;
  if (exchanged && group.code_transport == Transport::async) group.code_transport = Transport::bytes;
}

Quantizes describe_input(const Matrix& a, const Input& input) {
  if (a.kind != Kind::bfloat16 || input.span != Input::kWhole) return Quantizes::any;
  if (input.is_plain()) return Quantizes::plain;
  constexpr int kBlock = sizes_of(Format::mxfp8).block;
  const DenseView& cache = input.cache;
  const bool suits =
      input.head_dim % kBlock == 0 && cache.shape.cols % kBlock == 0 && cache.dtype != DType::float16 &&
      rows_aligned(static_cast<const std::uint8_t*>(cache.data), cache.row_stride * element_bytes(cache.dtype), 16);
  if (!suits) return Quantizes::any;
  return cache.dtype == DType::float32 ? Quantizes::rotated_by_float32 : Quantizes::rotated_by_bfloat16;
}

using PaddedArguments = Padded<Arguments<kMostMaps>>;

void run(const PaddedArguments& padded, std::size_t groups, const plan::Route& route, cudaStream_t stream) {
  const Params& params = padded.argument;
  const bool converts = route.conversion == plan::Conversion::in_ring;
  const int threads = kThreads + (converts ? 32 * kConverterWarps : 0);
  const void* const end =
      reinterpret_cast<const CUtensorMap*>(&params) + first_map(params, route.scheme, groups, groups);
  launch_dependent(kernel_of(route.scheme, converts),
                   {dim3(params.schedule.block_count * params.cluster), dim3(threads), kSharedBytes, params.cluster},
                   {padded, end}, stream);
}

}  // namespace

cudaError_t configure_kernels() {
  for (int scheme = 0; scheme < plan::kSchemes; ++scheme) {
    for (const bool converts : {false, true}) {
      if (const void* kernel = kernel_of(static_cast<Scheme>(scheme), converts))
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    }
  }
  return cudaGetLastError();
}

int resident_clusters(int size) {
  return cuda::resident_clusters(kernel_of({}, false), {dim3(size), kThreads, kSharedBytes, size});
}

void launch(std::span<const Product> products, const plan::Route& route, const std::byte* expanded,
            const std::optional<QuantizingInput>& quantizing, const plan::Hardware& hardware,
            const GemmOptions& options, cudaStream_t stream) {
  PaddedArguments padded;
  Params& params = padded.argument;
  params.continues_pass = false;
  params.splits = route.splits ? 1 : 0;
  params.expert_count = params.expanded_rows_apart = 0;
  params.experts = Experts::none();
  params.quantizes = quantizing ? describe_input(products[0].a, quantizing->input) : Quantizes::nothing;
  static constexpr QuantizingInput kNone{};
  params.quantizing = quantizing ? *quantizing : kNone;
  for_each_plan(products, route, hardware, options, [&](std::span<const Product> launched, const Plan& plan) {
    for (std::size_t g = 0; g < launched.size(); ++g) {
      describe_group(launched[g], route, expanded, launched[g].a, g, launched.size(), params);
      expanded += plan::expanded_bytes(launched[g].a, route);
    }
    for (const Launch& launch : plan.launches()) {
      params.cluster = static_cast<std::uint8_t>(launch.cluster);
      params.schedule = launch.schedule;
      params.openings = launch.openings;
      for (std::size_t g = 0; g < launched.size(); ++g) {
        GroupParams& group = params.groups[g];
        group.tiling = launch.tilings[g];
        group.buffered = launch.buffers_results && group.direct;
        if (group.buffered)
          encode_tensor_map(map_of(params, group, kResultMap), plan::results_of(launched[g]),
                            {kSliceBytes, kResultBoxRows, true});
      }
      params.ends_pass = &launched.back() == &products.back() && &launch == &plan.launches().back();
      run(padded, launched.size(), route, stream);
      params.continues_pass = true;
    }
  });
}

void launch(const plan::RoutedPlan& plan, const std::byte* expanded, const plan::Hardware& hardware,
            cudaStream_t stream) {
  const Product& product = plan.routed.product;
  const Experts& experts = plan.routed.experts;
  PaddedArguments padded{};
  Params& params = padded.argument;
  params.ends_pass = true;
  params.splits = plan.route.splits ? 1 : 0;
  params.cluster = 1;
  params.expanded_rows_apart = plan.expanded_rows_apart();
  params.rows_of_a = product.a.rows;
  params.experts = experts;
  if (plan::is_fp8_pair(plan.route.scheme)) std::swap(params.experts.a, params.experts.b);
  params.schedule.block_count = most_clusters(hardware, 1);
  params.cuts = cuts_of(plan, params.schedule.block_count);
  describe_group(product, plan.route, expanded, plan.expansion(), 0, 1, params);
  params.groups[0].tiling.stages = stages_of(plan.route, product.a.cols);
  for (int launches = ceil_div(experts.count, kMaxExperts); launches > 0; --launches) {
    params.expert_count = ceil_div(experts.count - params.first_expert, launches);
    params.all_rounds = static_cast<std::uint32_t>(
        round_up(most_rounds(plan, params.cuts, params.expert_count, params.schedule.block_count), kMaxRounds));
    for (params.first_round = 0; params.first_round < params.all_rounds; params.first_round += kMaxRounds)
      run(padded, 1, plan.route, stream);
    params.first_expert += params.expert_count;
  }
}

}  // namespace blockscale::cuda::sm90
