// The endings that are not plain. N is a multiple of 16, and they take a run of finished results at a time.
#pragma once

#include "format/epilogue.hpp"

namespace blockscale {

/// The finished results of row m from column n on.
template <class Out>
struct FinishedRun {
  RunBits<Out> bits;
  std::uint32_t m;
  std::uint32_t n;
  bool present = true;  ///< On a GPU, lanes that have none still take part.
};

// Each class stores runs. `block_amax` is given the largest magnitude of half a block, and returns that of both halves.

template <class Out>
class GatedStore {
 public:
  BLOCKSCALE_INLINE explicit GatedStore(const Epilogue& epilogue) : epilogue_(epilogue) {}

  template <class BlockAmax>
  BLOCKSCALE_INLINE void operator()(const FinishedRun<Out>& run, BlockAmax /*block_amax*/) const {
    if (!run.present) return;
    store_item(static_cast<Out::Bits*>(epilogue_.out) + run.m * epilogue_.stride + run.n / 2,
               epilogue_.gate.apply<Out>(run.bits));
  }

 private:
  const Epilogue& epilogue_;
};

template <class Rules>
class QuantizedStore {
 public:
  BLOCKSCALE_INLINE explicit QuantizedStore(const Epilogue& epilogue)
      : epilogue_(epilogue),
        global_(kHasGlobalScale ? epilogue.requantizer.global_scale(0) : GlobalScale{}),
        rules_(epilogue.requantizer.rule, global_) {}

  template <class BlockAmax>
  BLOCKSCALE_INLINE void operator()(const FinishedRun<BFloat16>& run, BlockAmax block_amax) {
    const Requantizer& to = epilogue_.requantizer;
    float amax = run_amax<BFloat16>(run.bits);
    if constexpr (!kHasGlobalScale) amax = block_amax(amax);
    if (!run.present) return;
    if constexpr (kHasGlobalScale) {
      if (to.given.stride != 0 || run.n == 0) [[unlikely]] {
        if (to.given.stride != 0) rules_ = Rules(to.rule, global_ = to.global_scale(run.m));
        // Rows that share it write the same.
        if (run.n == 0) to.stored[std::int64_t{run.m} * to.stored_stride] = global_.stored;
      }
    }
    to.store<Rules::kFormat>(static_cast<std::uint8_t*>(epilogue_.out) + run.m * epilogue_.stride, run.m, run.n,
                             rules_.quantize(run.bits, amax));
  }

 private:
  static constexpr bool kHasGlobalScale = Rules::kFormat == Format::nvfp4;

  const Epilogue& epilogue_;
  GlobalScale global_;
  Rules rules_;
};

/// Calls `visit` with the store for an epilogue whose type is Out, so that a loop within it makes no choices.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Out, class Visit>
BLOCKSCALE_INLINE void with_run_store(const Epilogue& epilogue, Visit visit) {
  if (epilogue.ending == Ending::gated) {
    visit(GatedStore<Out>(epilogue));
  } else if constexpr (std::is_same_v<Out, BFloat16>) {
    epilogue.requantizer.with_rules([&]<class Rules>(std::type_identity<Rules>)
                                        BLOCKSCALE_INLINE_LAMBDA { visit(QuantizedStore<Rules>(epilogue)); });
  }
}

}  // namespace blockscale
