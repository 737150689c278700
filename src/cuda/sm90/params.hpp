// The arguments of the wide kernel. Groups, schedule and tensor maps all travel in the launch itself.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "format/input.hpp"
#include "plan/sm90_routed.hpp"

namespace blockscale::cuda::sm90 {

using namespace plan::sm90;
using plan::kOctet;
using plan::kOctetBytes;
using plan::kStageK;
using plan::Scheme;

inline constexpr int kLoaderWarps = 4;
inline constexpr int kMultiplierWarps = 8;
inline constexpr int kThreads = 32 * (kLoaderWarps + kMultiplierWarps);
inline constexpr int kConverterWarps = 4;  ///< They follow the others, in the kernel that has them.
inline constexpr int kConvertersASlot = plan::kNarrowTokens / kOctet;

inline constexpr int kFp8Box = token_box(Scheme::fp8_plain);

/// TMA is slow to fill the rest of a box with zeros, so none that is loaded is taller than its operand.
BLOCKSCALE_INLINE int box_height(const Matrix& x, int most) { return x.tiled ? most : std::min(x.rows, most); }

/// Of weights that are not gated. Those of an FP8 pair are often few.
constexpr int weight_box(Scheme scheme) { return plan::is_fp8_pair(scheme) ? 32 : kTileRows; }

/// Whether a slot holds the weights' scale bytes as they are stored, if there are any.
constexpr bool keeps_scale_bytes(Scheme scheme) {
  return traits_of(scheme).scale_bytes != 0 && !plan::is_fp8_pair(scheme) && !plan::decodes_fp8_blocks(scheme) &&
         !plan::folds_scales(scheme);
}

/// TMA swizzles rows of this many bytes, so a longer stage is loaded in two slices.
inline constexpr int kSliceBytes = 128;

/// Whether TMA swizzles a stage of the weights. Narrower rows need it where the lanes of a row read the same run.
constexpr bool swizzles_weights(Scheme scheme) {
  return traits_of(scheme).row_bytes == kSliceBytes || plan::reads_a_in_place(scheme);
}

/// Where b is gate rows and then up rows, a tile has half of its rows from each. They are loaded in boxes of this many,
/// which never straddle two tiles of prepared weights.
inline constexpr int kHalvesBox = 16;

/// A warpgroup's part of a tile.
inline constexpr int kResultBoxRows = kTileRows / 2;

/// How bytes get into shared memory: the fastest way that their base and stride allow.
enum class Transport : std::uint8_t {
  tma,    ///< 16-byte aligned codes, or interleaved scales.
  async,  ///< 8-byte aligned codes, or 4-byte aligned plain scales.
  bytes,  ///< Anything.
};

/// What the converters quantize. All but `any` are whole rows of BF16, and rotate whole runs by an aligned cache.
enum class Quantizes : std::uint8_t { nothing, plain, rotated_by_float32, rotated_by_bfloat16, any };

/// A group's tensor maps. Tokens have one if they are read where they are, and results if they are buffered.
enum Map : std::uint8_t { kCodeMap, kTokenMap, kResultMap, kMostMaps };

constexpr int maps_of(Scheme scheme) {
  return plan::is_fp8_pair(scheme) ? kMostMaps : plan::reads_a_in_place(scheme) ? kResultMap : kTokenMap;
}

struct GroupParams {
  Tiling tiling;
  Transport token_transport;  ///< If they are read where they are.
  Transport code_transport;
  Transport scale_transport;
  bool copies_scales;      ///< The warp that copies the codes does that too.
  bool needs_scale_warps;  ///< To copy scale bytes.
  bool paired;             ///< N is even and every row of the output is aligned to two elements.
  bool direct;             ///< It is also plain enough to be stored straight from registers.
  bool buffered;           ///< Or through a buffer, which is then the way taken.
  bool uniform;            ///< The epilogue treats all tokens alike.
  bool bare;               ///< It also has no bias.
  std::uint8_t first_map;  ///< Its place in the arguments, if those were all maps.
  std::int32_t expanded_octets;
  const std::byte* expanded;
  const std::uint8_t* token_flags;
  Product product;  ///< For an FP8 pair a and b are exchanged, but not their parts in the epilogue.
};

struct alignas(CUtensorMap) Params {
  /// An earlier launch has already waited for the stream's work, and this one need not wait for that launch.
  bool continues_pass;
  /// Whatever follows waits for this launch, so that need not start until this one is near its end.
  bool ends_pass;
  std::uint8_t splits;  ///< 1 if each stage of the weights meets two of tokens, else 0.
  std::uint8_t cluster;
  Quantizes quantizes;
  bool has_scale_warps;   ///< If no group needs them they end at once, which saves the time to fetch their code.
  std::uint8_t zero = 0;  ///< That the compiler does not know of.
  /// The experts of this launch. If there are any, they share the first group, and `cuts` takes the place of
  /// `openings`.
  std::int32_t expert_count;
  std::int32_t first_expert;
  std::uint32_t first_round;  ///< Where a block can have more than kMaxRounds tiles, several launches share them.
  std::uint32_t all_rounds;
  std::int32_t expanded_rows_apart;
  std::int32_t rows_of_a;  ///< The first group has that too, but the schedule would wait longer for it there.
  Experts experts;         ///< Its steps of a and b are exchanged with those.
  Cuts cuts;
  QuantizingInput quantizing;
  plan::Schedule schedule;
  Openings openings;
  std::array<GroupParams, plan::kMaxGroups> groups;

  [[nodiscard]] BLOCKSCALE_INLINE const CUtensorMap& map(const GroupParams& group, Map which) const {
    return reinterpret_cast<const CUtensorMap*>(this)[group.first_map + which];
  }
};

/// The maps follow the last group that a launch has, so that it need send no more. A kernel has room for no more than
/// it may need, since the GPU takes longer to start one whose arguments can be larger.
template <int Maps>
struct Arguments : Params {
  std::array<std::array<CUtensorMap, Maps>, plan::kMaxGroups> room;
};

static_assert(sizeof(Arguments<kMostMaps>) / sizeof(CUtensorMap) <= std::numeric_limits<std::uint8_t>::max());

/// Each scheme's kernels are compiled on their own, from instance.cu. Null if it has none that `converts`.
template <Scheme S>
const void* kernel(bool converts);

}  // namespace blockscale::cuda::sm90
