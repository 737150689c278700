/* The C interface, from C. */
#include <stdio.h>
#include <string.h>

#include "blockscale/blockscale.h"

enum { M = 2, N = 3, K = 32 };

static int failures = 0;

static void expect(int holds, const char* what) {
  if (holds) return;
  printf("failed: %s (last error: %s)\n", what, bs_last_error());
  ++failures;
}

/* Float values by block FP8 with a scale for each row, with a bias and a row scale. */
static void test_gemm(void) {
  float x[M][K];
  uint8_t codes[N][K];
  for (int k = 0; k < K; ++k) {
    x[0][k] = x[1][k] = 0.5F;
    codes[0][k] = codes[1][k] = codes[2][k] = 0x38; /* 1 */
  }
  float scales[N] = {1, 2, 0.75F};
  float bias[N] = {0, 0, 3};
  uint16_t row_scale[M] = {0x3F80, 0x4000}; /* 1 and 2 */
  float c[M][N] = {{0}};
  const bs_dense a = {BS_FLOAT32, {M, K, 1}, {x, K, 0}};
  const bs_group product = {
      .dense_a = &a,
      .b = {BS_FP8_BLOCK, BS_PLAIN, {N, K, 1}, {codes, K, 0}, {scales, sizeof(float), 0}, .storage.block_rows = 1},
      .out = {BS_FLOAT32, {M, N, 1}, {c, N, 0}},
      .bias = {BS_FLOAT32, {bias, 1, 0}},
      .row_scale = {BS_BFLOAT16, {row_scale, 1, 0}}};
  bs_gemm_options options = {.batch_invariant = 1};
  size_t bytes = 1;
  expect(bs_gemm_workspace(&product, NULL, &options, &bytes) == BS_OK && bytes == 0, "gemm's workspace");
  expect(bs_gemm(&product, NULL, &options) == BS_OK && c[0][1] == 32 && c[1][2] == 30, "gemm");
  expect(bs_gemm(NULL, NULL, NULL) == BS_INVALID_ARGUMENT, "a null product is refused");
  options.expected_m = -1;
  expect(bs_gemm(&product, NULL, &options) == BS_INVALID_ARGUMENT, "expected_m is checked");
  options = (bs_gemm_options){.tile.tokens = -1};
  expect(bs_gemm(&product, NULL, &options) == BS_INVALID_ARGUMENT, "the tile is checked");
}

/* Rows in two spans, turned by a quarter, quantized, and multiplied by ones into NVFP4. */
static void test_fusions(void) {
  enum { ROWS = 16, SPAN = K / 2 };
  float x[2][M][SPAN];
  uint8_t ones[ROWS][K];
  for (int i = 0; i < ROWS * K; ++i) ones[i / K][i % K] = 0x38;
  float cache[SPAN];
  for (int k = 0; k < SPAN; ++k) {
    x[0][0][k] = x[0][1][k] = 3;
    x[1][0][k] = x[1][1][k] = k % 2 == 0 ? 1 : 4;
    cache[k] = k < SPAN / 2 ? 0 : 1;
  }
  const int64_t positions[M] = {0, 1};
  const bs_inverse_rope rope = {{positions, 1, 1}, {BS_FLOAT32, {1, SPAN, 1}, {cache, SPAN, 0}}, K};
  const bs_dense a = {BS_FLOAT32, {M, K, 1}, {x, SPAN, 0}};
  const bs_quantization quantize_a = {.format = BS_MXFP8};
  uint8_t codes[M][ROWS / 2];
  uint8_t scales[M];
  float global_scale = 0;
  const bs_quantized_result result = {.out = {BS_NVFP4,
                                              BS_PLAIN,
                                              {M, ROWS, 1},
                                              {codes, ROWS / 2, 0},
                                              {scales, 1, 0},
                                              .global_scale.array.data = &global_scale},
                                      .inverse = 1,
                                      .given = {.value = 0.25F, .has_value = 1}};
  const bs_group product = {.dense_a = &a,
                            .b = {BS_FP8, BS_PLAIN, {ROWS, K, 1}, .codes = {ones, K, 0}},
                            .input = {SPAN, (int64_t)M * SPAN, &rope},
                            .quantize_a = &quantize_a,
                            .quantized_out = &result};
  char workspace[1024];
  bs_context context = {.device = BS_CPU, .workspace = workspace};
  expect(bs_gemm(&product, &context, NULL) == BS_INVALID_ARGUMENT, "staging needs a workspace");
  expect(bs_gemm_workspace(&product, &context, NULL, &context.workspace_bytes) == BS_OK, "its size");
  expect(context.workspace_bytes <= sizeof workspace && bs_gemm(&product, &context, NULL) == BS_OK,
         "the fused product");
  /* 16 * 3 + 8 * (4 - 1) is 6 * 3 * 4. The second position is outside the cache. */
  expect(codes[0][7] == 0x77 && scales[0] == 0x44 && global_scale == 4 && scales[1] == 0x7F, "its bits");
}

static void test_sizes(void) {
  const bs_shape shape = {N, K, 1};
  const bs_storage unpacked = {.codes = BS_CODES_BYTES};
  const bs_storage by_row = {.block_rows = 1};
  int64_t size = 0;
  expect(bs_code_bytes(BS_MXFP6_E2M3, shape, NULL, &size) == BS_OK && size == 72, "packed FP6");
  expect(bs_code_bytes(BS_MXFP6_E3M2, shape, &unpacked, &size) == BS_OK && size == 96, "unpacked FP6");
  expect(bs_code_bytes(BS_MXFP4, shape, &unpacked, &size) == BS_INVALID_ARGUMENT, "unpacked FP4 is refused");
  expect(bs_scale_bytes(BS_FP8_BLOCK, BS_PLAIN, shape, &size) == BS_OK && size == 4, "one block of 128 rows");
  expect(bs_stored_scale_bytes(BS_FP8_BLOCK, BS_PLAIN, shape, &by_row, &size) == BS_OK && size == 12, "one a row");
}

/* Two experts whose weights are all 1 and all 2. */
static void test_experts(void) {
  uint8_t codes[2][2 * K][K];
  float x[M][K];
  float y[M][K] = {{0}};
  for (int k = 0; k < K; ++k) {
    x[0][k] = x[1][k] = 1;
    for (int row = 0; row < 2 * K; ++row) {
      codes[0][row][k] = 0x38;
      codes[1][row][k] = 0x40;
    }
  }
  const bs_dense tokens = {BS_FLOAT32, {M, K, 1}, {x, K, 0}};
  const bs_dense out = {BS_FLOAT32, {M, K, 1}, {y, K, 0}};
  const bs_quantized square = {BS_FP8, BS_PLAIN, {K, K, 2}, .codes = {codes, K, sizeof codes[0]}};
  const bs_group product = {.b = square, .out = out, .dense_a = &tokens};
  const int32_t ends[2] = {0, 1};
  const bs_routing routing = {.offsets = ends};
  size_t bytes = 1;
  expect(bs_moe_gemm_workspace(&product, routing, NULL, NULL, &bytes) == BS_OK && bytes == 0,
         "no workspace for experts");
  expect(bs_moe_gemm(&product, routing, NULL, NULL) == BS_OK && y[0][5] == 2 * K && y[1][5] == 0,
         "the experts' product");

  const int64_t ids[M] = {-1, 1};
  float weights[M] = {1, 0.5F};
  bs_moe_layer layer = {tokens, square,     square,     {ids, 1, 1}, {BS_FLOAT32, {M, 1, 1}, {weights, 1, 0}},
                        out,    BS_GPT_OSS, .limit = 20};
  layer.gate_up.shape.rows *= 2;
  char workspace[4096];
  const bs_context context = {BS_CPU, NULL, workspace, sizeof workspace};
  expect(bs_moe_workspace(&layer, NULL, NULL, &bytes) == BS_OK && bytes > 0, "the layer's workspace");
  expect(bs_moe(&layer, &context, NULL) == BS_OK && y[0][5] == 0 && y[1][5] == 20 * 21 * K, "the layer");
  expect(bs_moe(NULL, &context, NULL) == BS_INVALID_ARGUMENT, "a null layer is refused");
}

int main(void) {
  test_gemm();
  test_fusions();
  test_experts();
  test_sizes();

  float x[N][K];
  for (int row = 0; row < N; ++row) {
    for (int k = 0; k < K; ++k) x[row][k] = 6.0F * (float)(row + 1);
  }
  uint8_t codes[N][K / 2];
  uint8_t scales[N][K / 16];
  float global_scale = 0;
  const bs_dense dense = {BS_FLOAT32, {N, K, 1}, {x, K, 0}};
  const bs_quantized b = {
      BS_NVFP4, BS_PLAIN, {N, K, 1}, {codes, K / 2, 0}, {scales, K / 16, 0}, .global_scale.array.data = &global_scale};
  const bs_quantize_options given = {.global_scale = BS_SCALE_INVERSE, .given = {.value = 2, .has_value = 1}};
  expect(bs_init(BS_CPU) == BS_OK, "init");
  expect(bs_quantize(&dense, &b, NULL, &given) == BS_OK, "quantize");
  expect(global_scale == 0.5F && codes[2][15] == 0x77 && scales[0][1] == 0x40, "the quantized bits");

  float back[N][K];
  const bs_dense restored = {BS_FLOAT32, {N, K, 1}, {back, K, 0}};
  expect(bs_dequantize(&b, &restored, NULL) == BS_OK && back[2][K - 1] == 18, "dequantize");

  float c[M][N] = {{0}};
  bs_group group = {b, b, {BS_FLOAT32, {M, N, 1}, {c, N, 0}}, .alpha = {.value = 0.25F, .has_value = 1}};
  group.a.shape.rows = M;
  size_t bytes = 1;
  expect(bs_grouped_gemm_workspace(&group, 1, NULL, NULL, &bytes) == BS_OK && bytes == 0, "no workspace on the CPU");
  expect(bs_grouped_gemm(&group, 1, NULL, NULL) == BS_OK && c[1][2] == 0.25F * 12 * 18 * K, "the product");

  group.b.shape.cols = K / 2;
  expect(bs_grouped_gemm(&group, 1, NULL, NULL) == BS_INVALID_ARGUMENT, "a wrong K is refused");
  expect(strcmp(bs_last_error(), "b[0] has K = 16; expected 32, as in a[0]") == 0, "its message");
  expect(bs_grouped_gemm(NULL, 1, NULL, NULL) == BS_INVALID_ARGUMENT, "null groups are refused");
  expect(bs_quantize(&dense, &b, NULL, NULL) == BS_INVALID_ARGUMENT, "a missing workspace is refused");
  expect(bs_quantize_workspace(dense.shape, NULL, &bytes) == BS_OK && bytes == sizeof(float), "its size");

  int64_t size = 0;
  expect(bs_scale_bytes(BS_NVFP4, BS_INTERLEAVED, dense.shape, &size) == BS_OK && size == 512, "one atom of scales");
  return failures;
}
