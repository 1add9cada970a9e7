/* Compiled as C. Each function returns the text of its first failed check, or NULL. */
#include <anybit.h>
#include <math.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) return #condition
#define RUN(call) CHECK((call) == ANYBIT_OK)

static anybit_tensor* matrix(int64_t rows, int64_t columns, const float* values) {
  const int64_t shape[2] = {rows, columns};
  anybit_tensor* tensor = NULL;
  anybit_tensor_new(&tensor, ANYBIT_F32, shape, 2, values);
  return tensor;
}

/* Frees the tensor. */
static bool holds(anybit_tensor* tensor, float first, float last, float tolerance) {
  const float* values = anybit_tensor_data(tensor);
  const bool close = anybit_tensor_dtype(tensor) == ANYBIT_F32 &&
                     fabsf(values[0] - first) <= tolerance &&
                     fabsf(values[anybit_tensor_size(tensor) - 1] - last) <= tolerance;
  anybit_tensor_free(tensor);
  return close;
}

const char* check_tensors_and_errors(void) {
  anybit_tensor* x = matrix(2, 2, (const float[]){-1, 2, 3, 4});
  anybit_tensor* y = NULL;
  CHECK(anybit_tensor_rank(x) == 2 && anybit_tensor_shape(x)[1] == 2);
  CHECK(anybit_add(&y, x, NULL) == ANYBIT_INVALID_ARGUMENT && y == NULL);
  CHECK(strcmp(anybit_last_error(), "add: b is missing, but must be given") == 0);
  CHECK(anybit_relu(NULL, x) == ANYBIT_INVALID_ARGUMENT);
  CHECK(anybit_cast(&y, x, 99) == ANYBIT_INVALID_ARGUMENT);
  RUN(anybit_relu(&y, x));
  CHECK(holds(y, 0, 4, 0));
  RUN(anybit_matmul(&y, x, x));
  CHECK(holds(y, 7, 22, 0));
  RUN(anybit_linear(&y, x, x, NULL));
  CHECK(holds(y, 5, 25, 0));
  RUN(anybit_softmax(&y, x, -1));
  CHECK(holds(y, 0.047426F, 0.731059F, 1e-6F));
  RUN(anybit_identity(&y, x));
  CHECK(holds(y, -1, 4, 0));
  RUN(anybit_mul(&y, x, x));
  CHECK(holds(y, 1, 16, 0));
  RUN(anybit_silu(&y, x));
  CHECK(holds(y, -0.268941F, 3.928055F, 1e-5F));
  RUN(anybit_gelu(&y, x, false));
  CHECK(holds(y, -0.158655F, 3.999873F, 1e-5F));
  anybit_tensor_free(x);
  return NULL;
}

const char* check_memory(void) {
  size_t bytes = 1;
  size_t limit = 0;
  anybit_tensor* x = matrix(512, 512, NULL);
  anybit_tensor* y = NULL;
  RUN(anybit_reset_peak_memory());
  CHECK(anybit_get_active_memory(&bytes) == ANYBIT_OK && bytes == 1 << 20);
  RUN(anybit_set_memory_limit(&limit, 1 << 20));
  CHECK(anybit_get_memory_limit(&bytes) == ANYBIT_OK && bytes == 1 << 20);
  CHECK(anybit_relu(&y, x) == ANYBIT_OUT_OF_MEMORY);
  RUN(anybit_set_memory_limit(&bytes, limit));
  anybit_tensor_free(x);
  CHECK(anybit_get_peak_memory(&bytes) == ANYBIT_OK && bytes == 1 << 20);
  CHECK(anybit_get_cache_memory(&bytes) == ANYBIT_OK && bytes >= 1 << 20);
  RUN(anybit_clear_cache());
  CHECK(anybit_get_cache_memory(&bytes) == ANYBIT_OK && bytes == 0);
  RUN(anybit_set_cache_limit(&limit, 7));
  CHECK(anybit_set_cache_limit(&bytes, limit) == ANYBIT_OK && bytes == 7);
  RUN(anybit_set_wired_limit(&limit, 9));
  CHECK(anybit_set_wired_limit(&bytes, limit) == ANYBIT_OK && bytes == 9);
  CHECK(anybit_set_wired_limit(NULL, 1) == ANYBIT_INVALID_ARGUMENT);
  return NULL;
}

const char* check_blockwise_formats(void) {
  anybit_tensor* x = matrix(2, 2, (const float[]){-2, 0, 2, 2});
  anybit_tensor *y = NULL, *code = NULL, *codes = NULL, *absmax = NULL;
  anybit_quantized_4bit weight;
  CHECK(anybit_quantize_4bit(&weight, x, ANYBIT_NF4, 100, false) == ANYBIT_INVALID_ARGUMENT);
  RUN(anybit_quantize_4bit(&weight, x, ANYBIT_NF4, 64, true));
  RUN(anybit_dequantize_4bit(&y, &weight));
  CHECK(holds(y, -2, 2, 0));
  RUN(anybit_matmul_4bit(&y, x, &weight, NULL, ANYBIT_EXACT));
  CHECK(holds(y, 4, 8, 0));
  RUN(anybit_matmul_4bit_backward(&y, x, &weight));
  CHECK(holds(y, 4, 4, 0));
  anybit_quantized_4bit_free(&weight);

  RUN(anybit_linear_codebook(&code, true, 8, true));
  RUN(anybit_quantize_blockwise(&codes, &absmax, x, code, 64));
  RUN(anybit_dequantize_blockwise(&y, codes, absmax, code, 64, ANYBIT_F32));
  CHECK(holds(y, -2, 2, 0));
  anybit_tensor_free(absmax);
  anybit_tensor_free(codes);
  anybit_tensor_free(code);
  anybit_tensor_free(x);
  return NULL;
}

const char* check_int8(void) {
  anybit_tensor* x = matrix(2, 2, (const float[]){1, 127, -1, 0});
  anybit_tensor* y = NULL;
  anybit_quantized_int8 a;
  anybit_quantized_int8 b;
  RUN(anybit_int8_vectorwise_quant(&a, x, 6));
  RUN(anybit_int8_vectorwise_quant(&b, x, 0));
  CHECK(anybit_tensor_size(a.outlier_columns) == 1 && anybit_tensor_size(b.outlier_columns) == 0);
  RUN(anybit_int8_scaled_matmul(&y, &a, &b, NULL, ANYBIT_F32));
  CHECK(holds(y, 1, 1, 1e-6F));
  RUN(anybit_int8_mixed_matmul(&y, x, &a, &b, NULL));
  CHECK(holds(y, 16130, 1, 1e-2F));
  RUN(anybit_matmul_8bit(&y, x, &b, NULL, ANYBIT_EXACT));
  CHECK(holds(y, 16130, 1, 1e-2F));
  anybit_quantized_int8_free(&a);
  anybit_quantized_int8_free(&b);
  anybit_tensor_free(x);
  return NULL;
}

const char* check_scatter_and_plugins(void) {
  const int64_t two = 2;
  const float numbers[2] = {3, 3};
  const int32_t places[2] = {1, 0};
  anybit_tensor* x = NULL;
  anybit_tensor* index = NULL;
  anybit_tensor* y = NULL;
  RUN(anybit_tensor_new(&x, ANYBIT_F32, &two, 1, numbers));
  RUN(anybit_tensor_new(&index, ANYBIT_I32, &two, 1, places));
  RUN(anybit_scatter_reduce(&y, x, index, x, ANYBIT_REDUCE_SUM));
  CHECK(holds(y, 6, 6, 0));
  CHECK(anybit_scatter_reduce(&y, x, index, x, ANYBIT_REDUCE_XOR) == ANYBIT_INVALID_ARGUMENT);
  CHECK(anybit_load_plugin("no such plug-in.so") == ANYBIT_ERROR);
  anybit_tensor_free(x);
  anybit_tensor_free(index);
  return NULL;
}

static bool keep_three(int32_t token, void* user) {
  int32_t* kept = user;
  kept[++kept[0]] = token;
  return kept[0] < 3;
}

/* `kept` gets a count, and then the tokens that follow 7, 8, 11. */
const char* check_model(const char* folder, const char* file, int32_t kept[4]) {
  const int32_t prompt[3] = {7, 8, 11};
  anybit_model* model = NULL;
  anybit_session* session = NULL;
  anybit_tensor* logits = NULL;
  int64_t vocab = 0;
  int reason = -1;
  int32_t again[4] = {0};
  CHECK(anybit_model_load(&model, "no such folder", NULL) == ANYBIT_FILE_ERROR);
  CHECK(anybit_model_load(&model, folder, &(anybit_model_options){.adapter = folder}) ==
        ANYBIT_FILE_ERROR);
  CHECK(anybit_model_load(&model, folder, &(anybit_model_options){.quant = "nf5"}) ==
        ANYBIT_INVALID_ARGUMENT);
  RUN(anybit_model_load(&model, folder, &(anybit_model_options){"NF4", "fast", NULL, "cpu"}));
  RUN(anybit_model_vocab_size(&vocab, model));
  RUN(anybit_session_new(&session, model));
  RUN(anybit_session_save(session, file));
  anybit_session_free(session);
  RUN(anybit_session_resume(&session, model, file));
  anybit_model_free(model);
  CHECK(anybit_session_feed(&logits, session, NULL, 0) == ANYBIT_INVALID_ARGUMENT);
  RUN(anybit_session_feed(&logits, session, prompt, 2));
  CHECK(anybit_tensor_size(logits) == vocab);
  RUN(anybit_generate(&reason, session, prompt, 3, NULL, keep_three, kept));
  CHECK(reason == ANYBIT_STOP_ON_TOKEN);
  RUN(anybit_generate(&reason, session, prompt, 3,
                      &(anybit_generate_options){.end_tokens = kept + 1, .end_token_count = 1},
                      keep_three, again));
  CHECK(reason == ANYBIT_STOP_END_TOKEN && again[0] == 0);
  RUN(anybit_generate(&reason, session, prompt, 3, &(anybit_generate_options){.max_tokens = 2},
                      keep_three, again));
  CHECK(reason == ANYBIT_STOP_MAX_TOKENS && again[0] == 2 && again[2] == kept[2]);
  anybit_tensor_free(logits);
  anybit_session_free(session);
  return NULL;
}

static void only_odd(const int32_t* answer, size_t count, uint32_t* allowed, void* user) {
  (void)answer, (void)count, (void)user;
  for (int word = 0; word < 4; ++word) allowed[word] &= 0xAAAAAAAAU;
}

/* Keeps the count of the first request's tokens, those tokens, and the second's stop reason. */
static void keep_update(const anybit_update* update, void* user) {
  int32_t* kept = user;
  if (update->id == 2) kept[4] = update->stop_reason;
  for (size_t i = 0; update->id == 1 && i < update->token_count; ++i) {
    if (update->tokens[i].logprob <= update->tokens[i].alternatives[0].logprob)
      kept[++kept[0]] = update->tokens[i].token;
  }
}

const char* check_engine(const char* folder, int32_t* kept) {
  anybit_model* model = NULL;
  anybit_engine* engine = NULL;
  uint64_t id = 0;
  anybit_request request = {.prompt = (const int32_t[]){7, 8, 11},
                            .prompt_count = 3,
                            .generate = {.max_tokens = 3},
                            .logprobs = true,
                            .alternatives = 1,
                            .filter = only_odd};
  RUN(anybit_model_load_with_adapters(&model, folder, NULL, NULL, 0));
  RUN(anybit_engine_new(&engine, model, NULL));
  anybit_model_free(model);
  RUN(anybit_engine_submit(&id, engine, &request));
  RUN(anybit_engine_submit(&id, engine, &request));
  RUN(anybit_engine_cancel(engine, id));
  request.adapter = "missing";
  CHECK(anybit_engine_submit(&id, engine, &request) == ANYBIT_INVALID_ARGUMENT);
  for (bool idle = false; !idle;) {
    RUN(anybit_engine_step(engine, keep_update, kept));
    RUN(anybit_engine_idle(&idle, engine));
  }
  anybit_engine_free(engine);
  return NULL;
}
