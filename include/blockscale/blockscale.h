/* The C interface. Each type and call mirrors the C++ one of the same name, whose header has the details. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "blockscale/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using): this header is C. */

/* After a failure, bs_last_error names the cause. An invalid argument is refused before anything is written. */
typedef enum { BS_OK, BS_INVALID_ARGUMENT, BS_RUNTIME_ERROR } bs_status;

enum { BS_NVFP4, BS_MXFP4, BS_MXFP6_E2M3, BS_MXFP6_E3M2, BS_MXFP8, BS_FP8, BS_FP8_BLOCK };
enum { BS_PLAIN, BS_INTERLEAVED };
enum { BS_CODES_PACKED, BS_CODES_BYTES, BS_CODES_PREPARED };
enum { BS_FLOAT32, BS_FLOAT16, BS_BFLOAT16 };
enum {
  BS_BACKEND_AUTO,
  BS_BACKEND_REFERENCE,
  BS_BACKEND_CPU,
  BS_BACKEND_SM90,
  BS_BACKEND_SM80,
  BS_BACKEND_SM100,
  BS_BACKEND_SM120
};
enum {
  BS_RULE_AUTO,
  BS_RULE_B12X,
  BS_RULE_TORCHAO,
  BS_RULE_MODELOPT,
  BS_RULE_CEIL,
  BS_RULE_FLOOR,
  BS_RULE_ROWS,
  BS_RULE_MOE,
  BS_RULE_GLOBAL,
  BS_RULE_POW2
};
enum { BS_SCALE_TENSOR, BS_SCALE_ROW, BS_SCALE_GIVEN, BS_SCALE_INVERSE };
enum { BS_SWIGLU, BS_GPT_OSS };
enum { BS_CPU = -1 };

/* Initialize structs with designators or zeros: later releases may add members, for which zero is the default. */

typedef struct {
  int64_t rows;
  int64_t cols;
  int64_t batches; /* 1 for a single matrix */
} bs_shape;

/* Strides count items: bytes for codes and for scales of any type, and otherwise elements. */
typedef struct {
  void* data;
  int64_t row_stride;
  int64_t batch_stride;
} bs_strided;

/* `array` if its data is not null; else `value` if has_value; else 1. */
typedef struct {
  bs_strided array;
  float value;
  int32_t has_value;
} bs_factor;

typedef struct {
  int32_t dtype;
  bs_shape shape;
  bs_strided elements;
} bs_dense;

/* One value for each row, or each column, of an output; none if the data is null. `values.row_stride` leads from one
 * value to the next: 1 if they are adjacent, while 0 shares the first among all. */
typedef struct {
  int32_t dtype;
  bs_strided values;
} bs_vector;

typedef struct {
  int32_t codes;      /* BS_CODES_... */
  int32_t block_rows; /* for BS_FP8_BLOCK: 1 or 128, which zero also means */
} bs_storage;

typedef struct {
  int32_t format;
  int32_t scale_layout;
  bs_shape shape;
  bs_strided codes;
  bs_strided scales;
  bs_factor global_scale; /* bs_quantize and bs_convert write its array */
  bs_storage storage;
} bs_quantized;

typedef struct {
  const void* data;
  int32_t is_int64; /* or else int32 */
  int64_t stride;   /* from one row's to the next: 1 for adjacent positions, top_k for ids */
} bs_indices;

typedef struct {
  bs_indices positions;
  bs_dense cache;
  int64_t head_dim;
} bs_inverse_rope;

typedef struct {
  int64_t span;
  int64_t span_stride;
  const bs_inverse_rope* rope; /* or null */
} bs_input_options;

typedef struct {
  int32_t format;
  int32_t rule;
  int32_t has_global_scale; /* if not, the format's default */
  int32_t global_scale;     /* BS_SCALE_... */
  bs_factor given;
  int32_t block_rows;
} bs_quantization;

typedef struct {
  bs_quantized out;
  int32_t rule;
  int32_t inverse; /* whether `given` multiplies the input, as with BS_SCALE_INVERSE */
  bs_factor given;
} bs_quantized_result;

typedef struct {
  bs_quantized a;
  bs_quantized b;
  bs_dense out;
  bs_factor alpha;
  const bs_dense* dense_a; /* if not null, it takes the place of `a`, which stays zero */
  bs_vector bias;
  bs_vector row_scale;
  bs_input_options input;
  const bs_quantization* quantize_a;        /* or null */
  const bs_quantized_result* quantized_out; /* if not null, it takes the place of `out`, which stays zero */
} bs_group;

typedef struct {
  int32_t device; /* BS_CPU, or a CUDA device */
  void* stream;
  void* workspace;
  size_t workspace_bytes;
} bs_context;

typedef struct {
  int32_t weight_rows;
  int32_t tokens;
} bs_tile_hint;

typedef struct {
  int32_t backend;
  bs_tile_hint tile;
  int64_t expected_m;
  int32_t batch_invariant;
} bs_gemm_options;

typedef struct {
  int32_t rule;
  int32_t global_scale;
  bs_factor given;
  const int32_t* counts;
  bs_input_options input;
} bs_quantize_options;

/* Exactly one is not null. */
typedef struct {
  const int32_t* offsets;
  const int32_t* counts;
} bs_routing;

typedef struct {
  bs_dense x;
  bs_quantized gate_up;
  bs_quantized down;
  bs_indices topk_ids;
  bs_dense topk_weights;
  bs_dense out;
  int32_t activation;
  float limit; /* zero for the activation's default */
  bs_vector gate_up_bias;
  bs_vector down_bias;
} bs_moe_layer;

/* NOLINTEND(modernize-use-using) */

/* A null context means the CPU, and null options the defaults. */

BLOCKSCALE_EXPORT bs_status bs_gemm(const bs_group* product, const bs_context* context, const bs_gemm_options* options);
BLOCKSCALE_EXPORT bs_status bs_gemm_workspace(const bs_group* product, const bs_context* context,
                                              const bs_gemm_options* options, size_t* bytes);

BLOCKSCALE_EXPORT bs_status bs_grouped_gemm(const bs_group* groups, size_t count, const bs_context* context,
                                            const bs_gemm_options* options);
BLOCKSCALE_EXPORT bs_status bs_grouped_gemm_workspace(const bs_group* groups, size_t count, const bs_context* context,
                                                      const bs_gemm_options* options, size_t* bytes);

BLOCKSCALE_EXPORT bs_status bs_moe_gemm(const bs_group* product, bs_routing routing, const bs_context* context,
                                        const bs_gemm_options* options);
BLOCKSCALE_EXPORT bs_status bs_moe_gemm_workspace(const bs_group* product, bs_routing routing,
                                                  const bs_context* context, const bs_gemm_options* options,
                                                  size_t* bytes);

BLOCKSCALE_EXPORT bs_status bs_moe(const bs_moe_layer* layer, const bs_context* context,
                                   const bs_gemm_options* options);
BLOCKSCALE_EXPORT bs_status bs_moe_workspace(const bs_moe_layer* layer, const bs_context* context,
                                             const bs_gemm_options* options, size_t* bytes);

BLOCKSCALE_EXPORT bs_status bs_quantize(const bs_dense* x, const bs_quantized* out, const bs_context* context,
                                        const bs_quantize_options* options);
BLOCKSCALE_EXPORT bs_status bs_quantize_workspace(bs_shape shape, const bs_quantize_options* options, size_t* bytes);
BLOCKSCALE_EXPORT bs_status bs_dequantize(const bs_quantized* q, const bs_dense* out, const bs_context* context);

BLOCKSCALE_EXPORT bs_status bs_convert(const bs_quantized* q, const bs_quantized* out, const bs_context* context);
BLOCKSCALE_EXPORT bs_status bs_convert_workspace(const bs_quantized* q, int32_t format, size_t* bytes);

/* Fills the buffer, and sets *prepared to a view of it. */
BLOCKSCALE_EXPORT bs_status bs_prepare(const bs_quantized* q, void* buffer, size_t buffer_bytes,
                                       const bs_context* context, bs_quantized* prepared);
BLOCKSCALE_EXPORT bs_status bs_prepared_bytes(const bs_quantized* q, const bs_context* context, size_t* bytes);

BLOCKSCALE_EXPORT bs_status bs_scale_bytes(int32_t format, int32_t scale_layout, bs_shape shape, int64_t* bytes);
/* The same, and the codes' size, for a given storage. Null means the default. */
BLOCKSCALE_EXPORT bs_status bs_stored_scale_bytes(int32_t format, int32_t scale_layout, bs_shape shape,
                                                  const bs_storage* storage, int64_t* bytes);
BLOCKSCALE_EXPORT bs_status bs_code_bytes(int32_t format, bs_shape shape, const bs_storage* storage, int64_t* bytes);

BLOCKSCALE_EXPORT bs_status bs_init(int32_t device);
BLOCKSCALE_EXPORT const char* bs_version(void);

/* This thread's latest failure. The text lasts until its next one. */
BLOCKSCALE_EXPORT const char* bs_last_error(void);

#ifdef __cplusplus
}
#endif
