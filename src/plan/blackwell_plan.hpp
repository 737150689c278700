// The planner of the two native kernels. Both are persistent, and compute transposed tiles of 128 weight rows by up to
// 128 tokens from the same ring of stages.
#pragma once

#include <string>

#include "format/experts.hpp"
#include "plan/backend.hpp"
#include "plan/expansion.hpp"
#include "plan/schedule.hpp"
#include "plan/tile_order.hpp"

namespace blockscale::plan::blackwell {

inline constexpr int kTileRows = 128;
inline constexpr int kChunk = 16;  ///< Tokens are multiplied, and stored, this many at a time.
inline constexpr int kScaleWarps = 3;
inline constexpr int kMaxSlots = 12;

/// What differs between the kernels.
struct Limits {
  int shared_bytes;
  int storing_warps;

  static constexpr int kStagingBytes = 1280;  ///< For each storing warp.
  static constexpr int kBarrierBytes = 256;

  // Shared memory has the slots, then the staging, then the barriers.
  [[nodiscard]] constexpr int barriers_at() const { return shared_bytes - kBarrierBytes; }
  [[nodiscard]] constexpr int staging_at() const { return barriers_at() - storing_warps * kStagingBytes; }
};

constexpr Limits limits_of(Backend backend) {
  return backend == Backend::sm100 ? Limits{226 * 1024, 4} : Limits{99 * 1024, 8};
}

/// Of a row's codes for a stage, in shared memory. Codes that meet others of another size take a byte each.
constexpr int row_bytes_of(Mma mma) { return mma == Mma::nvfp4 || mma == Mma::mxfp4 ? kStageK / 2 : kStageK; }

/// Of an operand's scales for a stage. For block FP8 a row's four bytes are one FP32 scale.
constexpr int atoms_of(Mma mma) { return mma == Mma::nvfp4 ? 2 : 1; }

/// On sm120, three slots of 128 one-byte tokens would not fit.
constexpr int most_tokens(Native native) {
  return native.backend == Backend::sm120 && row_bytes_of(native.mma) == kStageK ? 96 : 128;
}

/// A stage in shared memory. It starts with the weights' codes.
struct Slot {
  int tokens_at;
  int weight_scales_at;
  int token_scales_at;
  int bytes;

  static constexpr Slot of(Mma mma, int tokens) {
    const int codes = (kTileRows + tokens) * row_bytes_of(mma);
    const int scales = atoms_of(mma) * Interleaved::kAtomBytes;
    return {kTileRows * row_bytes_of(mma), codes, codes + scales, codes + 2 * scales};
  }
};

struct Tiling {
  int tokens;  ///< Whole chunks. On sm120: 32, 64 or the most.
  int stages;
  TileOrder order;
};

/// For one launch.
struct Plan {
  Slot slot;
  int slots;
  /// If more than 1, this many blocks share each tile along K. They write their sums to the workspace, and a second
  /// kernel adds those in order.
  int parts;
  std::array<Tiling, kMaxGroups> tilings;
  Schedule schedule;
  std::uint32_t routed_tiles;  ///< For experts: the most that there can be.
};

/// How a back end's kernel multiplies a product, or each of `experts`, if it can.
std::optional<Mma> mma_for(const Product& product, const Experts& experts, Backend backend);

/// Whether TMA must pad an operand's codes to a byte each.
constexpr bool is_padded(const Matrix& x, Mma mma) { return x.bits < 8 && mma == Mma::mixed; }

int parts_of(std::span<const Product> products, Native native, const Hardware& hardware, const GemmOptions& options);

/// A product's share of the workspace: FP32 sums, [parts][M][N].
constexpr std::int64_t part_bytes(const Product& product, int parts) {
  return parts == 1 ? 0 : std::int64_t{4} * parts * product.a.rows * product.b.rows;
}

/// For at most kMaxGroups products, like parts_of.
Plan make_plan(std::span<const Product> products, Native native, const Hardware& hardware, const GemmOptions& options);

/// `hint` bounds a tile's tokens, once rounded up to a width that the kernel has. It may be 0.
Plan make_plan(const RoutedProduct& routed, Native native, int expected_rows, int hint, const Hardware& hardware);

std::string describe(const Plan& plan, std::span<const Product> products);

}  // namespace blockscale::plan::blackwell
