/* The C interface between anybit and a backend in a shared library. It needs no other header of
 * anybit, and nothing to link with. docs/porting.md walks through an example.
 *
 * A plug-in exports one function, anybit_plugin_open, which gives a table of functions. Most of
 * them may be NULL: `supports` and `run` make a backend, and the CPU takes what it declines.
 *
 * Compatibility. ANYBIT_PLUGIN_ABI changes only if old plug-ins cannot work any more. Otherwise
 * fields are only appended, to the structs that begin with their `size`: anybit reads the part of
 * a table that lies within it, and a plug-in must do the same for fields that it was built with
 * and an older anybit may lack. The other structs never change. An op may gain an input at
 * its end, or an attribute. A plug-in is asked about a node that uses one only if it lists that in
 * `additions`, unless the attribute only allows something, as a `precision` does.
 *
 * Threads. Calls come from any thread, but one at a time. A plug-in is never unloaded.
 *
 * Errors. A function that returns int gives ANYBIT_PLUGIN_OK, or another status and a line of text
 * in `message`. It must not throw, abort or print. */
#ifndef ANYBIT_PLUGIN_H
#define ANYBIT_PLUGIN_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming, performance-enum-size, modernize-use-nullptr) */

#define ANYBIT_PLUGIN_ABI 1
#define ANYBIT_PLUGIN_MAX_RANK 8

enum anybit_plugin_status {
  ANYBIT_PLUGIN_OK = 0,
  ANYBIT_PLUGIN_ERROR = 1,
  ANYBIT_PLUGIN_INVALID_ARGUMENT = 2,
  ANYBIT_PLUGIN_OUT_OF_MEMORY = 3
};

typedef struct anybit_plugin_message {
  char text[1024]; /* Empty on entry. Ends with a zero byte. */
} anybit_plugin_message;

/* ---- Nodes ---- */

enum anybit_plugin_dtype {
  ANYBIT_PLUGIN_ABSENT = -1, /* An optional input that is left out. */
  ANYBIT_PLUGIN_F32 = 0,
  ANYBIT_PLUGIN_F16 = 1,
  ANYBIT_PLUGIN_BF16 = 2,
  ANYBIT_PLUGIN_I8 = 3,
  ANYBIT_PLUGIN_U8 = 4,
  ANYBIT_PLUGIN_I32 = 5,
  ANYBIT_PLUGIN_I64 = 6
};

/* Dense and row-major. The elements begin `offset` bytes into `buffer`, and are aligned to their
 * own size. For a plug-in without `allocate`, `buffer` is host memory and `offset` is 0. An empty
 * tensor may have no buffer. */
typedef struct anybit_plugin_tensor {
  void* buffer;
  size_t offset;
  int32_t dtype;
  int32_t rank;
  int64_t shape[ANYBIT_PLUGIN_MAX_RANK];
} anybit_plugin_tensor;

/* Only the fields that suit the attribute are set; the others are zero. */
typedef struct anybit_plugin_attribute {
  const char* name;
  int64_t integer;         /* A whole number, 0 or 1 for a flag, or a dtype. */
  double real;             /* A real number. */
  const char* text;        /* A choice, such as "nf4". */
  const int64_t* integers; /* A shape, of `count` dimensions. */
  const float* reals;      /* A `codebook`: `count` values, by code. */
  size_t count;
} anybit_plugin_attribute;

/* One op on certain tensors, already validated, indices included. docs/ops.md has each contract,
 * and `anybit check --list` each op's inputs and attributes. Valid during the call only. */
typedef struct anybit_plugin_node {
  size_t size;
  const char* op;
  const anybit_plugin_attribute* attributes; /* One that is optional and not set is left out. */
  size_t attribute_count;
  const anybit_plugin_tensor* inputs; /* All that the op has, in order. */
  size_t input_count;
  const anybit_plugin_tensor* outputs; /* They overlap no input, and start uninitialised. */
  size_t output_count;
  anybit_plugin_tensor scratch; /* u8, as large as `prepare` asked for, aligned to 64. */
  /* One for each input and each output; see anybit_plugin_input. An anybit whose `size` ends before
   * them has none. */
  const char* const* input_names;
  const char* const* output_names;
  /* u8, aligned to 64: what `pack` makes of the constant inputs. It may have no buffer. */
  anybit_plugin_tensor packed;
} anybit_plugin_node;

enum anybit_plugin_support {
  ANYBIT_PLUGIN_DECLINED = 0,
  ANYBIT_PLUGIN_SUPPORTED = 1,
  /* The plug-in takes the node, and anybit's reference kernel runs it. `anybit check` does not
   * count that as the plug-in's work. Only for plug-ins without `allocate`. */
  ANYBIT_PLUGIN_ON_REFERENCE = 2
};

/* What `prepare` gives. It starts as zeros. */
typedef struct anybit_plugin_kernel {
  size_t size;
  void* data; /* Given to `run` and `release_kernel`. */
  size_t scratch_bytes;
  /* Bit i: the plug-in made its own form of constant input i, and needs the original no more. */
  uint64_t absorbed;
} anybit_plugin_kernel;

/* Nodes that follow each other in a plan, with no copy to or from the host between them. For a
 * model that runs on the plug-in alone, that is all the work of one batch. */
typedef struct anybit_plugin_series {
  size_t size;
  /* Two series have the same key only if their nodes are the same in all but what their buffers
   * hold: the ops, attributes, shapes, buffers and offsets. */
  uint64_t key[2];
  size_t count;
  /* Gives node `index`, which is valid until the next call, and its kernel's `data`. It gives NULL
   * if anybit fails; `run_series` then returns any error. */
  const anybit_plugin_node* (*node_at)(void* host, size_t index, void** kernel);
  void* host;
} anybit_plugin_series;

/* ---- Tokens ---- */

/* One run of the op `next_token`. */
typedef struct anybit_plugin_tokens {
  size_t size;
  const int32_t* tokens; /* The whole prompt. */
  size_t count;
  const void* prefix_state; /* NULL, or a state that covers all but the remaining tokens. */
  int32_t remaining_tokens;

  /* The plug-in sets these. */
  const float* logits; /* Host memory that is valid until the next call. */
  size_t vocab_size;
  void* state; /* A new state that covers the prompt and never changes, or NULL. */
  int32_t reused_prefix_len;
} anybit_plugin_tokens;

/* ---- Memory ---- */

/* In bytes. anybit counts the buffers from `allocate` itself: this is what is held beyond them. */
typedef struct anybit_plugin_memory {
  size_t size;
  uint64_t active;
  uint64_t cached;
  uint64_t peak;
} anybit_plugin_memory;

/* A plug-in ignores the requests that it does not know. */
enum anybit_plugin_memory_request {
  ANYBIT_PLUGIN_CLEAR_CACHE = 0,
  ANYBIT_PLUGIN_RESET_PEAK = 1,
  ANYBIT_PLUGIN_SET_CACHE_LIMIT = 2,
  ANYBIT_PLUGIN_SET_WIRED_LIMIT = 3
};

/* ---- Notes ---- */

/* Numbers that anybit keeps on disk for a plug-in, such as which of its kernels is the fastest.
 * They are those of this `runtime`, this `driver` and this build. A key is one line of text. */
typedef struct anybit_plugin_notes {
  size_t size;
  void* host;
  int64_t (*recall)(void* host, const char* key); /* -1 if there is none. */
  void (*remember)(void* host, const char* key, int64_t value);
} anybit_plugin_notes;

/* ---- The table ---- */

enum anybit_plugin_capability {
  ANYBIT_PLUGIN_TENSOR = 1,         /* Has `supports` and `run`. */
  ANYBIT_PLUGIN_TOKEN = 2,          /* Has `run_tokens`. */
  ANYBIT_PLUGIN_CACHE = 4,          /* Gives and takes states; has `release_state`, `state_key`. */
  ANYBIT_PLUGIN_PORTABLE_STATE = 8, /* Has `export_state` and `import_state`. */
  /* Admits that a row's last bits may depend on the number of rows. `anybit check` then lets that
   * pass, but a warm cache no longer gives the bits of a cold run. */
  ANYBIT_PLUGIN_BATCH_DEPENDENT = 16,
  /* Runs on a GPU. Models then read prompts in larger batches, and it becomes the default on a
   * machine where it has passed `anybit check` and was faster than the CPU. */
  ANYBIT_PLUGIN_GPU = 32,
  /* `run_series` replays what it has recorded. Small batches are then padded to a few sizes. */
  ANYBIT_PLUGIN_REPLAYS = 64
};

typedef struct anybit_plugin {
  uint32_t abi; /* ANYBIT_PLUGIN_ABI */
  uint32_t capabilities;
  size_t size;         /* sizeof(anybit_plugin) */
  void* context;       /* The first argument of every function. */
  const char* name;    /* What --backend calls it: letters, digits, - and _. */
  const char* runtime; /* One line on what it runs on. */
  /* 0, unless it has found a real accelerator, of a kind on which it has passed `anybit check`.
   * The plug-in with the highest positive rank becomes the default backend. */
  int32_t accelerator_rank;

  /* Gives an anybit_plugin_support, and may say why it declines. The tensors have no buffers. The
   * answer also has to hold if first dimensions are smaller, down to 0. */
  int (*supports)(void* context, const anybit_plugin_node* node, anybit_plugin_message* message);
  /* Optional; called once before a node runs. The inputs that never change have their buffers. */
  int (*prepare)(void* context, const anybit_plugin_node* node, anybit_plugin_kernel* kernel,
                 anybit_plugin_message* message);
  /* Writes the outputs. With device buffers, it may return once the work is queued. */
  int (*run)(void* context, void* kernel, const anybit_plugin_node* node,
             anybit_plugin_message* message);
  void (*release_kernel)(void* context, void* kernel);

  /* Device buffers: all of these, or none for a plug-in that computes in host memory. Work must
   * happen in the order of the calls. A buffer is any handle but NULL; `allocate` gives NULL if
   * there is no room. `upload` and `download` are done with the host's memory when they return. */
  const char* tensor_type; /* The tag on its tensors. Optional; `name` by default. */
  uint64_t capacity;       /* The device's memory in bytes. Optional. */
  void* (*allocate)(void* context, size_t bytes);
  void (*free_buffer)(void* context, void* buffer);
  int (*upload)(void* context, const void* from, void* buffer, size_t offset, size_t bytes,
                anybit_plugin_message* message);
  int (*download)(void* context, void* buffer, size_t offset, void* to, size_t bytes,
                  anybit_plugin_message* message);
  int (*copy)(void* context, void* from, size_t from_offset, void* to, size_t to_offset,
              size_t bytes, anybit_plugin_message* message);

  /* Both optional. */
  void (*get_memory)(void* context, anybit_plugin_memory* memory);
  void (*control_memory)(void* context, int32_t request, uint64_t limit);

  /* Names all that a state depends on, such as the weights. Equal keys mean equal results.
   * Without `run_tokens`, it may name the revision of the kernels: KV caches are then shared only
   * under the same key and `runtime`. */
  const char* state_key;
  int (*run_tokens)(void* context, anybit_plugin_tokens* run, anybit_plugin_message* message);
  void (*release_state)(void* context, void* state);
  /* Sets *size, and writes the bytes if `capacity` is at least that. */
  int (*export_state)(void* context, const void* state, void* bytes, size_t capacity, size_t* size,
                      anybit_plugin_message* message);
  /* Sets *state to NULL, and succeeds, if the bytes are damaged or are not of this state_key. */
  int (*import_state)(void* context, const void* bytes, size_t size, void** state,
                      int32_t* prefix_len, anybit_plugin_message* message);

  /* Optional, for a plug-in with device buffers. Does what `run` does for each node in turn. One
   * that has recorded the work of this key can replay that, and need not look at any node. */
  int (*run_series)(void* context, const anybit_plugin_series* series,
                    anybit_plugin_message* message);
  /* The most bytes that `allocate` can give at once. Optional. */
  uint64_t largest_buffer;
  /* Optional. The inputs and attributes that ops have gained and that this plug-in honours, such
   * as "paged_attention.value_size", and then NULL. docs/porting.md lists them. */
  const char* const* additions;

  /* Optional, both or neither, for a plug-in with device buffers that packs weights. anybit then
   * counts the packed ones against the memory limit, and shares them between equal nodes.
   * `packed_bytes` is asked about a supported node whose weights never change, before they have
   * buffers, and may give 0. Otherwise `pack` fills the node's `packed` before `prepare` is called,
   * unless an equal node has one already. */
  size_t (*packed_bytes)(void* context, const anybit_plugin_node* node);
  int (*pack)(void* context, const anybit_plugin_node* node, anybit_plugin_message* message);

  const char* driver; /* Optional. The version of the device's driver. */
  /* Optional; called once after the plug-in has been loaded from a file. `notes` stays valid. */
  void (*take_notes)(void* context, const anybit_plugin_notes* notes);
} anybit_plugin;

/* Starts the plug-in. Gives a table that stays valid, or NULL and the reason, such as that there
 * is no device. Called once. `host_abi` is anybit's ANYBIT_PLUGIN_ABI. */
#ifdef __GNUC__
__attribute__((visibility("default")))
#endif
const anybit_plugin* anybit_plugin_open(uint32_t host_abi, anybit_plugin_message* message);

/* ---- Conveniences ---- */

/* NULL if the node has no such attribute. */
static inline const anybit_plugin_attribute* anybit_plugin_find(const anybit_plugin_node* node,
                                                                const char* name) {
  for (size_t i = 0; i < node->attribute_count; ++i) {
    if (strcmp(node->attributes[i].name, name) == 0) return &node->attributes[i];
  }
  return NULL;
}

/* The input of this name, such as "absmax". NULL if the op has none, or anybit gives no names. */
static inline const anybit_plugin_tensor* anybit_plugin_input(const anybit_plugin_node* node,
                                                              const char* name) {
  if (node->size <= offsetof(anybit_plugin_node, input_names)) return NULL;
  for (size_t i = 0; i < node->input_count; ++i) {
    if (strcmp(node->input_names[i], name) == 0) return &node->inputs[i];
  }
  return NULL;
}

static inline int64_t anybit_plugin_elements(const anybit_plugin_tensor* tensor) {
  int64_t count = 1;
  for (int32_t i = 0; i < tensor->rank; ++i) count *= tensor->shape[i];
  return count;
}

/* Copies as much of `text` as fits. */
static inline void anybit_plugin_say(anybit_plugin_message* message, const char* text) {
  const size_t length = strlen(text);
  const size_t kept = length < sizeof(message->text) ? length : sizeof(message->text) - 1;
  memcpy(message->text, text, kept);
  message->text[kept] = '\0';
}

/* NOLINTEND(readability-identifier-naming, performance-enum-size, modernize-use-nullptr) */

#ifdef __cplusplus
}
#endif

#endif /* ANYBIT_PLUGIN_H */
