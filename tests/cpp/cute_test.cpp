// Holds the model's numbers, and its index maps of sm_120, to CuTe's at every index. The model has never met a
// Blackwell GPU, and CuTe has.
#include <gtest/gtest.h>

#include <cmath>
#include <cute/tensor.hpp>

#include "../model/layouts.hpp"
#include "format/portable.hpp"

namespace blockscale::model {
namespace {

using E2M1 = cutlass::float_e2m1_t;
using E4M3 = cutlass::float_e4m3_t;
using UE4M3 = cutlass::float_ue4m3_t;
using UE8M0 = cutlass::float_ue8m0_t;

template <class Number>
void expect_values(std::uint32_t codes, auto value) {
  for (std::uint32_t code = 0; code < codes; ++code) {
    const double expected = static_cast<float>(Number::bitcast(code));
    const double got = value(code);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(got)
                                     : bits_as<std::uint64_t>(got) == bits_as<std::uint64_t>(expected))
        << "code " << code << " is " << got << ", not " << expected;
  }
}

TEST(Cute, EveryCodeAndScale) {
  expect_values<E2M1>(16, [](auto code) { return value_of({2, 1}, code); });
  expect_values<cutlass::float_e2m3_t>(64, [](auto code) { return value_of({2, 3}, code); });
  expect_values<cutlass::float_e3m2_t>(64, [](auto code) { return value_of({3, 2}, code); });
  expect_values<E4M3>(256, [](auto code) { return value_of({4, 3}, code); });
  expect_values<UE4M3>(128, [](auto code) { return scale_of(false, code); });
  expect_values<UE8M0>(256, [](auto code) { return scale_of(true, code); });
}

/// CuTe numbers a matrix's elements down its columns.
int index_of(Place place, int rows) { return place.row < rows ? place.row + rows * place.column : -1; }

template <class Instruction>
void expect_fragments() {
  using Traits = cute::MMA_Traits<Instruction>;
  constexpr int kDepth = cute::size<2>(typename Traits::Shape_MNK{});
  constexpr int kEach = 32 / cute::sizeof_bits_v<typename Traits::ValTypeA>;
  const typename Traits::ALayout a;
  const typename Traits::BLayout b;
  const typename Traits::CLayout c;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < cute::size<1>(a); ++i) {
      ASSERT_EQ(index_of(place_in_a(lane, i / kEach, i % kEach, kEach), 16), a(lane, i));
    }
    for (int i = 0; i < cute::size<1>(b); ++i) {
      ASSERT_EQ(index_of(place_in_b(lane, i / kEach, i % kEach, kEach), 8), b(lane, i));
    }
    for (int i = 0; i < cute::size<1>(c); ++i) ASSERT_EQ(index_of(place_in_sums(lane, i), 16), c(lane, i));
  }

  // CuTe gives a row's scales to several lanes. A thread selector of 0 reads the first of them.
  const auto first_lane = [](auto layout, int index, int k) {
    int lane = 0;
    while (lane < 32 && layout(lane, k) != index) ++lane;
    return lane;
  };
  for (int k = 0; k < kDepth; ++k) {
    for (int m = 0; m < 16; ++m) {
      ASSERT_EQ(lane_of_a_scales(m), first_lane(typename Traits::SFALayout{}, index_of({m, k}, 16), k));
    }
    for (int n = 0; n < 8; ++n) {
      ASSERT_EQ(lane_of_b_scales(n), first_lane(typename Traits::SFBLayout{}, index_of({n, k}, 8), k));
    }
  }
}

TEST(Cute, WarpFragmentsAndTheirScales) {
  using namespace cute::SM120::BLOCKSCALED;
  expect_fragments<SM120_16x8x64_TN_VS<E2M1, E2M1, float, UE4M3, 16>>();
  expect_fragments<SM120_16x8x64_TN_VS<E2M1, E2M1, float, UE8M0, 32>>();
  expect_fragments<SM120_16x8x32_TN_VS<E4M3, E2M1, float, UE8M0, 32>>();
}

/// Lane i names row i of the four matrices, and CuTe counts the bits of rows that are already widened.
template <class Instruction>
void expect_padded_matrices() {
  const typename cute::Copy_Traits<Instruction>::SrcLayout from;
  const typename cute::Copy_Traits<Instruction>::DstLayout to;
  for (int lane = 0; lane < 32; ++lane) {
    for (int byte = 0; byte < 16; ++byte) {
      const auto [row, element] = place_in_padded_matrix(lane, byte % 4);
      ASSERT_EQ(from(byte / 4 * 8 + row, 8 * element), to(lane, 8 * byte));
    }
  }
}

TEST(Cute, PaddedMatrices) {
  expect_padded_matrices<cute::SM100_SU4_DU8x16_x4_LDSM_N>();
  expect_padded_matrices<cute::SM100_SU6_DU8x16_x4_LDSM_N>();
}

}  // namespace
}  // namespace blockscale::model
