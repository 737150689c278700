// The product on block-scaled mma.sync. Eight warps multiply and store, while the loaders run ahead into the next tile.
#include "cuda/blackwell/store.cuh"
#include "cuda/sm120/loop.cuh"

namespace blockscale::cuda::sm120 {
namespace {

constexpr Limits kLimits = limits_of(Backend::sm120);
static_assert(kLimits.shared_bytes <= 101'376, "an H100 would not complain");

// Of the three warpgroups, whose threads start with 168 each.
constexpr int kMultiplierRegisters = 200;
constexpr int kLoaderRegisters = 3 * 168 - 2 * kMultiplierRegisters;

template <Mma M, Element Weight, Element Token>
__device__ __forceinline__ void sum_with(const Params& params, const Tile& tile, WarpPlace place, Stages& ring,
                                         Fragments& sums) {
  const Loop<M, Weight, Token> loop(params, tile, place);
  const auto run = [&]<int Chunks>() BLOCKSCALE_INLINE_LAMBDA {
#pragma unroll 1
    for (int stage = tile.first_stage; stage < tile.end_stage; ++stage) {
      ring.wait_filled();
      loop.template add<Chunks>(ring.slot(), sums);
      ring.release_after_loads();
      ring.advance();
    }
  };
  if (tile.tokens.count <= 2 * kChunk) return run.template operator()<1>();
  if (tile.tokens.count <= 4 * kChunk) return run.template operator()<2>();
  run.template operator()<most_tokens({Backend::sm120, M}) / (2 * kChunk)>();
}

template <class Visit>
__device__ __forceinline__ void with_element(Kind kind, Visit visit) {
  const Element element = element_of(kind);
  if (element == Element::e4m3) return visit.template operator()<Element::e4m3>();
  if (element == Element::e2m3) return visit.template operator()<Element::e2m3>();
  if (element == Element::e3m2) return visit.template operator()<Element::e3m2>();
  visit.template operator()<Element::e2m1>();
}

__device__ __forceinline__ void sum(const Params& params, const Tile& tile, WarpPlace place, Stages& ring,
                                    Fragments& sums) {
  using enum Element;
  if (params.mma == Mma::nvfp4) return sum_with<Mma::nvfp4, e2m1, e2m1>(params, tile, place, ring, sums);
  if (params.mma == Mma::mxfp4) return sum_with<Mma::mxfp4, e2m1, e2m1>(params, tile, place, ring, sums);
  if (params.mma == Mma::fp8_blocks) return sum_with<Mma::fp8_blocks, e4m3, e4m3>(params, tile, place, ring, sums);
  const Product& product = params.groups[tile.group].product;
  with_element(product.b.kind, [&]<Element Weight>() BLOCKSCALE_INLINE_LAMBDA {
    with_element(product.a.kind, [&]<Element Token>() BLOCKSCALE_INLINE_LAMBDA {
      if constexpr (Weight != e2m1 || Token != e2m1)
        sum_with<Mma::mixed, Weight, Token>(params, tile, place, ring, sums);
    });
  });
}

/// Gives each lane the sums of one weight row, through shared memory.
__device__ __forceinline__ ChunkSums by_weight_row(const ChunkFragments& fragments, ptx::Shared staging) {
  constexpr int kRowBytes = 4 * 36;  // with padding that spreads the stores over all banks
  static_assert(plan::kOctet * kRowBytes <= Limits::kStagingBytes);
  const unsigned lane = threadIdx.x % 32;
  ChunkSums sums;
#pragma unroll
  for (int octet = 0; octet < 2; ++octet) {
    const auto own = bits_as<std::array<std::uint32_t, 8>>(fragments[octet]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      ptx::store_shared<4>(staging + (lane % 4 * 2 + i % 2) * kRowBytes + 4 * (lane / 4 + i / 2 * 8), own[i]);
    }
    __syncwarp();
#pragma unroll
    for (int t = 0; t < plan::kOctet; ++t) {
      sums[plan::kOctet * octet + t] = bits_as<float>(ptx::load_shared<4>(staging + t * kRowBytes + 4 * lane));
    }
    __syncwarp();
  }
  return sums;
}

__device__ __forceinline__ void multiply(const Params& params, Stages ring, WarpPlace place, ptx::Shared staging) {
  for_each_tile(params, [&](const Tile& tile) BLOCKSCALE_INLINE_LAMBDA {
    Fragments sums{};
    sum(params, tile, place, ring, sums);
    const QuarterStore own(params, tile, place.quarter, staging);
#pragma unroll 1
    for (int token = place.first_token; token < tile.tokens.count && own.has_rows(); token += 2 * kChunk) {
      own.store(token, by_weight_row(sums[0], staging));
      // Registers cannot be indexed, and four copies of the store would be large.
#pragma unroll
      for (int i = 1; i < kMostChunks; ++i) sums[i - 1] = sums[i];
    }
  });
}

__global__ __launch_bounds__(32 * warps_of(Backend::sm120), 1) void scaled_gemm(const __grid_constant__ Params params) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): dynamic shared memory has no other spelling
  extern __shared__ __align__(1024) std::byte shared_memory[];
  const ptx::Shared start = ptx::shared_address(shared_memory);
  const ptx::Shared barriers = start + kLimits.barriers_at();
  const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);  // tells the compiler that it is uniform

  isa::begin_kernel();
  if (threadIdx.x < kMaxSlots) Stages::init_slot(barriers, threadIdx.x, kFillingWarps, kLimits.storing_warps);
  ptx::fence_barrier_init();
  isa::sync_block();
  const Stages ring(barriers, start, params.plan.slot.bytes, params.plan.slots);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warp < kLimits.storing_warps) {
    isa::grow_registers<kMultiplierRegisters>();
    multiply(params, ring, {warp % 4, warp / 4 * kChunk}, start + kLimits.staging_at() + warp * Limits::kStagingBytes);
  } else {
    isa::shrink_registers<kLoaderRegisters>();
    load(params, ring, warp - kLimits.storing_warps);
  }
  isa::end_kernel();
}

}  // namespace
}  // namespace blockscale::cuda::sm120

const void* blockscale::cuda::blackwell::sm120_kernel() { return reinterpret_cast<const void*>(sm120::scaled_gemm); }
