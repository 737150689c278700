// Dense, grouped and routed products.
#include <vector>

#include "api/gemm.hpp"
#include "api/moe.hpp"
#include "fusions.hpp"
#include "plan/validate.hpp"
#include "settings.hpp"

namespace blockscale::python {
namespace {

bool is_quantized(ffi::AnyView operand) { return operand.as<HeldView>() != nullptr; }

void run(const GroupedGemm& product, Call& call) { product.run(call.context(product.workspace_bytes())); }

ffi::Any finish(const GroupedGemm& product, Call& call, const Settings& settings) {
  if (settings.explain) return ffi::String(product.explain());
  run(product, call);
  return {};
}

/// `array` has a's leading dimensions, and `trailing` more.
void expect_leading(const Array& array, const Array& a, int trailing) {
  const auto leading = std::span(a.shape).first(a.ndim - 1);
  if (array.ndim != a.ndim - 1 + trailing || !std::equal(leading.begin(), leading.end(), array.shape.begin())) {
    refuse(array.name, " has shape ", array.shape_text(), "; expected ", tuple_text(leading),
           trailing == 0 ? "" : " and then N", ", as in a");
  }
}

/// Views the leading dimensions of a vector, or of an array of four or more, as batches of rows, as few as can be.
void flatten(Array& a, Array& out, std::optional<Array>& row_scale) {
  if (a.ndim == 0) refuse("a has shape (); expected (..., K)");
  const int leading = a.ndim - 1;
  if (leading == 0 && row_scale && row_scale->size() == 1) row_scale->ndim = 0;
  expect_leading(out, a, 1);
  if (row_scale) expect_leading(*row_scale, a, 0);
  const auto split_at = [leading](const Array& array, int split) {
    const std::optional<Array> rows = array.merged(split, leading);
    return rows && split != 0 ? rows->merged(0, split) : rows;
  };
  for (int split = 0; split < std::max(leading, 1); ++split) {
    const std::optional<Array> flat_a = split_at(a, split);
    const std::optional<Array> flat_out = split_at(out, split);
    const std::optional<Array> flat_scale = row_scale ? split_at(*row_scale, split) : std::nullopt;
    if (!flat_a || !flat_out || (row_scale && !flat_scale)) continue;
    a = *flat_a;
    out = *flat_out;
    row_scale = flat_scale;
    return;
  }
  refuse("a has strides ", a.strides_text(), " and out has ", out.strides_text(),
         row_scale ? concat(" and row_scale has ", row_scale->strides_text()) : "",
         "; expected leading dimensions that can be viewed as (batches, rows) without a copy");
}

/// For an `a` that was flattened, whose batches are not the caller's but follow from strides.
void expect_rows_alone(const Quantization& quantization, const Shape& a) {
  if (a.batches > 1 && (quantization.global_scale == GlobalScaleMode::tensor || quantization.block_rows > 1)) {
    refuse("quantize_a has a scale that spans rows; expected leading dimensions of a that can be viewed as one");
  }
}

/// (a, b, out, alpha, bias, row_scale, the settings, then the fusions). Those at the end that are None may be left out.
/// If it is `routed`, the batches of b, alpha and bias are experts.
Settings read_product(Reader& in, Group& group, bool routed) {
  std::optional<Array> a;
  if (is_quantized(in.peek())) {
    group.a = in.held_view({"a"});
  } else {
    a = in.array({"a"});
  }
  group.b = in.held_view({"b"});
  const ffi::AnyView result = in.next();
  std::optional<Array> out = is_quantized(result) ? std::nullopt : std::optional(in.call.array({"out"}, result));
  if (!out) in.next();  // the data of a quantized result, which has brought the stream
  const ffi::AnyView alpha = in.next();
  const std::optional<Array> bias = optional_array(in, {"bias"});
  std::optional<Array> row_scale = optional_array(in, {"row_scale"});
  const Settings settings = read_settings(in);
  const Fusions fusions = read_fusions(in, a);

  const bool has_batches = routed || !a || a->ndim == 2 || a->ndim == 3;
  if (!has_batches && out) {
    if (group.b.shape.batches != 1) {
      refuse("b has shape ", group.b.shape, "; expected (N, K), since a has shape ", a->shape_text());
    }
    flatten(*a, *out, row_scale);
  }
  if (a) group.dense_a = read_only(dense(*a));
  const Shape& shape = plan::shape_of_a(group);
  const std::int64_t batches = routed ? group.b.shape.batches : has_batches ? shape.batches : 1;
  group.input = fusions.input;
  if (fusions.quantize_a) {
    group.quantize_a = fusions.quantize_a->quantization(in.call, has_batches ? shape : Shape{1, 1, 1});
    if (!has_batches) expect_rows_alone(*group.quantize_a, shape);
  }
  if (out) {
    group.out = output(*out, settings);
  } else {
    group.quantized_out = fusions.result(in.call, result, plan::shape_of_result(group));
  }
  group.alpha = in.call.factor({"alpha"}, alpha, {1, 1, batches});
  group.bias = optional_vector(bias, group.b.shape.rows, batches);
  group.row_scale = optional_vector(row_scale, shape.rows, shape.batches);
  return settings;
}

/// (operands). Refuses any that is neither an array nor a HeldView.
ffi::Any check_operands(Reader& in) {
  while (!in.done()) {
    if (const ffi::AnyView operand = in.next(); !is_quantized(operand)) in.call.array({"a"}, operand);
  }
  return {};
}

ffi::Any gemm(Reader& in) {
  Group group;
  const Settings settings = read_product(in, group, false);
  return finish(GroupedGemm(group, in.call.context(), settings.options), in.call, settings);
}

/// (offsets, counts, then as for gemm)
ffi::Any moe_gemm(Reader& in) {
  const ffi::AnyView offsets = in.next();
  const ffi::AnyView counts = in.next();
  Group group;
  const Settings settings = read_product(in, group, true);
  const Routing routing{in.call.counts(offsets, group.b.shape, {"offsets"}), in.call.counts(counts, group.b.shape)};
  const MoeGemm product(group, routing, in.call.context(), settings.options);
  product.run(in.call.context(product.workspace_bytes()));
  return {};
}

/// (the settings, the group count, then every a, b, out, alpha, bias and row_scale). The last three may be left out.
ffi::Any grouped_gemm(Reader& in) {
  Settings settings = read_settings(in);
  std::vector<Group> groups(in.next().cast<int>());
  const auto read_each = [&](auto read) {
    for (std::int64_t i = 0; i < std::ssize(groups) && !in.done(); ++i) read(groups[i], i);
  };
  read_each([&](Group& group, std::int64_t i) {
    if (is_quantized(in.peek())) {
      group.a = in.held_view({"a", i});
    } else {
      group.dense_a = read_only(dense(in.array({"a", i})));
    }
  });
  read_each([&](Group& group, std::int64_t i) { group.b = in.held_view({"b", i}); });
  read_each([&](Group& group, std::int64_t i) { group.out = output(in.array({"out", i}), settings); });
  read_each([&](Group& group, std::int64_t i) {
    group.alpha = in.call.factor({"alpha", i}, in.next(), {1, 1, plan::shape_of_a(group).batches});
  });
  read_each([&](Group& group, std::int64_t i) {
    group.bias = optional_vector(optional_array(in, {"bias", i}), group.b.shape.rows, plan::shape_of_a(group).batches);
  });
  read_each([&](Group& group, std::int64_t i) {
    const Shape& shape = plan::shape_of_a(group);
    group.row_scale = optional_vector(optional_array(in, {"row_scale", i}), shape.rows, shape.batches);
  });
  if (groups.empty()) settings.options.backend = Backend::automatic;  // with no data there is no device for it to suit
  return finish(GroupedGemm(groups, in.call.context(), settings.options), in.call, settings);
}

/// (a, b, c, sfa, sfb, M, N, K and L of each group), as the GPU MODE task lays them out
ffi::Any gpumode(Reader& in) {
  constexpr Encoding kEncoding{Format::nvfp4, ScaleLayout::interleaved};
  std::vector<Group> groups;
  for (std::int64_t i = 0; !in.done(); ++i) {
    const Array a = in.array({"a", i}).batches_first();
    const Array b = in.array({"b", i}).batches_first();
    const DenseOutput c = dense(in.array({"c", i}).batches_first());
    const Group& group = groups.emplace_back(Group{quantized(in.call, a, {"sfa", i}, in.next(), kEncoding),
                                                   quantized(in.call, b, {"sfb", i}, in.next(), kEncoding), c});
    if (group.b.shape.batches != group.a.shape.batches) {
      refuse(b.name, " has L = ", group.b.shape.batches, "; expected ", group.a.shape.batches, ", as in ", a.name);
    }
    const std::array found{group.a.shape.rows, group.b.shape.rows, group.a.shape.cols, group.a.shape.batches};
    for (std::size_t d = 0; d < found.size(); ++d) {
      if (const auto stated = in.next().cast<std::int64_t>(); stated != found[d]) {
        refuse(Argument{"problem_sizes", i}, " has ", "MNKL"[d], " = ", stated, "; expected ", found[d],
               ", as in the tensors");
      }
    }
  }
  run(GroupedGemm(groups, in.call.context(), {}), in.call);
  return {};
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the loader looks for this prefix
BLOCKSCALE_BIND(check_operands)
BLOCKSCALE_BIND(gemm)
BLOCKSCALE_BIND(moe_gemm)
BLOCKSCALE_BIND(grouped_gemm)
BLOCKSCALE_BIND(gpumode)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace blockscale::python
