#include "blockscale/prepare.hpp"

#include "api/sweep.hpp"
#include "plan/checks.hpp"
#include "plan/prepared.hpp"

namespace blockscale {

std::size_t prepared_bytes(const QuantizedView& q, const Context& context) {
  plan::validate_shape({"q"}, q.format, q.scale_layout, q.shape, q.storage);
  return plan::PreparedLayout(q, context.device).bytes();
}

QuantizedView prepare(const QuantizedView& q, std::span<std::byte> buffer, const Context& context) {
  plan::validate_operand({"q"}, q);
  const plan::PreparedLayout layout(q, context.device);
  if (buffer.size() < layout.bytes()) {
    refuse("buffer has ", buffer.size(), " bytes; expected at least ", layout.bytes());
  }
  plan::validate_pointer({"buffer"}, buffer.data(), context.device == kCpu ? sizeof(float) : kPreparedAlignment,
                         layout.bytes() != 0);
  require_support(context.device);
  const QuantizedOutput out = layout.in(buffer);
  sweep(Rearrange{q, Destination(out)}, context);
  sweep(CopyGlobalScale{q.global_scale, out}, context);
  return as_view(out);
}

}  // namespace blockscale
