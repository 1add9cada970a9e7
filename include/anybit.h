/* anybit's C API. docs/ops.md has each op's contract.
 *
 * A function that can fail returns a status, and writes its results through its first arguments
 * only if it succeeds. The caller frees every tensor that it gets. An optional tensor may be NULL.
 * Everything is thread-safe, except that a session is for one thread at a time. A struct may gain
 * fields at its end, for which zero means the same as before, so start one from {0}. */
#ifndef ANYBIT_H
#define ANYBIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)
/* NOLINTBEGIN(readability-identifier-naming, performance-enum-size) */

enum anybit_status {
  ANYBIT_OK = 0,
  ANYBIT_INVALID_ARGUMENT = 1,
  ANYBIT_UNSUPPORTED = 2,
  ANYBIT_OUT_OF_MEMORY = 3,
  ANYBIT_FILE_ERROR = 4,
  ANYBIT_FORMAT_ERROR = 5,
  ANYBIT_ERROR = 6
};

/* The message of this thread's last failure, valid until its next one. */
const char* anybit_last_error(void);
const char* anybit_version(void);

/* ---- Memory, threads and plug-ins. Sizes are in bytes; a setter gives the previous value. ---- */

int anybit_get_active_memory(size_t* res);
int anybit_get_cache_memory(size_t* res);
int anybit_get_peak_memory(size_t* res);
int anybit_reset_peak_memory(void);
int anybit_clear_cache(void);
int anybit_get_memory_limit(size_t* res);
int anybit_set_memory_limit(size_t* res, size_t limit);
int anybit_set_cache_limit(size_t* res, size_t limit);
int anybit_set_wired_limit(size_t* res, size_t limit);
int anybit_get_num_threads(int* res);
int anybit_set_num_threads(int threads); /* 0 restores the default. */

/* Adds the backend in a shared library; see anybit/plugin.h. Ops and models use it from then on if
 * it has the best accelerator, or if ANYBIT_TENSOR_BACKEND names it. */
int anybit_load_plugin(const char* file);

/* ---- Tensors: dense and row-major. ---- */

enum anybit_dtype {
  ANYBIT_F32,
  ANYBIT_F16,
  ANYBIT_BF16,
  ANYBIT_I8,
  ANYBIT_U8,
  ANYBIT_I32,
  ANYBIT_I64
};
enum anybit_precision { ANYBIT_EXACT, ANYBIT_FAST, ANYBIT_FASTEST };
#define ANYBIT_MAX_RANK 8

typedef struct anybit_tensor anybit_tensor;

/* A copy of `data`, or zeros if that is NULL. */
int anybit_tensor_new(anybit_tensor** res, int dtype, const int64_t* shape, size_t rank,
                      const void* data);
/* A view of `data`, which must outlive it. */
int anybit_tensor_borrow(anybit_tensor** res, int dtype, const int64_t* shape, size_t rank,
                         void* data);
void anybit_tensor_free(anybit_tensor* tensor);

/* For NULL, these give -1, 0 or NULL. The pointers are valid while the tensor is. */
int anybit_tensor_dtype(const anybit_tensor* tensor);
size_t anybit_tensor_rank(const anybit_tensor* tensor);
const int64_t* anybit_tensor_shape(const anybit_tensor* tensor);
int64_t anybit_tensor_size(const anybit_tensor* tensor);
void* anybit_tensor_data(const anybit_tensor* tensor);

/* ---- Basic and transformer ops. ---- */

int anybit_identity(anybit_tensor** res, const anybit_tensor* x);
int anybit_cast(anybit_tensor** res, const anybit_tensor* x, int dtype);
int anybit_relu(anybit_tensor** res, const anybit_tensor* x);
int anybit_silu(anybit_tensor** res, const anybit_tensor* x);
int anybit_gelu(anybit_tensor** res, const anybit_tensor* x, bool tanh_approximation);
int anybit_add(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b);
int anybit_mul(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b);
int anybit_softmax(anybit_tensor** res, const anybit_tensor* x, int64_t dim);
int anybit_rms_norm(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* weight,
                    float eps);
int anybit_layer_norm(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* weight,
                      const anybit_tensor* bias, float eps);
int anybit_matmul(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b);
int anybit_linear(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* weight,
                  const anybit_tensor* bias);
int anybit_transpose(anybit_tensor** res, const anybit_tensor* x);
int anybit_embedding(anybit_tensor** res, const anybit_tensor* table, const anybit_tensor* ids,
                     int dtype);
enum anybit_reduction {
  ANYBIT_REDUCE_SUM,
  ANYBIT_REDUCE_MIN,
  ANYBIT_REDUCE_MAX,
  ANYBIT_REDUCE_AND,
  ANYBIT_REDUCE_OR,
  ANYBIT_REDUCE_XOR
};
int anybit_scatter_reduce(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* index,
                          const anybit_tensor* values, int reduction);
int anybit_rope_table(anybit_tensor** res, const anybit_tensor* positions,
                      const anybit_tensor* frequencies);
int anybit_rope(anybit_tensor** res, const anybit_tensor* x, const anybit_tensor* table);
/* A scale of 0 means 1 / sqrt(head size), and a window of 0 means none. */
int anybit_attention(anybit_tensor** res, const anybit_tensor* q, const anybit_tensor* k,
                     const anybit_tensor* v, anybit_tensor* key_cache, anybit_tensor* value_cache,
                     int32_t start, float scale, int64_t window);

/* ---- Blockwise 8-bit. ---- */

int anybit_dynamic_codebook(anybit_tensor** res, bool is_signed, int max_exponent_bits,
                            int total_bits);
int anybit_linear_codebook(anybit_tensor** res, bool is_signed, int total_bits, bool add_zero);
int anybit_fp8_codebook(anybit_tensor** res, bool is_signed, int exponent_bits, int precision_bits);
int anybit_quantize_blockwise(anybit_tensor** codes, anybit_tensor** absmax, const anybit_tensor* x,
                              const anybit_tensor* code, int64_t blocksize);
int anybit_dequantize_blockwise(anybit_tensor** res, const anybit_tensor* codes,
                                const anybit_tensor* absmax, const anybit_tensor* code,
                                int64_t blocksize, int dtype);

/* ---- NF4 and FP4. ---- */

enum anybit_quant4 { ANYBIT_NF4, ANYBIT_FP4 };

/* From anybit_quantize_4bit, or filled in from stored tensors. */
typedef struct anybit_quantized_4bit {
  anybit_tensor* packed;
  anybit_tensor* absmax;
  anybit_tensor* nested_absmax; /* These three are NULL without double quantization. */
  anybit_tensor* nested_code;
  anybit_tensor* nested_offset;
  int64_t shape[ANYBIT_MAX_RANK];
  size_t rank;
  int64_t blocksize;
  int dtype;
  int type;
} anybit_quantized_4bit;

int anybit_quantize_4bit(anybit_quantized_4bit* res, const anybit_tensor* x, int type,
                         int64_t blocksize, bool double_quant);
/* Frees its tensors. */
void anybit_quantized_4bit_free(anybit_quantized_4bit* weight);
int anybit_dequantize_4bit(anybit_tensor** res, const anybit_quantized_4bit* weight);
int anybit_matmul_4bit(anybit_tensor** res, const anybit_tensor* x,
                       const anybit_quantized_4bit* weight, const anybit_tensor* bias,
                       int precision);
int anybit_matmul_4bit_backward(anybit_tensor** res, const anybit_tensor* grad,
                                const anybit_quantized_4bit* weight);

/* ---- LLM.int8. ---- */

typedef struct anybit_quantized_int8 {
  anybit_tensor* codes;
  anybit_tensor* absmax;
  anybit_tensor* outlier_columns;
} anybit_quantized_int8;

int anybit_int8_vectorwise_quant(anybit_quantized_int8* res, const anybit_tensor* x,
                                 float threshold);
int anybit_int8_double_quant(anybit_quantized_int8* rows, anybit_tensor** column_codes,
                             anybit_tensor** column_absmax, const anybit_tensor* x,
                             float threshold);
/* Frees its tensors. */
void anybit_quantized_int8_free(anybit_quantized_int8* x);
int anybit_int8_vectorwise_dequant(anybit_tensor** res, const anybit_quantized_int8* x, int dtype);
int anybit_int8_matmul(anybit_tensor** res, const anybit_tensor* a, const anybit_tensor* b);
int anybit_int8_mm_dequant(anybit_tensor** res, const anybit_tensor* products,
                           const anybit_tensor* a_absmax, const anybit_tensor* b_absmax,
                           const anybit_tensor* bias, int dtype);
int anybit_int8_scaled_matmul(anybit_tensor** res, const anybit_quantized_int8* a,
                              const anybit_quantized_int8* b, const anybit_tensor* bias, int dtype);
int anybit_int8_mixed_matmul(anybit_tensor** res, const anybit_tensor* x,
                             const anybit_quantized_int8* a, const anybit_quantized_int8* b,
                             const anybit_tensor* bias);
int anybit_matmul_8bit(anybit_tensor** res, const anybit_tensor* x,
                       const anybit_quantized_int8* weight, const anybit_tensor* bias,
                       int precision);
int anybit_matmul_8bit_backward(anybit_tensor** res, const anybit_tensor* grad,
                                const anybit_quantized_int8* weight);

/* ---- Optimizers. ---- */

enum anybit_optimizer {
  ANYBIT_ADAM,
  ANYBIT_ADEMAMIX,
  ANYBIT_MOMENTUM,
  ANYBIT_LION,
  ANYBIT_RMSPROP,
  ANYBIT_ADAGRAD,
  ANYBIT_LAMB,
  ANYBIT_LARS
};

typedef struct anybit_step_options {
  int optimizer;
  int64_t step; /* Counts from 1. */
  double lr, beta1, beta2, beta3, alpha, eps, weight_decay, gnorm_scale, max_unorm;
  bool skip_zeros;
} anybit_step_options;

typedef struct anybit_optimizer_state {
  anybit_tensor *state1, *state2, *absmax1, *absmax2, *code1, *code2;
} anybit_optimizer_state;

anybit_step_options anybit_default_step_options(int optimizer);
/* `bits` is 32 or 8. */
int anybit_optimizer_state_new(anybit_optimizer_state* res, int optimizer,
                               const anybit_tensor* param, int bits);
/* Frees its tensors. */
void anybit_optimizer_state_free(anybit_optimizer_state* state);
/* Updates `param` and `state` in place. `update_norm` may be NULL. */
int anybit_optimizer_step(float* update_norm, const anybit_step_options* options,
                          const anybit_tensor* grad, anybit_tensor* param,
                          anybit_optimizer_state* state);

/* ---- Language models, on token ids. ---- */

typedef struct anybit_model anybit_model;
typedef struct anybit_session anybit_session;

/* NULL, for a field or for them all, means the default. */
typedef struct anybit_model_options {
  const char* quant; /* "auto" by default; "int8", "int5", "nf4", "fp4" or "none". */
  const char*
      precision; /* "exact", "fast" or "fastest". By default "fast", but "fastest" for GGUF. */
  const char* adapter; /* The folder of a LoRA adapter. */
  const char* backend; /* The one to start from. */
} anybit_model_options;

/* A LoRA adapter that an engine's requests can ask for. */
typedef struct anybit_named_adapter {
  const char* name;
  const char* folder;
} anybit_named_adapter;

/* `folder` may also be a GGUF file. */
int anybit_model_load(anybit_model** res, const char* folder, const anybit_model_options* options);
int anybit_model_load_with_adapters(anybit_model** res, const char* folder,
                                    const anybit_model_options* options,
                                    const anybit_named_adapter* adapters, size_t count);
/* Its sessions and engines stay usable. */
void anybit_model_free(anybit_model* model);
int anybit_model_vocab_size(int64_t* res, const anybit_model* model);
int anybit_model_context_length(int64_t* res, const anybit_model* model);

int anybit_session_new(anybit_session** res, const anybit_model* model);
void anybit_session_free(anybit_session* session);
/* Appends tokens, and gives the logits after the last. */
int anybit_session_feed(anybit_tensor** logits, anybit_session* session, const int32_t* tokens,
                        size_t count);
/* Forgets all but the first `length` tokens. */
int anybit_session_rewind(anybit_session* session, size_t length);
int anybit_session_save(const anybit_session* session, const char* file);
/* The file must be of the same weights and adapter. */
int anybit_session_resume(anybit_session** res, const anybit_model* model, const char* file);

/* Zero, for a field or for them all, means the default. */
typedef struct anybit_generate_options {
  int64_t max_tokens; /* 256 by default. */
  float temperature;  /* Greedy by default. */
  float top_p;        /* These two keep all by default. */
  int64_t top_k;
  uint64_t seed;
  const int32_t* end_tokens; /* The model's own by default. */
  size_t end_token_count;
} anybit_generate_options;

enum anybit_stop_reason {
  ANYBIT_STOP_ON_TOKEN, /* The callback said so. */
  ANYBIT_STOP_END_TOKEN,
  ANYBIT_STOP_MAX_TOKENS,
  ANYBIT_STOP_CONTEXT_FULL,
  ANYBIT_STOP_CANCELLED,
  ANYBIT_STOP_ERROR
};

/* Continues `prompt`, reusing what the session holds of it. `on_token` gets each new token, and
 * returns whether to go on. `stop_reason` may be NULL. */
int anybit_generate(int* stop_reason, anybit_session* session, const int32_t* prompt, size_t count,
                    const anybit_generate_options* options,
                    bool (*on_token)(int32_t token, void* user), void* user);

/* An engine continues many prompts at once, and each gets the answer that it would get alone.
 * anybit/llm/engine.hpp and request.hpp explain the fields. One thread at a time may step it; any
 * may call the rest, also meanwhile. */
typedef struct anybit_engine anybit_engine;

/* Zero, for a field or for them all, means the default. */
typedef struct anybit_engine_options {
  int64_t parallel;
  size_t memory;
  int64_t prompt_piece;
  const char* cache_folder; /* Of a prefix cache on disk; none by default. */
  bool no_ngrams;           /* Neither n-grams nor the model's drafting head guess. */
  const anybit_model* draft;
} anybit_engine_options;

/* The same holds here. */
typedef struct anybit_request {
  const int32_t* prompt;
  size_t prompt_count;
  anybit_generate_options generate;
  bool only_prompt; /* Generates nothing. */
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  const int32_t* biased_tokens;
  const float* biases;
  size_t bias_count;
  bool logprobs;
  int alternatives;
  bool score_prompt;
  const char* adapter;
  /* Clears bit i % 32 of allowed[i / 32] if token i may not follow the answer. */
  void (*filter)(const int32_t* answer, size_t count, uint32_t* allowed, void* user);
  void* user;
} anybit_request;

typedef struct anybit_alternative {
  int32_t token;
  double logprob;
} anybit_alternative;

typedef struct anybit_scored_token {
  int32_t token;
  double logprob;
  const anybit_alternative* alternatives;
  size_t alternative_count;
} anybit_scored_token;

typedef struct anybit_update {
  uint64_t id;
  const anybit_scored_token* prompt;
  size_t prompt_count;
  const anybit_scored_token* tokens;
  size_t token_count;
  int64_t reused_prefix_len;
  int stop_reason;   /* 0 until the last update. */
  const char* error; /* With ANYBIT_STOP_ERROR. */
} anybit_update;

int anybit_engine_new(anybit_engine** res, const anybit_model* model,
                      const anybit_engine_options* options);
void anybit_engine_free(anybit_engine* engine);
int anybit_engine_submit(uint64_t* id, anybit_engine* engine, const anybit_request* request);
int anybit_engine_cancel(anybit_engine* engine, uint64_t id);
/* Whether every request has had its last update. */
int anybit_engine_idle(bool* res, const anybit_engine* engine);
/* One pass through the model. An update is valid during the call that gets it. */
int anybit_engine_step(anybit_engine* engine,
                       void (*on_update)(const anybit_update* update, void* user), void* user);

/* NOLINTEND(readability-identifier-naming, performance-enum-size) */
#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* ANYBIT_H */
