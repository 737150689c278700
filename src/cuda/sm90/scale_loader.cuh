// Loader warps that put scales beside the weights' codes.
#pragma once

#include "cuda/sm90/folds.cuh"
#include "cuda/sm90/loader.cuh"

namespace blockscale::cuda::sm90 {

inline constexpr int kScaleWarps = 2;
inline constexpr int kScaleThreads = 32 * kScaleWarps;

/// Loaders have few registers, so what follows from this number is worked out anew in each stage.
__device__ __forceinline__ unsigned scale_thread() { return ptx::opaque(threadIdx.x) % kScaleThreads; }

/// Interleaved scale bytes, `Blocks` for each row of a stage. A stage's are adjacent.
template <int Blocks>
class ScaleAtoms {
 public:
  static constexpr int kStageBytes = Blocks * kTileRows;

  __device__ explicit ScaleAtoms(const Tile& tile)
      : splits_(tile.params.splits),
        atoms_(ceil_div<unsigned>(tile.b().cols, kStageK / Blocks * Interleaved::kBlocks)),
        band_(tile.b().scales + std::uint64_t{static_cast<unsigned>(tile.weights.first) / kTileRows} * atoms_ *
                                    Interleaved::kAtomBytes) {}

  [[nodiscard]] __device__ const std::uint8_t* of(unsigned stage) const {
    return band_ + std::uint64_t{stage >> splits_} * kStageBytes;
  }

  /// K may end after the first of two atoms.
  [[nodiscard]] __device__ int bytes(unsigned stage) const {
    return kStageBytes > Interleaved::kAtomBytes && 2 * (stage >> splits_) + 1 < atoms_ ? kStageBytes
                                                                                        : Interleaved::kAtomBytes;
  }

  /// For the warp that copies the codes, before it arrives.
  __device__ __forceinline__ void copy(int stage, ptx::Shared to, ptx::Shared barrier) const {
    if (!ptx::elect_one()) return;
    ptx::barrier_expect(barrier, bytes(stage));
    ptx::tma_copy(to, of(stage), bytes(stage), barrier, kWeightEviction);
  }

 private:
  unsigned splits_;
  unsigned atoms_;
  const std::uint8_t* band_;
};

/// Copies any other scale bytes of NVFP4 or MX weights, `Blocks` for each row of a stage. Past the end of K it leaves
/// junk.
template <int Blocks>
class ScaleByteLoader {
 public:
  /// `place` is where a slot has its scales.
  __device__ ScaleByteLoader(const Tile& tile, int place)
      : tile_(tile),
        b_(tile.group.product.b),
        scales_(tile.b().scales),
        place_(place),
        blocks_(b_.cols / (kStageK / Blocks)) {}

  /// Only experts are gated.
  template <bool Routed>
  __device__ __forceinline__ void load(Ring& ring) const {
    if (Routed && tile_.gate().half != 0) {
      load_halves(ring);
    } else if (!tile_.group.needs_scale_warps) {
      fill_stages(tile_, ring, [&](int) { ring.publish(); });
    } else if (b_.interleaved) {
      load_atoms(ring);
    } else {
      fill_stages(tile_, ring, [&](int stage) {
        const int block = (stage >> tile_.params.splits) * Blocks;
        if (tile_.group.scale_transport == Transport::async && block + Blocks <= blocks_) {
          gather_words(ring.slot() + place_, block);
        } else if (block > 0 && block + Blocks + 4 <= blocks_) {
          gather_shifted(ring.slot() + place_, block);
        } else {
          gather_bytes(ring.slot() + place_, block);
        }
        ring.publish_copies();
      });
    }
  }

 private:
  __device__ __forceinline__ void load_atoms(Ring& ring) const {
    const ScaleAtoms<Blocks> atoms(tile_);
    fill_stages(tile_, ring, [&](int stage) {
#pragma unroll
      for (int first = 0; first < atoms.kStageBytes; first += 4 * kScaleThreads) {
        const int i = first + 4 * static_cast<int>(scale_thread());
        if (first < atoms.bytes(stage)) ptx::store_shared<4>(ring.slot() + place_ + i, read_word(atoms.of(stage) + i));
      }
      ring.publish();
    });
  }

  /// For gate rows and up rows, whose scales it puts in the order of the tile's columns. Four scales are adjacent in
  /// either layout. A thread takes a gate row and its up row.
  __device__ __forceinline__ void load_halves(Ring& ring) const {
    static_assert(2 * kScaleThreads == kTileRows);
    const int column = 2 * static_cast<int>(scale_thread());
    const int row = (tile_.weights.first + min(column, tile_.weights.count - 1)) / 2;
    const Matrix own = tile_.b();
    const std::array rows{own.scale_at(row, 0), own.scale_at(row + tile_.gate().half, 0)};
    fill_stages(tile_, ring, [&](int stage) {
#pragma unroll
      for (int word = 0; word < Blocks; word += 4) {
        const int block = (stage >> tile_.params.splits) * Blocks + word;
        const std::int64_t offset = std::int64_t{block} * (b_.interleaved ? Interleaved::kRows : 1);
        const bool whole = tile_.group.scale_transport != Transport::bytes && block + 4 <= blocks_;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const ptx::Shared to = ring.slot() + place_ + scale_place<Blocks>(2 * scale_thread() + i, word);
          if (whole) {
            ptx::copy_async<4>(to, rows[i] + offset);
          } else {
            ptx::store_shared<4>(to, read_word(rows[i] + offset, blocks_ - block));
          }
        }
      }
      ring.publish_copies();
    });
  }

  /// Calls visit(i, address, place) for the thread's `Bytes` scales of its i-th row among `Count` from `first_row`.
  template <int Bytes, int Count = kTileRows, class Visit>
  __device__ __forceinline__ void each_piece(int first_row, int first_block, Visit visit) const {
    constexpr int kStep = kScaleThreads * Bytes / Blocks;
    const int row = first_row + static_cast<int>(scale_thread() * Bytes / Blocks);
    const int block = static_cast<int>(scale_thread() * Bytes % Blocks);
    const int rows_left = first_block + block < blocks_ ? tile_.weights.count - row : 0;
    const std::uint8_t* from = scales_ + (tile_.weights.first + row) * b_.scale_stride + first_block + block;
#pragma unroll
    for (int i = 0; i < Count / kStep; ++i, from += kStep * b_.scale_stride) {
      if (i * kStep < rows_left) visit(i, from, scale_place<Blocks>(row, block) + scale_place<Blocks>(i * kStep, 0));
    }
  }

  __device__ __forceinline__ void gather_words(ptx::Shared to, int block) const {
    each_piece<4>(0, block,
                  [&](int, const std::uint8_t* from, unsigned place) { ptx::copy_async<4>(to + place, from); });
  }

  /// Away from the ends of a row, four scales at any address are within two aligned words of that row.
  __device__ __forceinline__ void gather_shifted(ptx::Shared to, int block) const {
    constexpr int kAhead = 32;
    constexpr int kStep = kScaleThreads * 4 / Blocks;
    const int first_row = static_cast<int>(scale_thread() * 4 / Blocks);
    const int first_block = static_cast<int>(scale_thread() * 4 % Blocks);
    const std::uint8_t* const start = scales_ + (block + first_block);
    const auto address = [&](int i) {
      return start + min(tile_.weights.first + first_row + i * kStep, b_.rows - 1) * b_.scale_stride;
    };
    // Rows that are a multiple of four apart are misaligned alike.
    const auto skipped = [&](int i) { return static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address(i)) % 4); };
    std::array<uint2, kTileRows / kStep> words;
#pragma unroll
    for (int i = 0; i < kTileRows / kStep; ++i) {
      const auto* aligned = reinterpret_cast<const std::uint32_t*>(address(i) - skipped(i));
      words[i] = {aligned[0], aligned[1]};
      if (block + kAhead + Blocks < blocks_) ptx::prefetch(address(i) + kAhead);
    }
#pragma unroll
    for (int i = 0; i < kTileRows / kStep; ++i) {
      const unsigned place = scale_place<Blocks>(first_row, first_block) + scale_place<Blocks>(i * kStep, 0);
      ptx::store_shared<4>(to + place, __funnelshift_r(words[i].x, words[i].y, 8 * skipped(0)));
    }
  }

  /// A thread has several loads in flight at once.
  __device__ __forceinline__ void gather_bytes(ptx::Shared to, int block) const {
    constexpr int kAtOnce = 8;
    constexpr int kRows = kAtOnce * kScaleThreads / Blocks;

#pragma unroll 1
    for (int row = 0; row < kTileRows; row += kRows) {
      std::array<std::uint32_t, kAtOnce> bytes{};
      each_piece<1, kRows>(row, block, [&](int i, const std::uint8_t* from, unsigned) { bytes[i] = *from; });
      each_piece<1, kRows>(
          row, block, [&](int i, const std::uint8_t*, unsigned place) { ptx::store_shared<1>(to + place, bytes[i]); });
    }
  }

  const Tile& tile_;
  const Matrix& b_;
  const std::uint8_t* scales_;
  int place_;
  int blocks_;
};

/// A thread turns the scales of two rows into Folds. It reads them a stage ahead, and asks L2 for them sooner still.
/// Past the end of K, tokens are zeros, and the stage's other scales serve.
template <int Depth>
__device__ __forceinline__ void load_folds(const Tile& tile, Ring& ring) {
  constexpr int kBlocks = Folds<Depth>::kBlocks;
  constexpr int kAhead = Depth == 1 ? 4 : 3;
  const Matrix b = tile.b();
  const int blocks = b.cols / kRun;
  const int whole_stages = tile.group.scale_transport == Transport::bytes ? 0 : blocks / (Depth * kBlocks);
  const int last = tile.first_stage + tile.stages - 1;
  const int last_slice = min((last + 1) * Depth, plan::stage_count(b.cols)) - 1;
  const unsigned step = b.interleaved ? Interleaved::kAtomBytes : kBlocks;
  const auto start = [&](unsigned i) {  // the junk past the last row could look spread
    return ptx::opaque(
        b.scale_at(tile.weights.first + min(OwnedRows(4 * scale_thread()).row(i), tile.weights.count - 1U), 0));
  };
  const std::array rows{start(0), start(1)};
  const auto read = [&](int stage) {
    typename Folds<Depth>::Scales scales{};
    if (stage < whole_stages) [[likely]] {
#pragma unroll
      for (int i = 0; i < 2 * Depth; ++i)
        scales[i / 2][i % 2] =
            *reinterpret_cast<const std::uint32_t*>(ptx::advanced(rows[i % 2], stage * Depth + i / 2, step));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Depth; ++i) {
        const int slice = min(stage * Depth + i / 2, last_slice);
#pragma unroll
        for (int j = 0; j < kBlocks; ++j)
          scales[i / 2][i % 2] |= ptx::advanced(rows[i % 2], slice, step)[slice * kBlocks + j < blocks ? j : 0]
                                  << 8 * j;
      }
    }
    return scales;
  };
  const auto prefetch = [&](int stage) {  // deep stages have interleaved scales, so one warp asks for a whole slice's
    const int slice = min(stage * Depth + static_cast<int>(threadIdx.x / 32) % Depth, last_slice);
#pragma unroll
    for (int i = 0; i < 2 / Depth; ++i) ptx::prefetch(ptx::advanced(rows[i], slice, step));
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) prefetch(tile.first_stage + i);
  tile.wait_for_inputs();
  auto next = read(tile.first_stage);
  fill_stages(tile, ring, [&](int stage) {
    const auto scales = next;
    next = read(min(stage + 1, last));
    prefetch(stage + kAhead);
    Folds<Depth>::make(scales, ring.slot() + Folds<Depth>::place(scale_thread()));
    ring.publish();
  });
}

/// The FP32 scales of an operand.
class BlockScales {
 public:
  __device__ explicit BlockScales(const Matrix& x)
      : start_(x.scales), stride_(x.scale_stride), shift_(x.shared_scales ? 7 : 0) {}

  [[nodiscard]] __device__ bool exist() const { return start_ != nullptr; }

  [[nodiscard]] __device__ const float* at(unsigned row, int stage) const {
    return reinterpret_cast<const float*>(start_ + stage * sizeof(float) + (row >> shift_) * stride_);
  }

 private:
  const std::uint8_t* start_;
  std::int64_t stride_;
  int shift_;
};

/// Starts to copy the scale of each token in a stage. This is one of `Threads` that do.
template <int Threads>
__device__ __forceinline__ void copy_token_scales(const Tile& tile, int stage, int thread, ptx::Shared to) {
  const BlockScales scales(tile.a());
#pragma unroll 1
  for (int token = thread; token < tile.tokens.count; token += Threads)
    ptx::copy_async<4>(to + token * sizeof(float), scales.at(tile.tokens.first + token, stage));
}

/// Copies the FP32 scales of a tile's rows, and if `Tokens`, those of its tokens: each one's, or one for each box. A
/// thread reads for one stage in four, so that the threads together use half of each sector that they touch.
template <bool Tokens, bool EachToken>
__device__ __forceinline__ void load_block_scales(const Tile& tile, Ring& ring) {
  constexpr int kAtOnce = 4;
  constexpr int kStep = kScaleThreads / kAtOnce;
  const BlockScales of_tokens(tile.a());
  const BlockScales of_rows(tile.b());
  const auto within = [](Rows rows, int index) { return rows.first + min(index, rows.count - 1); };
  std::array<float, kTileRows / kStep> row_scales;
  row_scales.fill(1.0F);
  float box_scale = 1.0F;
  tile.wait_for_inputs();
  __builtin_assume(tile.stages > 0);
#pragma unroll 1
  for (int i = 0; i < tile.stages; ++i) {
    const auto thread = static_cast<int>(scale_thread());
    const int row = thread / kAtOnce;
    if (i % kAtOnce == 0) {
      const int stage = tile.first_stage + min(i + thread % kAtOnce, tile.stages - 1);
      if (Tokens && !EachToken && of_tokens.exist())
        box_scale = *of_tokens.at(within(tile.tokens, row * kFp8Box), stage);
#pragma unroll
      for (int j = 0; j < kTileRows / kStep && of_rows.exist(); ++j) {
        const int column = within(tile.weights, row + j * kStep);
        row_scales[j] = *of_rows.at(Tokens ? column : tile.gate().row_of_b(column), stage);
      }
    }
    ring.wait_released();
    if (i % kAtOnce == thread % kAtOnce) {
      const auto store = [&](unsigned place, float scale) {
        ptx::store_shared<4>(ring.slot() + place, bits_as<std::uint32_t>(scale));
      };
      if (Tokens && !EachToken) store(token_scale_place(row), box_scale);
#pragma unroll
      for (int j = 0; j < kTileRows / kStep; ++j) store(row_scale_place(row + j * kStep), row_scales[j]);
    }
    if (EachToken)
      copy_token_scales<kScaleThreads>(tile, tile.first_stage + i, thread, ring.slot() + token_scale_place(0));
    EachToken ? ring.publish_copies() : ring.publish();
    ring.advance();
  }
}

}  // namespace blockscale::cuda::sm90
