// Where Blackwell's instructions find their operands, and what those mean. The model reads everything through these
// functions. They share nothing with the kernels, and tests compare them with CuTe.
#pragma once

#include <cstdint>

namespace blockscale::model {

struct Place {
  int row;
  int column;
};

// mma.sync. A register holds `each` elements: 8 for a K of 64, and 4 for one of 32.

constexpr Place place_in_a(int lane, int reg, int element, int each) {
  return {lane / 4 + 8 * (reg % 2), each * (lane % 4) + element + 4 * each * (reg / 2)};
}

constexpr Place place_in_b(int lane, int reg, int element, int each) {
  return {lane / 4, each * (lane % 4) + element + 4 * each * reg};
}

constexpr Place place_in_sums(int lane, int reg) { return {lane / 4 + 8 * (reg / 2), 2 * (lane % 4) + reg % 2}; }

// The lanes that supply a row's scales, when the thread selector is 0.
constexpr int lane_of_a_scales(int row) { return 4 * (row % 8) + row / 8; }
constexpr int lane_of_b_scales(int row) { return 4 * row; }

/// The row and element that a padded ldmatrix gives to a byte of a lane's register.
constexpr Place place_in_padded_matrix(int lane, int byte) { return {lane / 4, 4 * (lane % 4) + byte}; }

// Shared memory.

/// For rows of 32, 64 or 128 bytes.
constexpr std::uint32_t swizzled(std::uint32_t address, std::uint32_t width) {
  return address ^ (address / 128 % (width / 16) * 16);
}

constexpr std::uint32_t field(std::uint64_t word, int first, int last) {
  return static_cast<std::uint32_t>(word >> first) & ((1U << (last - first + 1)) - 1);
}

struct SharedDescriptor {
  std::uint64_t word;

  [[nodiscard]] constexpr std::uint32_t start() const { return 16 * field(word, 0, 13); }

  /// Of its swizzle, or 0.
  [[nodiscard]] constexpr std::uint32_t width() const {
    return field(word, 61, 63) == 0 ? 0 : 256 >> field(word, 62, 63);
  }

  /// With no reserved bit, no base offset, and swizzled rows that start a period of their pattern.
  [[nodiscard]] constexpr bool is_legal() const {
    const bool aligned = width() == 0 || (start() % (8 * width()) < width() && start() % 32 == 0);
    return field(word, 14, 15) == 0 && field(word, 30, 31) == 0 && field(word, 46, 61) == 1 && aligned;
  }

  [[nodiscard]] constexpr std::uint32_t address_of(std::uint32_t row, std::uint32_t byte) const {
    const std::uint32_t eight_rows = start() + row / 8 * 16 * field(word, 32, 45);
    if (width() == 0) return eight_rows + row % 8 * 16 + byte / 16 * 16 * field(word, 16, 29) + byte % 16;
    return swizzled(eight_rows + row % 8 * width() + byte, width());
  }
};

// tcgen05.

struct InstructionDescriptor {
  std::uint32_t word;

  [[nodiscard]] constexpr int b_scale_id() const { return static_cast<int>(field(word, 4, 5)); }
  [[nodiscard]] constexpr int a_type() const { return static_cast<int>(field(word, 7, 9)); }
  [[nodiscard]] constexpr int b_type() const { return static_cast<int>(field(word, 10, 12)); }
  [[nodiscard]] constexpr int n() const { return static_cast<int>(8 * field(word, 17, 22)); }
  [[nodiscard]] constexpr bool has_e8m0_scales() const { return field(word, 23, 23) == 1; }
  [[nodiscard]] constexpr int m() const { return static_cast<int>(128 * field(word, 27, 28)); }
  [[nodiscard]] constexpr int a_scale_id() const { return static_cast<int>(field(word, 29, 30)); }

  /// Dense, K-major, not negated, and with no reserved bit.
  [[nodiscard]] constexpr bool is_plain() const {
    return (field(word, 0, 3) | field(word, 6, 6) | field(word, 13, 16) | field(word, 24, 26) | field(word, 31, 31)) ==
           0;
  }
};

/// From an address in tensor memory.
struct Cell {
  int lane;
  int column;
  int byte;
};

/// Where tcgen05.cp puts a byte of one of its 32 rows, in each of four quarters.
constexpr Cell cell_of_copied(int row, int byte, int quarter) { return {row + 32 * quarter, byte / 4, byte % 4}; }

/// Where a multiplication finds a row's scale, in each of four quarters. `block` includes the scale's id.
constexpr Cell cell_of_scale(int row, int block, int quarter) { return {row % 32 + 32 * quarter, row / 32, block}; }

constexpr Cell cell_of_sum(int m, int n) { return {m, n, 0}; }

/// For tcgen05.ld's shape 32x32b.
constexpr Cell cell_of_loaded(int lane, int reg) { return {lane, reg, 0}; }

// Numbers.

struct Type {
  int exponent_bits;
  int mantissa_bits;

  [[nodiscard]] constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }
};

inline constexpr float kNan = __builtin_nanf("");

constexpr float value_of(Type type, std::uint32_t code) {
  if (type.bits() == 8 && code % 128 == 127) return kNan;
  const std::uint32_t one = 1U << type.mantissa_bits;
  const std::uint32_t exponent = field(code, type.mantissa_bits, type.bits() - 2);
  const std::uint32_t steps = exponent == 0 ? code % one : (one + code % one) << (exponent - 1);
  const std::uint32_t steps_in_one = one << ((1 << (type.exponent_bits - 1)) - 2);
  return ((code >> (type.bits() - 1) & 1) != 0 ? -1.0F : 1.0F) * static_cast<float>(steps) /
         static_cast<float>(steps_in_one);
}

/// An E4M3 scale with a sign is illegal, but rows that no result keeps may hold junk. So it spoils just its own sums.
constexpr double scale_of(bool is_e8m0, std::uint32_t byte) {
  if (!is_e8m0) return byte < 128 ? value_of({4, 3}, byte) : kNan;
  if (byte == 255) return kNan;
  return __builtin_bit_cast(double, std::uint64_t{byte + 1023 - 127} << 52);
}

}  // namespace blockscale::model
