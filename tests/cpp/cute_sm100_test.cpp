// Holds the descriptors of sm_100, and the model's index maps of it, to CuTe's at every index.
#include <gtest/gtest.h>

#include <array>
#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <tuple>
#include <utility>

#include "../model/layouts.hpp"
#include "cuda/sm100/descriptors.hpp"
#include "format/scale_layout.hpp"

namespace {

/// Stands for shared memory. CuTe swizzles whole pointers, so it starts a period of the widest pattern.
alignas(1024) std::array<std::uint8_t, 227 * std::size_t{1024}> shared_memory;

std::uint32_t shared_address(const void* at) { return static_cast<const std::uint8_t*>(at) - shared_memory.data(); }

}  // namespace

namespace cutlass {

/// make_umma_desc finds this by its argument's type. CuTe's own works only on a GPU.
std::uint32_t cast_smem_ptr_to_uint(const uint128_t* at) { return shared_address(at); }

}  // namespace cutlass

namespace blockscale::model {
namespace {

namespace sm100 = cuda::sm100;
namespace UMMA = cute::UMMA;
using cuda::isa::Element;
using cuda::isa::MmaKind;
using cute::_;
using cute::Int;
using cute::make_coord;
using cute::make_shape;

using E2M1 = cutlass::float_e2m1_t;
using E4M3 = cutlass::float_e4m3_t;
using UE4M3 = cutlass::float_ue4m3_t;
using UE8M0 = cutlass::float_ue8m0_t;
constexpr auto kMajor = UMMA::Major::K;

using Triple = std::tuple<int, int, int>;

Triple triple(Cell cell) { return {cell.lane, cell.column, cell.byte}; }

/// The cell at an offset in elements, by CuTe's own pointer arithmetic. That keeps the byte in the top two bits.
template <class T>
Triple cell_at(int offset) {
  const cute::tmem_ptr<T> at = cute::make_tmem_ptr<T>() + offset;
  return {at.dp_, at.col_, at.idx_ >> 6};
}

// Descriptors of shared memory.

/// Visits the start of a tile of 128 rows, the bytes along K of each step, and CuTe's descriptor for that step.
template <class Atom, int RowBytes, class Visit>
void for_each_step(Visit visit) {
  const auto shape = make_shape(make_shape(Int<128>{}, Int<32>{}), Int<1>{}, Int<RowBytes / 32>{});
  for (const std::uint32_t start : {0, 1024, 5 * 1024, 200 * 1024}) {
    const auto tile =
        cute::make_tensor(cute::make_smem_ptr(&shared_memory[start]), UMMA::tile_to_mma_shape(Atom{}, shape));
    const auto descriptors = cute::make_tensor<UMMA::smem_desc<kMajor>>(tile);
    for (int step = 0; step < RowBytes / 32; ++step)
      visit(start + 32 * step, tile(make_coord(_, _), 0, step), descriptors(0, 0, step));
  }
}

void expect_addresses(SharedDescriptor descriptor, const auto& bytes) {
  ASSERT_TRUE(descriptor.is_legal());
  for (int row = 0; row < 128; ++row) {
    for (int byte = 0; byte < 32; ++byte) {
      ASSERT_EQ(descriptor.address_of(row, byte), shared_address(&bytes(row, byte)));
    }
  }
}

TEST(Cute, TheModelFindsEachByteThroughCutesDescriptors) {
  const auto expect = [](std::uint32_t /*address*/, const auto& bytes, std::uint64_t descriptor) {
    expect_addresses({descriptor}, bytes);
  };
  for_each_step<UMMA::Layout_K_INTER_Atom<std::uint8_t>, 128>(expect);
  for_each_step<UMMA::Layout_K_SW32_Atom<std::uint8_t>, 128>(expect);
  for_each_step<UMMA::Layout_K_SW64_Atom<std::uint8_t>, 128>(expect);
  for_each_step<UMMA::Layout_K_SW128_Atom<std::uint8_t>, 128>(expect);
}

/// Neither swizzled rows nor rows of 16 bytes use that field. CuTe leaves it 1, and the kernels 0.
std::uint64_t without_leading_offset(UMMA::SmemDescriptor descriptor) {
  descriptor.leading_byte_offset_ = 0;
  return descriptor;
}

template <class Atom, int RowBytes>
void expect_descriptors_of_codes() {
  for_each_step<Atom, RowBytes>([](std::uint32_t address, const auto& bytes, UMMA::SmemDescriptor expected) {
    EXPECT_EQ(sm100::describe_codes(address, RowBytes), without_leading_offset(expected));
    expect_addresses({sm100::describe_codes(address, RowBytes)}, bytes);
  });
}

TEST(Cute, DescriptorsOfCodes) {
  expect_descriptors_of_codes<UMMA::Layout_K_SW64_Atom<std::uint8_t>, 64>();
  expect_descriptors_of_codes<UMMA::Layout_K_SW128_Atom<std::uint8_t>, 128>();
}

// Descriptors of instructions.

void expect_instruction(MmaKind kind, Element a, Element b, int n, UMMA::InstrDescriptorBlockScaled plain) {
  const auto with_ids = [&](int a_id, int b_id) -> std::uint32_t {
    const cute::tmem_ptr<UE8M0> scales;
    return UMMA::make_runtime_instr_desc_block_scaled(plain, (scales + a_id).get(), (scales + b_id).get()) >> 32;
  };
  for (int id = 0; id < 4; ++id) {
    ASSERT_EQ(sm100::describe_mma(kind, a, b, n) | sm100::from_scale_byte(id), with_ids(id, id));
    const InstructionDescriptor read{with_ids(id, 3 - id)};
    ASSERT_TRUE(read.is_plain());
    ASSERT_EQ(std::tuple(read.m(), read.n(), read.a_scale_id(), read.b_scale_id()), std::tuple(128, n, id, 3 - id));
    ASSERT_EQ(Triple(read.a_type(), read.b_type(), read.has_e8m0_scales()),
              Triple(+plain.a_format_, +plain.b_format_, +plain.scale_format_));
  }
}

template <class A, class B, class Scale>
void expect_instructions(MmaKind kind, Element a, Element b) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (expect_instruction(kind, a, b, 16 * (I + 1),
                        UMMA::make_instr_desc_block_scaled<A, B, float, Scale, 128, 16 * (I + 1), kMajor, kMajor>()),
     ...);
  }(std::make_integer_sequence<int, 16>{});
}

template <class Visit>
void for_each_mixed_type(Visit visit) {
  visit(E4M3{}, Element::e4m3);
  visit(cutlass::detail::float_e2m3_unpacksmem_t{}, Element::e2m3);
  visit(cutlass::detail::float_e3m2_unpacksmem_t{}, Element::e3m2);
  visit(cutlass::detail::float_e2m1_unpacksmem_t{}, Element::e2m1);
}

TEST(Cute, DescriptorsOfInstructions) {
  expect_instructions<E2M1, E2M1, UE4M3>(MmaKind::mxf4nvf4, Element::e2m1, Element::e2m1);
  expect_instructions<E2M1, E2M1, UE8M0>(MmaKind::mxf4, Element::e2m1, Element::e2m1);
  for_each_mixed_type([]<class A>(const A&, Element a) {
    for_each_mixed_type(
        [&]<class B>(const B&, Element b) { expect_instructions<A, B, UE8M0>(MmaKind::mxf8f6f4, a, b); });
  });
}

TEST(Cute, OtherFormsOfInstructionAreNotPlain) {
  const auto is_plain_after = [](auto change) {
    UMMA::InstrDescriptorBlockScaled descriptor{};
    change(descriptor);
    return InstructionDescriptor{descriptor.desc_}.is_plain();
  };
  EXPECT_FALSE(is_plain_after([](auto& d) { d.sparse_flag_ = 1; }));
  EXPECT_FALSE(is_plain_after([](auto& d) { d.a_negate_ = 1; }));
  EXPECT_FALSE(is_plain_after([](auto& d) { d.b_negate_ = 1; }));
  EXPECT_FALSE(is_plain_after([](auto& d) { d.a_major_ = 1; }));
  EXPECT_FALSE(is_plain_after([](auto& d) { d.b_major_ = 1; }));
  EXPECT_FALSE(is_plain_after([](auto& d) { d.k_size_ = 1; }));
}

// Tensor memory.

TEST(Cute, CopyOfScales) {
  using Traits = cute::Copy_Traits<cute::SM100_UTCCP_4x32dp128bit_1cta>;
  const auto bytes = cute::upcast<8>(Traits::ValID{});
  ASSERT_EQ(cute::size(bytes), 32 * 16 * 4);
  for (int i = 0; i < cute::size(bytes); ++i) {
    const auto [row, byte, quarter] = cute::idx2crd(i, bytes.shape());
    ASSERT_EQ(triple(cell_of_copied(row, byte, quarter)), cell_at<std::uint8_t>(bytes(i)));
  }
}

/// The copies that CUTLASS's main loop makes of a stage's scales: one for each atom, to the next four columns.
void expect_copies(const auto& shared, const auto& fragment, std::uint32_t start, int atoms) {
  using Copy = cute::SM100_UTCCP_4x32dp128bit_1cta;
  const auto compact = [](const auto& x) { return cute::make_tensor(x.data(), cute::filter_zeros(x.layout())); };
  const auto copy = cute::make_utccp_copy(Copy{}, compact(fragment)).get_slice(0);
  const auto from = cute::get_utccp_smem_desc_tensor<Copy>(copy.partition_S(compact(shared)));
  const auto to = copy.partition_D(compact(fragment)).layout();
  constexpr int kEach = cute::size<0>(decltype(to){});
  ASSERT_EQ(cute::size(to), atoms * kEach);
  for (int atom = 0; atom < atoms; ++atom) {
    EXPECT_EQ(sm100::describe_scales(start + atom * Interleaved::kAtomBytes),
              without_leading_offset(from(atom * cute::size<0>(from))));
    EXPECT_EQ(Triple(0, 4 * atom, 0), cell_at<std::uint8_t>(to(atom * kEach)));
  }
}

/// Follows each scale of a stage from shared memory, through its copy, to the step that reads it.
template <class Fragment, class Scale>
void expect_scales(auto layout) {
  constexpr std::uint32_t kStart = 3 * 512;
  constexpr int kInStep = cute::size<0, 1, 1>(decltype(layout){});
  constexpr int kBlocks = kInStep * cute::size<2>(decltype(layout){});
  const auto shared = cute::make_tensor(cute::make_smem_ptr<Scale>(&shared_memory[kStart]), layout);
  const auto fragment = cute::make_tensor<Fragment>(cute::shape(layout));
  expect_copies(shared, fragment, kStart, kBlocks / 4);
  for (int block = 0; block < kBlocks; ++block) {
    const auto k = make_coord(0, block % kInStep);
    const SharedDescriptor atom{sm100::describe_scales(kStart + block / 4 * Interleaved::kAtomBytes)};
    ASSERT_TRUE(atom.is_legal());
    for (int row = 0; row < 128; ++row) {
      const int byte = Interleaved::offset(row, block, kBlocks) % 16;
      ASSERT_EQ(atom.address_of(row % 32, byte), kStart + layout(make_coord(row, k), 0, block / kInStep));
      for (int quarter = 0; quarter < 4; ++quarter) {
        Triple expected =
            cell_at<Scale>(fragment.layout()(make_coord(make_coord(row, quarter), k), 0, block / kInStep));
        std::get<1>(expected) -= block / 4 * 4;
        ASSERT_EQ(triple(cell_of_copied(row % 32, byte, quarter)), expected);
        ASSERT_EQ(triple(cell_of_scale(row, block % 4, quarter)), expected);
      }
    }
  }
}

template <class Instruction>
void expect_scales_of_stage() {
  using Traits = cute::MMA_Traits<Instruction>;
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<Traits::SFVecSize>;
  using Scale = Traits::ValTypeSFA;
  const auto mma = cute::make_tiled_mma(Instruction{});
  const auto stage = cute::replace<2>(typename Traits::Shape_MNK{}, Int<128>{});
  expect_scales<typename Traits::FrgTypeSFA, Scale>(Config::deduce_smem_layoutSFA(mma, stage));
  expect_scales<typename Traits::FrgTypeSFB, Scale>(Config::deduce_smem_layoutSFB(mma, stage));
}

TEST(Cute, ScalesFromSharedMemoryToEachStep) {
  expect_scales_of_stage<cute::SM100_MMA_MXF4_SS<E2M1, E2M1, float, UE4M3, 128, 128, 16, kMajor, kMajor>>();
  expect_scales_of_stage<cute::SM100_MMA_MXF4_SS<E2M1, E2M1, float, UE8M0, 128, 64, 32, kMajor, kMajor>>();
  expect_scales_of_stage<cute::SM100_MMA_MXF8F6F4_SS<E4M3, E4M3, float, UE8M0, 128, 16, kMajor, kMajor>>();
}

TEST(Cute, SumsAndTheirLoads) {
  const auto sums = UMMA::tmem_frg_1sm<float>::make(make_shape(make_shape(Int<128>{}, Int<256>{}), Int<1>{}, Int<1>{}));
  for (int m = 0; m < 128; ++m) {
    for (int n = 0; n < 256; ++n) {
      ASSERT_EQ(triple(cell_of_sum(m, n)), cell_at<float>(sums.layout()(make_coord(m, n), 0, 0)));
    }
  }
  using Load = cute::Copy_Traits<cute::SM100_TMEM_LOAD_32dp32b16x>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int reg = 0; reg < 16; ++reg) {
      ASSERT_EQ(triple(cell_of_loaded(lane, reg)),
                cell_at<float>(Load::ValID{}(Load::DstLayout{}(lane, 32 * reg)) / 32));
    }
  }
}

// Global memory.

template <int Block>
void expect_interleaved(int rows, int blocks) {
  const auto layout =
      cutlass::detail::Sm1xxBlockScaledConfig<Block>::tile_atom_to_shape_SFA(make_shape(rows, 1, blocks * Block, 1));
  const ScaleExtent extent = scale_extent(ScaleLayout::interleaved, rows, blocks);
  ASSERT_EQ(extent.rows * extent.blocks, cute::cosize(layout));
  for (int row = 0; row < rows; ++row) {
    for (int block = 0; block < blocks; ++block) {
      ASSERT_EQ(Interleaved::offset(row, block, blocks), layout(row, block * Block, 0));
    }
  }
}

TEST(Cute, InterleavedScales) {
  for (const auto& [rows, blocks] : {std::pair{1, 1}, {128, 4}, {129, 5}, {384, 16}, {300, 23}}) {
    expect_interleaved<16>(rows, blocks);
    expect_interleaved<32>(rows, blocks);
  }
}

// The first three are what a kernel that is right on a B200 uses.
TEST(Cute, KnownWords) {
  using enum Element;
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf4nvf4, e2m1, e2m1, 128), 0x08200480);
  EXPECT_EQ(sm100::describe_codes(0x8420, 128), 0x4000404000000842);
  EXPECT_EQ(sm100::describe_scales(0x8200), 0x0000400800000820);
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf4nvf4, e2m1, e2m1, 256), 0x08400480);
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf4nvf4, e2m1, e2m1, 8), 0x08020480);
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf4, e2m1, e2m1, 128), 0x08A00480);
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf8f6f4, e4m3, e4m3, 128), 0x08A00000);
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf8f6f4, e4m3, e2m1, 128), 0x08A01400);
  EXPECT_EQ(sm100::describe_mma(MmaKind::mxf8f6f4, e3m2, e2m3, 128), 0x08A00E00);
  EXPECT_EQ(SharedDescriptor{0x4000404000000042}.address_of(9, 17), 2209);
  EXPECT_EQ(Interleaved::offset(70, 2, 4), 106);
  for (int quarter = 0; quarter < 4; ++quarter) {
    EXPECT_EQ(triple(cell_of_scale(70, 2, quarter)), Triple(std::array{6, 38, 70, 102}[quarter], 2, 2));
  }
}

}  // namespace
}  // namespace blockscale::model
