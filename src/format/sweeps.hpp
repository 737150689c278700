// The passes in which no run waits for another. Each has an extent, and is called once for every run in it, in any
// order. The CPU and the GPU run this same code.
#pragma once

#include <atomic>
#include <variant>

#include "format/quantizer.hpp"

namespace blockscale {

BLOCKSCALE_INLINE RunCodes codes_at(const Matrix& q, int row, int run) {
  return load_codes(q.code_at(row, run * kRunLength), q.bits);
}

/// Without their scales.
BLOCKSCALE_INLINE RunValues elements_at(const Matrix& q, int row, int run) {
  const RunCodes codes = codes_at(q, row, run);
  if (q.kind == Kind::mxfp6_e2m3) return decode_run<E2M3>(codes);
  if (q.kind == Kind::mxfp6_e3m2) return decode_run<E3M2>(codes);
  return q.bits == E2M1::kBits ? decode_run<E2M1>(codes) : decode_run<E4M3>(codes);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the atomics write through it
BLOCKSCALE_INLINE void raise_to(std::uint32_t* target, std::uint32_t value) {
#ifdef __CUDA_ARCH__
  if (value > __ldcg(target)) atomicMax(target, value);
#else
  const std::atomic_ref shared(*target);
  std::uint32_t seen = shared.load();
  while (seen < value && !shared.compare_exchange_weak(seen, value)) {
  }
#endif
}

BLOCKSCALE_INLINE void store_values(const DenseOutput& out, std::int64_t batch, int row, int run,
                                    const RunValues& values) {
  with_dtype(out.dtype, [&]<class Out>(Out) {
    RunBits<Out> bits;
    for (int i = 0; i < kRunLength; ++i) bits[i] = Out::narrow(values[i]);
    store_item(row_of<typename Out::Bits>(out, row, batch) + run * kRunLength, bits);
  });
}

struct Dequantize {
  QuantizedView q;
  DenseOutput out;

  [[nodiscard]] RunExtent extent() const { return runs_of(q.shape); }

  BLOCKSCALE_INLINE void operator()(std::int64_t batch, int row, int run) const {
    const Matrix matrix = matrix_of(q, batch);
    // A code and two FP32 scales have 52 significant bits, so FP64 holds their product.
    const double scale =
        static_cast<double>(matrix.scale(row, run * kRunLength)) * value_of(q.global_scale, row, batch);
    RunValues values = elements_at(matrix, row, run);
    for (float& value : values) value = static_cast<float>(value * scale);
    store_values(out, batch, row, run, values);
  }
};

/// Joins the spans of each row, and rotates it.
struct CopyInput {
  DenseView x;
  Input input;
  DenseOutput out;

  [[nodiscard]] RunExtent extent() const { return runs_of(x.shape); }

  BLOCKSCALE_INLINE void operator()(std::int64_t batch, int row, int run) const {
    store_values(out, batch, row, run, input.read(matrix_of(x, batch), row, run * kRunLength));
  }
};

/// Copies codes and block scales into other layouts of the same format, and zeroes the padding.
struct Rearrange {
  QuantizedView q;
  Destination out;

  [[nodiscard]] RunExtent extent() const {
    const RunExtent& scaled = out.scaled;
    if (out.storage.codes != CodeLayout::prepared) return scaled;
    return {scaled.batches, round_up(scaled.rows, Tiled::kRows), round_up(scaled.runs, Tiled::kCols / kRunLength)};
  }

  BLOCKSCALE_INLINE void operator()(std::int64_t batch, int row, int run) const {
    const Matrix from = matrix_of(q, batch);
    const FormatSizes sizes = sizes_of(out.format, out.storage);
    const int col = run * kRunLength;
    QuantizedRun found;
    if (row < from.rows && col < from.cols) {
      found.codes = codes_at(from, row, run);
      if (sizes.scale_bytes == 1) found.scale = *from.scale_at(row, col);
      if (sizes.scale_bytes == 4) found.scale = bits_as<std::uint32_t>(from.scale(row, col));
    }
    const RowWriter writer(out, sizes, batch, row);
    writer.write_scale(run, found.scale);
    if (out.storage.codes == CodeLayout::prepared) {
      store_codes(row_of(out.codes, 0, batch) + Tiled::offset(row, col, from.cols, sizes.bits), found.codes,
                  sizes.bits);
    } else {
      writer.write_codes(run, found.codes);
    }
  }
};

/// Fills the global scales of an output.
struct CopyGlobalScale {
  Factor from;
  QuantizedOutput out;
  bool inverts = false;

  [[nodiscard]] RunExtent extent() const {
    const Shape scales = global_scales_of(out);
    const auto is_shared = [](std::int64_t stride, std::int64_t size) { return stride == 0 || size != 0; };
    // Where there are no rows, or batches, there is no scale of one to read.
    const bool readable = from.array.data == nullptr || (is_shared(from.array.row_stride, out.shape.rows) &&
                                                         is_shared(from.array.batch_stride, out.shape.batches));
    return {scales.batches, static_cast<int>(scales.rows), readable && out.global_scale.data != nullptr ? 1 : 0};
  }

  BLOCKSCALE_INLINE void operator()(std::int64_t batch, int row, int /*run*/) const {
    const float value = value_of(from, row, batch);
    *row_of(out.global_scale, row, batch) = inverts ? 1.0F / value : value;
  }
};

/// What the two passes from fp8_block to MXFP8 share.
struct BlockToMx {
  QuantizedView q;
  std::uint32_t* notes;  ///< The workspace. For each batch: whether it must be quantized again, then each block's amax.

  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t blocks_across() const {
    return ceil_div(q.shape.cols, Fp8Block::kBlock);
  }
  [[nodiscard]] BLOCKSCALE_INLINE int block_rows() const { return sizes_of(q.format, q.storage).block_rows; }

  [[nodiscard]] BLOCKSCALE_INLINE std::int64_t notes_in_batch() const {
    return 1 + ceil_div(q.shape.rows, block_rows()) * blocks_across();
  }

  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t* is_lossy(std::int64_t batch) const {
    return notes + batch * notes_in_batch();
  }

  [[nodiscard]] BLOCKSCALE_INLINE std::uint32_t* amax(std::int64_t batch, int row, int run) const {
    return is_lossy(batch) + 1 + row / block_rows() * blocks_across() + run * kRunLength / Fp8Block::kBlock;
  }

  /// What is not finite becomes NaN, so that it does not saturate to a number.
  BLOCKSCALE_INLINE static RunValues values(const Matrix& from, int row, int run) {
    const float scale = from.scale(row, run * kRunLength);
    RunValues values = decode_run<E4M3>(codes_at(from, row, run));
    for (float& value : values) value = is_finite(value * scale) ? value * scale : bits_as<float>(+kFloatNan);
    return values;
  }

  /// The E8M0 byte of a scale that has one.
  BLOCKSCALE_INLINE static std::uint32_t exponent(float scale) { return magnitude_bits(scale) >> 23; }
};

/// The first pass. The notes start as zeros.
struct SurveyBlocks : BlockToMx {
  [[nodiscard]] RunExtent extent() const { return runs_of(q.shape); }

  BLOCKSCALE_INLINE void operator()(std::int64_t batch, int row, int run) const {
    const Matrix from = matrix_of(q, batch);
    const float scale = from.scale(row, run * kRunLength);
    if (E8M0::decode(exponent(scale)) != scale) raise_to(is_lossy(batch), 1);
    const float largest = finite_amax<Float32>(bits_as<RunBits<Float32>>(values(from, row, run)));
    raise_to(amax(batch, row, run), bits_as<std::uint32_t>(largest));
  }
};

struct WriteAsMx : BlockToMx {
  Destination out;

  [[nodiscard]] RunExtent extent() const { return out.scaled; }

  BLOCKSCALE_INLINE void operator()(std::int64_t batch, int row, int run) const {
    const Matrix from = matrix_of(q, batch);
    QuantizedRun result;
    if (row < from.rows && run * kRunLength < from.cols) {
      result =
          *is_lossy(batch) == 0
              ? QuantizedRun{codes_at(from, row, run), exponent(from.scale(row, run * kRunLength))}
              : Mxfp8Rules(Rule::rows, {}).quantize(values(from, row, run), bits_as<float>(*amax(batch, row, run)));
    }
    const RowWriter writer(out, sizes_of(Format::mxfp8), batch, row);
    writer.write_codes(run, result.codes);
    writer.write_scale(run, result.scale);
  }
};

/// Zeroes words of a workspace, one for each batch of its extent.
struct ClearWords {
  std::uint32_t* words;
  std::int64_t count;

  [[nodiscard]] RunExtent extent() const { return {count, 1, 1}; }
  BLOCKSCALE_INLINE void operator()(std::int64_t index, int /*row*/, int /*run*/) const { words[index] = 0; }
};

using Sweep = std::variant<Dequantize, CopyInput, Rearrange, CopyGlobalScale, SurveyBlocks, WriteAsMx, ClearWords>;

}  // namespace blockscale
