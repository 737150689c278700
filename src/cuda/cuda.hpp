// What the rest of the library asks of the GPU. A build without CUDA has absent.cpp behind it.
#pragma once

#include <string>

#include "blockscale/gemm.hpp"
#include "format/slots.hpp"
#include "format/sweeps.hpp"
#include "plan/passes.hpp"
#include "plan/routed_plan.hpp"

namespace blockscale::cuda {

std::vector<Backend> built_backends();

/// 0 if there is no driver.
int device_count();

std::string product_name(int device);

/// Refuses a device that is not there.
plan::Hardware hardware(int device);

/// The same with its clusters, to count which the device is set up.
plan::Hardware hardware_with_clusters(int device);

void init(int device);

/// Returns a device's Blackwell back end, or sm80 in its place. See plan::Guard.
Backend vet(Backend native, const Context& context);

/// Why that back end was found wrong, if it was.
std::string doubt(int device);

/// The context's workspace is large enough.
void gemm(const plan::Passes& passes, const Context& context, const GemmOptions& options);

/// The same in a DeviceScope, for passes that were planned for `hardware`.
void run_passes(const plan::Passes& passes, const Context& context, const plan::Hardware& hardware,
                const GemmOptions& options);

/// The context's workspace is large enough.
void routed_gemm(const plan::RoutedPlan& plan, const Context& context);

/// There is a slot, and an expert.
void sort_slots(const SlotSort& sort, const Context& context);

/// Its output is not empty.
void combine_slots(const SlotCombine& combine, const Context& context);

/// Its input is not empty.
void quantize(const Quantizer& quantizer, const Context& context);

void sweep(const Sweep& any, const Context& context);

}  // namespace blockscale::cuda
