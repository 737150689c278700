// Runs a pass over quantized matrices where the context says.
#pragma once

#include "api/hardware.hpp"
#include "cpu/cpu.hpp"

namespace blockscale {

inline void sweep(const Sweep& pass, const Context& context) {
  if (context.device == kCpu) {
    cpu::sweep(pass);
  } else {
    cuda::sweep(pass, context);
  }
}

/// Its input may be empty.
void quantize_checked(const Quantizer& quantizer, const Context& context);

}  // namespace blockscale
