#include "blockscale/convert.hpp"

#include "api/sweep.hpp"
#include "plan/validate_quantize.hpp"

namespace blockscale {

std::size_t convert_workspace(const QuantizedView& q, Format format) {
  plan::validate_conversion(q, format);
  return format == q.format ? 0 : q.shape.batches * BlockToMx{q, nullptr}.notes_in_batch() * sizeof(std::uint32_t);
}

void convert(const QuantizedView& q, const QuantizedOutput& out, const Context& context) {
  plan::validate_convert(q, out, context);
  require_support(context.device);
  if (out.format == q.format) {
    sweep(Rearrange{q, Destination(out)}, context);
  } else {
    const BlockToMx passes{q, reinterpret_cast<std::uint32_t*>(context.workspace.data())};
    sweep(ClearWords{passes.notes, q.shape.batches * passes.notes_in_batch()}, context);
    sweep(SurveyBlocks{passes}, context);
    sweep(WriteAsMx{passes, Destination(out)}, context);
  }
  sweep(CopyGlobalScale{q.global_scale, out}, context);
}

}  // namespace blockscale
