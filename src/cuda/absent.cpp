// The GPU side of a build that has no GPU code.
#include "cuda/cuda.hpp"
#include "plan/refuse.hpp"

namespace blockscale::cuda {
namespace {

[[noreturn]] void refuse_device(int device) {
  refuse("device is ", device_name(device),
         ", but this build has no GPU code; expected data on the CPU, or a build with BLOCKSCALE_CUDA_ARCHS=all");
}

}  // namespace

std::vector<Backend> built_backends() { return {}; }

int device_count() { return 0; }

std::string product_name(int device) { refuse_device(device); }

plan::Hardware hardware(int device) { refuse_device(device); }

plan::Hardware hardware_with_clusters(int device) { refuse_device(device); }

void init(int device) { refuse_device(device); }

Backend vet(Backend /*native*/, const Context& context) { refuse_device(context.device); }

std::string doubt(int device) { refuse_device(device); }

void gemm(const plan::Passes& /*passes*/, const Context& context, const GemmOptions& /*options*/) {
  refuse_device(context.device);
}

void routed_gemm(const plan::RoutedPlan& /*plan*/, const Context& context) { refuse_device(context.device); }

void sort_slots(const SlotSort& /*sort*/, const Context& context) { refuse_device(context.device); }

void combine_slots(const SlotCombine& /*combine*/, const Context& context) { refuse_device(context.device); }

void quantize(const Quantizer& /*quantizer*/, const Context& context) { refuse_device(context.device); }

void sweep(const Sweep& /*any*/, const Context& context) { refuse_device(context.device); }

}  // namespace blockscale::cuda
