// The layer of experts.
#include "api/moe.hpp"
#include "settings.hpp"

namespace blockscale::python {
namespace {

/// One row for each token of x, whose leading dimensions the array has too, or has as one.
Array token_rows(const Array& array, const Array& x) {
  if (array.ndim == 0) refuse(array.name, " has shape (); expected a row for each token");
  const auto leading = std::span(x.shape).first(x.ndim - 1);
  if (array.ndim != 2 && !std::ranges::equal(leading, std::span(array.shape).first(array.ndim - 1))) {
    refuse(array.name, " has shape ", array.shape_text(), "; expected ", tuple_text(leading),
           " and then its rows, as in x");
  }
  const std::optional<Array> rows = array.merged(0, array.ndim - 1);
  if (!rows) {
    refuse(array.name, " has strides ", array.strides_text(),
           "; expected leading dimensions that can be viewed as one");
  }
  return *rows;
}

/// (x, gate_up, down, topk_ids, topk_weights, out, activation, limit, gate_up_bias, down_bias, then the settings)
ffi::Any moe(Reader& in) {
  MoeLayer layer;
  const Array x = in.array({"x"});
  layer.x = read_only(dense(token_rows(x, x)));
  layer.gate_up = in.held_view({"gate_up"});
  layer.down = in.held_view({"down"});
  const Array ids = token_rows(in.array({"topk_ids"}), x);
  layer.topk_weights = read_only(dense(token_rows(in.array({"topk_weights"}), x)));
  const Array out = token_rows(in.array({"out"}), x);
  layer.activation = parse<Activation>({"activation"}, in.next());
  if (const ffi::AnyView limit = in.next(); limit != nullptr) layer.limit = limit.cast<float>();
  const std::int64_t experts = layer.gate_up.shape.batches;
  layer.gate_up_bias = optional_vector(optional_array(in, {"gate_up_bias"}), layer.gate_up.shape.rows, experts);
  layer.down_bias = optional_vector(optional_array(in, {"down_bias"}), layer.down.shape.rows, experts);
  const Settings settings = read_settings(in);

  layer.out = output(out, settings);
  const bool is_int64 = expect_dtype(ids, {kInt32, kInt64}) == 1;
  const Matrices choices = matrices(ids);
  if (choices.shape != layer.topk_weights.shape) {
    refuse("topk_ids has shape ", choices.shape, "; expected ", layer.topk_weights.shape, ", as in topk_weights");
  }
  layer.topk_ids = {ids.data, is_int64, choices.row_stride};
  const Moe planned(layer, in.call.device(), settings.options);
  planned.run(in.call.context(planned.workspace_bytes()));
  return {};
}

}  // namespace

BLOCKSCALE_BIND(moe)  // NOLINT(bugprone-reserved-identifier): the loader looks for this prefix

}  // namespace blockscale::python
