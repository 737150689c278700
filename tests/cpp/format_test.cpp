#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <set>

#include "format/dense.hpp"
#include "format/scale_layout.hpp"

namespace blockscale {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Each finite value encodes to its own code; the midpoint of two neighbours goes to the even one, and anything off
/// the midpoint to the nearer.
template <class Decode, class Encode>
void expect_nearest_even(std::uint32_t last_finite, std::uint32_t sign, Decode decode, Encode encode) {
  for (std::uint32_t code = 0; code < last_finite; ++code) {
    const float low = decode(code);
    const float middle = low + (decode(code + 1) - low) / 2;
    ASSERT_EQ(encode(low), code);
    ASSERT_EQ(encode(-low), code | sign);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(std::nextafter(middle, kInfinity)), code + 1);
  }
}

TEST(Format, E2M1HasItsEightMagnitudesAndSaturates) {
  const std::array magnitudes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (std::uint32_t code = 0; code < 8; ++code) EXPECT_EQ(E2M1::decode(code | 8), -magnitudes[code]);
  expect_nearest_even(7, 8, E2M1::decode, E2M1::encode);
  EXPECT_EQ(E2M1::encode(-kInfinity), 0xFU);
  EXPECT_EQ(E2M1::encode(std::nanf("")), 0x7U);
}

TEST(Format, E4M3HasSubnormalsAndNanButNoInfinity) {
  EXPECT_EQ(E4M3::decode(0x01), 0x1p-9F);
  EXPECT_EQ(E4M3::decode(0x38), 1.0F);
  EXPECT_EQ(E4M3::decode(0x7E), 448.0F);
  EXPECT_TRUE(std::isnan(E4M3::decode(0x7F)));
  expect_nearest_even(0x7E, 0x80, E4M3::decode, E4M3::encode);
  EXPECT_EQ(E4M3::encode(kInfinity), 0x7EU);
  EXPECT_EQ(E4M3::encode(std::nanf("")), 0x7FU);
}

TEST(Format, OutputTypesRoundToEvenAndOverflowToInfinity) {
  expect_nearest_even(0x7BFF, 0x8000, Float16::widen, Float16::narrow);
  expect_nearest_even(0x7F7F, 0x8000, BFloat16::widen, BFloat16::narrow);
  EXPECT_EQ(Float16::widen(Float16::narrow(65519.0F)), 65504.0F);
  EXPECT_EQ(Float16::widen(Float16::narrow(-65520.0F)), -kInfinity);
  EXPECT_EQ(BFloat16::widen(BFloat16::narrow(std::numeric_limits<float>::max())), kInfinity);
  EXPECT_TRUE(std::isnan(Float16::widen(Float16::narrow(std::nanf("")))));
  EXPECT_TRUE(std::isnan(BFloat16::widen(BFloat16::narrow(bits_as<float>(0x7F800001)))));
}

TEST(Format, InterleavedScalesFillTheirAtoms) {
  EXPECT_EQ(Interleaved::offset(1, 0, 7), 16);
  EXPECT_EQ(Interleaved::offset(32, 0, 7), 4);
  EXPECT_EQ(Interleaved::offset(0, 4, 7), 512);
  EXPECT_EQ(Interleaved::offset(129, 6, 7), 1554);
  std::set<int> offsets;
  for (int i = 0; i < 256 * 8; ++i) offsets.insert(Interleaved::offset(i / 8, i % 8, 7));
  EXPECT_EQ(offsets.size(), 2048U);
  EXPECT_EQ(*offsets.rbegin(), 2047);
}

}  // namespace
}  // namespace blockscale
