// The workspace of a GPU product: operand a, expanded to FP16 in the order that the weights' decoder yields.
#pragma once

#include <vector>

#include "blockscale/gemm.hpp"
#include "format/formats.hpp"

namespace blockscale::plan {

inline constexpr int kStageK = 128;  ///< A tile is summed in stages of this much K.
inline constexpr int kStageBlocks = kStageK / Nvfp4::kBlock;
inline constexpr int kOctet = 8;  ///< Rows of a are expanded, and multiplied, eight at a time.

/// A group's expansion is [stage][octet][16 matrices][8 rows][8 values], padded with zeros, so that a stage of any
/// run of octets is one copy.
inline constexpr int kOctetBytes = kOctet * kStageK * 2;
inline constexpr int kMatrixBytes = 128;

inline constexpr int kWorkspaceAlignment = 256;

/// How much a workspace may exceed the activations' own size in 16 bits.
inline constexpr std::int64_t kPaddingAllowance = 32'000'000;

/// At least 1: K = 0 is one stage of padding.
constexpr std::int64_t stage_count(std::int64_t k) { return k == 0 ? 1 : ceil_div(k, kStageK); }

constexpr std::int64_t expanded_bytes(const Shape& a) {
  return stage_count(a.cols) * ceil_div(a.rows, kOctet) * kOctetBytes;
}

/// A call's groups, in passes that use the workspace one after another. There is one pass unless padding is large,
/// as it is for thousands of groups of one row, or for a million rows with K = 16.
struct Passes {
  std::vector<Group> groups;
  std::vector<std::size_t> ends;
  std::size_t workspace_bytes = 0;
};

/// The groups have one batch each.
Passes plan_passes(std::vector<Group> groups);

}  // namespace blockscale::plan
