// sm_100's tensor memory, and the instructions that a warp runs on it.
#pragma once

#include "cuda/blackwell/operands.hpp"
#include "layouts.hpp"
#include "order.cuh"

namespace blockscale::model {

using cuda::isa::MmaKind;

/// How many elements, and scales, a row has in one multiplication.
constexpr int depth_of(MmaKind kind) { return kind == MmaKind::mxf8f6f4 ? 32 : 64; }
constexpr int scales_of(MmaKind kind) { return kind == MmaKind::mxf4nvf4 ? 4 : kind == MmaKind::mxf4 ? 2 : 1; }

/// What is known of it. It starts as zeros.
struct TensorState {
  static constexpr int kColumns = 512;

  int first_column;
  int columns;
  int owner;  ///< The warp that allocated them.
  bool was_allocated;
  std::array<std::array<History, 4>, kColumns> histories;  ///< Of each quarter of a column.
};

/// It starts as junk.
struct TensorData {
  static constexpr int kMostN = 256;

  std::array<std::array<std::uint32_t, 128>, TensorState::kColumns> words;
  alignas(16) std::array<std::array<float, 64>, kMostN> b;  ///< Decoded, during a multiplication.
  std::array<std::array<double, 4>, kMostN> b_scales;
};

class TensorMemory {
 public:
  __device__ TensorMemory(Order& order, TensorState& state, TensorData& data)
      : order_(order), state_(state), data_(data) {}

  /// It gives the last columns, so that a kernel cannot count on 0 unless it takes all.
  __device__ void allocate(Shared result, int columns) {
    require(!state_.was_allocated, "tensor memory is allocated after its permit was given up");
    require(columns >= 32 && columns <= TensorState::kColumns && __popc(columns) == 1, "illegal number of columns");
    __syncwarp();
    state_.was_allocated = true;
    state_.first_column = TensorState::kColumns - columns;
    state_.columns = columns;
    state_.owner = warp();
    order_.history_of(result).write(order_.ordinary());
    cuda::ptx::store_shared<4>(result, state_.first_column);
    __syncwarp();
  }

  __device__ void deallocate(std::uint32_t address, int columns) {
    require(warp() == state_.owner && static_cast<int>(address) == state_.first_column && columns == state_.columns,
            "tensor memory is freed by another warp, or not as it was allocated");
    const Access access = order_.product();
    for (int i = lane(); i < 4 * columns; i += 32) history(address, {i % 4 * 32, i / 4, 0}).write(access);
    __syncwarp();
    state_.columns = 0;
  }

  __device__ void copy_scales(std::uint32_t to, SharedDescriptor from) {
    require(to % 4 == 0 && to < 65536 && from.is_legal(), "illegal operand of tcgen05.cp");
    const Access access = order_.product();
    order_.history_of(from.address_of(lane(), 0)).read(access);
    if (lane() < 16) history(to, cell_of_copied(0, lane() % 4 * 4, lane() / 4)).write(access);
    for (int i = 0; i < 16; ++i) {
      const std::uint32_t value = cuda::ptx::load_shared<1>(from.address_of(lane(), i));
      for (int quarter = 0; quarter < 4; ++quarter) byte(to, cell_of_copied(lane(), i, quarter)) = value;
    }
    __syncwarp();
  }

  template <MmaKind Kind>
  __device__ void multiply(std::uint32_t d, SharedDescriptor a, SharedDescriptor b, InstructionDescriptor instruction,
                           std::uint32_t a_scales, std::uint32_t b_scales, bool adds) {
    const int n = instruction.n();
    require(a.is_legal() && b.is_legal(), "illegal descriptor of shared memory");
    require(instruction.is_plain() && instruction.m() == 128 && n >= 8 && n <= TensorData::kMostN &&
                (instruction.has_e8m0_scales() || Kind == MmaKind::mxf4nvf4),
            "illegal descriptor of an instruction");
    require(instruction.a_scale_id() % scales_of(Kind) == 0 && instruction.b_scale_id() % scales_of(Kind) == 0,
            "illegal id of scales");
    require(d % 4 == 0 && a_scales % 2 == 0 && b_scales % 2 == 0 && (d | a_scales | b_scales) < 65536,
            "illegal address of sums or scales");
    const Access access = order_.product();
    for (int i = lane(); i < 4 * n; i += 32) {
      History& sums = history(d, cell_of_sum(i % 4 * 32, i / 4));
      if (adds) sums.read(access);
      sums.write(access);
    }
    const bool e8m0 = instruction.has_e8m0_scales();
    for (int row = lane(); row < n; row += 32) {
      read_codes<Kind>(b, instruction.b_type(), row, access, data_.b[row]);
      data_.b_scales[row] = read_scales<Kind>(b_scales, instruction.b_scale_id(), e8m0, row, access);
    }
    __syncwarp();
#pragma unroll 1
    for (int row = lane(); row < 128; row += 32) {
      std::array<float, 64> values;
      read_codes<Kind>(a, instruction.a_type(), row, access, values);
      const std::array<double, 4> scales = read_scales<Kind>(a_scales, instruction.a_scale_id(), e8m0, row, access);
#pragma unroll 1
      for (int column = 0; column < n; ++column) {
        std::uint32_t& sum = word(d, cell_of_sum(row, column));
        const float before = adds ? __uint_as_float(sum) : 0.0F;
        sum = __float_as_uint(static_cast<float>(before + dot<Kind>(values, scales, column)));
      }
    }
    __syncwarp();
  }

  __device__ std::array<float, 16> load(std::uint32_t address) {
    require(static_cast<int>(address >> 16) == 32 * (warp() % 4), "a warp loads from another's lanes");
    const Access access = order_.tensor_load();
    history(address, cell_of_loaded(lane(), lane() % 16)).read(access);
    std::array<float, 16> values;
    for (int i = 0; i < 16; ++i) values[i] = __uint_as_float(word(address, cell_of_loaded(lane(), i)));
    __syncwarp();
    return values;
  }

 private:
  [[nodiscard]] __device__ History& history(std::uint32_t address, Cell cell) {
    const int column = static_cast<int>(address % 65536) + cell.column;
    require(column >= state_.first_column && column < state_.first_column + state_.columns,
            "a column of tensor memory is not allocated");
    return state_.histories[column][(address / 65536 + cell.lane) / 32];
  }

  [[nodiscard]] __device__ std::uint32_t& word(std::uint32_t address, Cell cell) {
    return data_.words[address % 65536 + cell.column][address / 65536 + cell.lane];
  }

  [[nodiscard]] __device__ std::uint8_t& byte(std::uint32_t address, Cell cell) {
    return reinterpret_cast<std::uint8_t*>(&word(address, cell))[cell.byte];
  }

  template <MmaKind Kind>
  __device__ static Type type_of(int code) {
    require(Kind == MmaKind::mxf8f6f4 ? code == 0 || (code >= 3 && code <= 5) : code == 1, "illegal type of elements");
    return code == 0 ? Type{4, 3} : code == 3 ? Type{2, 3} : code == 4 ? Type{3, 2} : Type{2, 1};
  }

  /// Each half of a row's 32 bytes starts with half of its elements, packed.
  template <MmaKind Kind>
  __device__ __forceinline__ void read_codes(SharedDescriptor from, int type_code, int row, const Access& access,
                                             std::array<float, 64>& values) {
    constexpr int kHalf = depth_of(Kind) / 2;
    const Type type = type_of<Kind>(type_code);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Shared address = from.address_of(row, 16 * half);
      order_.history_of(address).read(access);
      auto codes = __builtin_bit_cast(unsigned __int128, cuda::ptx::load_shared_16(address));
#pragma unroll
      for (int i = 0; i < kHalf; ++i, codes >>= type.bits()) {
        values[half * kHalf + i] = value_of(type, field(static_cast<std::uint64_t>(codes), 0, type.bits() - 1));
      }
    }
  }

  template <MmaKind Kind>
  __device__ __forceinline__ std::array<double, 4> read_scales(std::uint32_t address, int id, bool e8m0, int row,
                                                               const Access& access) {
    for (int quarter = 0; quarter < 4; ++quarter) history(address, cell_of_scale(row, id, quarter)).read(access);
    std::array<double, 4> scales{};
#pragma unroll
    for (int block = 0; block < scales_of(Kind); ++block) {
      const auto replica = [&](int quarter) { return byte(address, cell_of_scale(row, id + block, quarter)); };
      require(replica(0) == replica(1) && replica(0) == replica(2) && replica(0) == replica(3),
              "the quarters hold different scales");
      scales[block] = scale_of(e8m0, replica(0));
    }
    return scales;
  }

  template <MmaKind Kind>
  [[nodiscard]] __device__ __forceinline__ double dot(const std::array<float, 64>& values,
                                                      const std::array<double, 4>& scales, int column) const {
    constexpr int kBlock = depth_of(Kind) / scales_of(Kind);
    double total = 0;
#pragma unroll
    for (int block = 0; block < scales_of(Kind); ++block) {
      float sum = 0;
#pragma unroll
      for (int k = block * kBlock; k < (block + 1) * kBlock; ++k) sum = fmaf(values[k], data_.b[column][k], sum);
      total += sum * scales[block] * data_.b_scales[column][block];
    }
    return total;
  }

  Order& order_;
  TensorState& state_;
  TensorData& data_;
};

}  // namespace blockscale::model
