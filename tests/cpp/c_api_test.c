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

int main(void) {
  float x[N][K];
  for (int row = 0; row < N; ++row) {
    for (int k = 0; k < K; ++k) x[row][k] = 6.0F * (float)(row + 1);
  }
  uint8_t codes[N][K / 2];
  uint8_t scales[N][K / 16];
  float global_scale = 0;
  const bs_dense dense = {BS_FLOAT32, {N, K, 1}, {x, K, 0}};
  const bs_quantized b = {
      BS_NVFP4, BS_PLAIN, {N, K, 1}, {codes, K / 2, 0}, {scales, K / 16, 0}, {.array = {.data = &global_scale}}};
  const bs_quantize_options given = {.global_scale = BS_SCALE_INVERSE, .given = {.value = 2, .has_value = 1}};
  expect(bs_init(BS_CPU) == BS_OK, "init");
  expect(bs_quantize(&dense, &b, NULL, &given) == BS_OK, "quantize");
  expect(global_scale == 0.5F && codes[2][15] == 0x77 && scales[0][1] == 0x40, "the quantized bits");

  float back[N][K];
  const bs_dense restored = {BS_FLOAT32, {N, K, 1}, {back, K, 0}};
  expect(bs_dequantize(&b, &restored, NULL) == BS_OK && back[2][K - 1] == 18, "dequantize");

  float c[M][N] = {{0}};
  bs_group group = {b, b, {BS_FLOAT32, {M, N, 1}, {c, N, 0}}, {.value = 0.25F, .has_value = 1}};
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
