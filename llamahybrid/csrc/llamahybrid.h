// llamahybrid's additions to llama.cpp's C API. Private to the package.
// cffi reads the part between the two marker lines, so that part holds no preprocessor lines.
#pragma once

#include "llama.h"

#if defined(_WIN32) && defined(LLAMAHYBRID_BRIDGE)
#define LH_BRIDGE_API __declspec(dllexport)
#else
#define LH_BRIDGE_API LLAMA_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

// BEGIN CFFI
struct llama_adapter_lora;
struct llama_context;
struct llama_context_params;
struct llama_model;
struct llama_model_params;

// The log

// Sends errors, or everything, to a ggml_log_callback. Null sends nothing.
LLAMA_API void lh_route_log(void * callback, bool everything);

// Keeps this thread's errors back until they are taken. Taken text is valid until the next take.
LLAMA_API void lh_capture_errors(void);
LLAMA_API const char * lh_take_errors(void);

// The cache's warnings since the last call, from any thread, one to a line.
LLAMA_API const char * lh_take_warnings(void);

// Servers

// "Host" or "Origin" if that header shows a request to come from a foreign web page; else null. An absent header is empty.
// `allowed` lists further origins and names, with commas between them; "*" allows all.
LLAMA_API const char * lh_foreign_header(const char * host, const char * origin, const char * local_address, const char * allowed);

// Backends and devices

LLAMA_API void lh_load_backends(const char * folder);

// Whether it loads and has a device.
LLAMA_API bool lh_load_gpu_backend(const char * path);
LLAMA_API void lh_unload_backend(const char * name);

// Registers the emulated device that LLAMAHYBRID_EMULATE now describes, if it is set, in place of
// any earlier one. False, with the reason logged, if the description is wrong.
LLAMA_API bool lh_load_emulated_device(const char * library_path);

// Seconds: virtual if the emulated device is registered, else real.
LLAMA_API double lh_now(void);

// JSON; valid until the next call. Null without the emulated device.
LLAMA_API const char * lh_take_timeline(void);

struct lh_device {
    void * handle;
    const char * name;
    const char * description;
    size_t free_bytes;
    size_t total_bytes;
    bool integrated;
};

// Both fill `out` with up to `capacity` GPUs and return how many there are.
// A server that cannot be reached has none.
LLAMA_API size_t lh_local_gpus(struct lh_device * out, size_t capacity);
LLAMA_API size_t lh_rpc_gpus(const char * endpoint, struct lh_device * out, size_t capacity);

// Models and contexts

// Keeps the tensors that match `pattern` in host memory. `storage` (4 pointers) and `pattern`
// must last as long as `params`.
LLAMA_API void lh_keep_in_host_memory(struct llama_model_params * params, const char * pattern, void ** storage);

// By these, prefill offload splits a batch's missing experts between PCIe and the CPU.
struct lh_prefill_rates {
    double pcie_gbps;
    double read_gbps;  // the CPU's op on an expert that one token uses
    double batch_gbps; // for each further token that uses it
    double tflops;
};

// All that the engine is told beyond llama.cpp's own parameters, whose layout may not change.
// A model keeps its options, and its contexts follow them. To add one, give it a default in options/options.cpp
// and a flag in flags/flags.cpp. Python fills each field from the load setting of the same name.
struct lh_options {
    bool moe_cache_hybrid;          // for a context that has a moe_cache_size
    double moe_cache_upload_mib;    // per token
    const char * moe_cache_profile; // a path, or empty
    double moe_ram_mib;             // for experts, with the rest on disk; 0 keeps all in RAM
    double moe_pinned_mib;          // the most to pin for experts; negative for no limit
    struct lh_prefill_rates prefill_rates;
    double prompt_cache_mib;        // in RAM
    double prompt_cache_disk_mib;   // 0 keeps nothing on disk
};

LLAMA_API struct lh_options lh_default_options(void);

// What is wrong with these together, or null; valid until this thread's next call. A negative `cache_mib` is yet to be
// planned. The text names them as a program's flags, or as Python's arguments.
LLAMA_API const char * lh_check_options(const struct lh_options * options, double cache_mib, double cpu_share, bool as_flags);

// As llama_model_load_from_file for one path, and llama_model_load_from_splits for more. Null options are the defaults.
LLAMA_API struct llama_model * lh_load_model(const char * const * paths, size_t n_paths, const struct llama_model_params * params,
                                             const struct lh_options * options);

// From this many tokens a batch counts as prefill, and its missing experts may go to the GPU.
enum { LH_OFFLOAD_BATCH = 32 };
// With a hybrid cache, a batch should want the logits of no more tokens than this.
enum { LH_RESERVED_OUTPUTS = 512 };

// Builds the graphs now, not at the first batch, so that what an adapter changes is known at load.
LLAMA_API bool lh_reserve(struct llama_context * ctx);

// A driver moves what no longer fits the card to RAM without an error, and all runs slowly.
LLAMA_API void lh_warn_if_vram_is_full(struct llama_context * ctx);

// Without pools of its own, a context starts threads for every CPU split. Free them after it.
LLAMA_API void * lh_attach_thread_pools(struct llama_context * ctx);
LLAMA_API void lh_share_thread_pools(struct llama_context * ctx, void * pools);
LLAMA_API void lh_free_thread_pools(void * pools);

// Entries at consecutive positions. Each has a token, a row of floats, or both.
struct lh_batch {
    int n_entries;
    int32_t sequence;
    int position;
    int first_output; // an index
    const int32_t * tokens;
    const float * rows;
    int width;
    bool rows_are_states; // as an MTP context takes them; else they are embeddings
    bool encode;
};

// A token of one of several sequences.
struct lh_entry {
    int32_t token;
    int32_t sequence;
    int32_t position;
    bool is_output;
};

// Both return llama_decode's status.
LLAMA_API int lh_run_batch(struct llama_context * ctx, const struct lh_batch * entries);
LLAMA_API int lh_run_entries(struct llama_context * ctx, const struct lh_entry * entries, int n_entries);

// A batch of more than n_ubatch tokens may run layer by layer, in passes: see prefill/passes.hpp.

// It is called before each step of a pass, with the tokens that the work so far amounts to. If it returns false,
// the batch fails with the status 2, and the context's memory is as it was before the batch.
struct lh_pass_watcher {
    bool (*go_on)(void * user, int n_done);
    void * user;
};

struct lh_pass_facts {
    bool are_possible;
    int shared_batch;    // the most tokens for a batch that others wait for
    uint64_t n_passes;   // so far
    uint64_t lent_bytes; // of the cache's VRAM, to the last
};

// Null sets none.
LLAMA_API void lh_watch_passes(struct llama_context * ctx, const struct lh_pass_watcher * watcher);
LLAMA_API struct lh_pass_facts lh_get_pass_facts(const struct llama_context * ctx);

// Hands the heap's free pages back to the system, where the C library would keep them.
LLAMA_API void lh_trim_heap(void);

struct lh_memory {
    size_t weights;
    size_t context; // with any expert cache
    size_t compute;
};

// What a context and its model take, or in a dry run would take, on a GPU; for null, in host memory.
LLAMA_API struct lh_memory lh_get_memory(const struct llama_context * ctx, void * device);
LLAMA_API bool lh_uses_flash_attention(const struct llama_context * ctx);
// Empty unless there is a hybrid cache that no layer can use.
LLAMA_API const char * lh_why_cache_is_idle(struct llama_context * ctx);

// The cache

struct lh_cache_totals {
    uint64_t hits;
    uint64_t misses;
    uint64_t uploaded_bytes;
    uint64_t slots;
    uint64_t device_bytes;
    uint64_t disk_reads;
    uint64_t disk_bytes;
    uint64_t ram_bytes;
};

struct lh_layer_totals {
    uint64_t hits;
    uint64_t misses;
    uint64_t resident;
};

// The share of the last ubatch's experts that the hybrid cache did not hold. 0 without one.
LLAMA_API double lh_last_miss_rate(struct llama_context * ctx);

// All zero without a cache. These two may be called while another thread decodes.
LLAMA_API struct lh_cache_totals lh_get_cache_totals(struct llama_context * ctx);

// False past the last layer, or if the cache is not hybrid.
LLAMA_API bool lh_get_layer_totals(struct llama_context * ctx, int layer, struct lh_layer_totals * out);

// Whether experts are on disk, and any layer reads them through the RAM cache.
LLAMA_API bool lh_reads_from_disk(struct llama_context * ctx);
// Why experts could not be read from disk, or empty.
LLAMA_API const char * lh_disk_failure(struct llama_context * ctx);

// Saves every open profile that has changed. Safe while other threads decode.
LLAMA_API void lh_save_profiles(void);

// The prompt cache: see prompt_cache/prompt_cache.hpp. One thread at a time may use it, and not while its context decodes.
// A failure gives null, false or -1, with the reason logged.

// Beside its budget, so much may wait in RAM to be written to disk.
enum { LH_UNWRITTEN_PROMPT_MIB = 128 };

// A text in one of a context's sequences, by position. Each position of an image has a negative token, made from a hash of that image.
struct lh_sequence {
    int32_t id;
    const int32_t * tokens;
    int n_tokens;
    uint64_t adapters; // from lh_hash_adapters
};

// Says whether two replies are one message. The first `n_before` written tokens are the prompt's, and the rendered ones begin with their text.
struct lh_reply_parser {
    bool (*says_the_same)(const void * user, const int32_t * written, int n_written, int n_before, const int32_t * rendered, int n_rendered);
    const void * user;
};

struct lh_checkpoint {
    int position;
    const uint8_t * state; // null if there is none; valid until the cache next changes
    size_t size;
};

// Its sizes are the model's options. `drafter` may be null. For the disk, `folder` must exist, and `weights` must name the
// model's weights, their overrides, its KV types and its drafter. Free it before the contexts.
struct lh_prompt_cache;
LLAMA_API struct lh_prompt_cache * lh_new_prompt_cache(struct llama_context * ctx, struct llama_context * drafter, const char * folder, const char * weights);
LLAMA_API void lh_free_prompt_cache(struct lh_prompt_cache * cache);
// Whether the drafter's keys and values go wherever the model's do.
LLAMA_API bool lh_keeps_drafter(const struct lh_prompt_cache * cache);
LLAMA_API size_t lh_prompt_cache_size(const struct lh_prompt_cache * cache);
// The bytes of one sequence's recurrent state and sliding window; 0 if the context can rewind. It works in a dry run too.
LLAMA_API size_t lh_checkpoint_size(struct llama_context * ctx);
// With a negative `n_loras`, of those that the context now applies.
LLAMA_API uint64_t lh_hash_adapters(const struct llama_context * ctx, struct llama_adapter_lora * const * loras, const float * scales, int n_loras);

// A chat's prompt with its earlier replies in the tokens that the model wrote; valid until the next call. `parser` may be null.
LLAMA_API struct lh_sequence lh_respell_replies(struct lh_prompt_cache * cache, const struct lh_sequence * prompt, const struct lh_reply_parser * parser);
// Keeps what the sequence has `held`, and gives it the longest known start of `prompt`, up to `most` tokens. Returns that length.
// `others` are the context's other sequences, without drafts.
LLAMA_API int lh_begin_prompt(struct lh_prompt_cache * cache, const struct lh_sequence * held, const struct lh_sequence * prompt, int most,
                              const struct lh_sequence * others, int n_others);
// A batch of the prompt must end at this position, if it gets so far. A context that runs passes takes the earlier checkpoints
// inside the sequence's next batch. Call lh_prefilled after every batch.
LLAMA_API int lh_next_checkpoint(struct lh_prompt_cache * cache, int32_t sequence, int position);
LLAMA_API bool lh_prefilled(struct lh_prompt_cache * cache, const struct lh_sequence * held);
// A prompt that waits will part from this sequence's here.
LLAMA_API void lh_expect_fork(struct lh_prompt_cache * cache, int32_t sequence, int position);
// At a reply's end. `text` has its last token too. `n_prompt` is 0 unless it is a chat's, and so may come back.
LLAMA_API bool lh_replied(struct lh_prompt_cache * cache, const struct lh_sequence * text, int n_prompt);
// Before a sequence is emptied.
LLAMA_API bool lh_store_sequence(struct lh_prompt_cache * cache, const struct lh_sequence * held);
// Before the end: it waits until all of the sequence is on disk.
LLAMA_API bool lh_flush_sequence(struct lh_prompt_cache * cache, const struct lh_sequence * held);
// Takes the sequence back to the end of `text`, or else to an earlier position, which it returns.
LLAMA_API int lh_rewind(struct lh_prompt_cache * cache, const struct lh_sequence * text);
// Only the RAM.
LLAMA_API void lh_clear_prompt_cache(struct lh_prompt_cache * cache);
// For saved states.
LLAMA_API struct lh_checkpoint lh_newest_checkpoint(struct lh_prompt_cache * cache, const struct lh_sequence * text);
LLAMA_API bool lh_add_checkpoint(struct lh_prompt_cache * cache, const struct lh_sequence * text, const uint8_t * state, size_t size);

// Drafting. A failure gives false or null, with the reason logged.

// Whether a layer's input, or for -1 the state that an MTP block takes, can be asked for.
// llama.cpp aborts if it cannot.
LLAMA_API bool lh_exposes_state(struct llama_context * ctx, int layer);

LLAMA_API bool lh_read_embeddings(const struct llama_model * model, const int32_t * tokens, int n_tokens, float * out);

// From now on the context gives no logits, but the best token for its last output, or for
// every one. Free the head after the context.
struct lh_head;
LLAMA_API struct lh_head * lh_new_head(struct llama_context * ctx, bool every_row);
LLAMA_API void lh_free_head(struct lh_head * head);
LLAMA_API bool lh_load_clusters(struct lh_head * head, const char * path);
// In the best `count` clusters; 0 reads the whole head.
LLAMA_API bool lh_search_clusters(struct lh_head * head, int count);
// A GGUF adapter, or null for none.
LLAMA_API bool lh_load_drafter_lora(struct lh_head * head, const char * path);
LLAMA_API int lh_read_choices(struct lh_head * head, int32_t * tokens);
// The latest for this sequence, from a head for every output; -1 if the context has no head.
LLAMA_API int32_t lh_choice_of(struct llama_context * ctx, int32_t sequence);

// Fills `draft` with `length` tokens to follow `tokens` and `token`, or with none, and says how many.
// `only_if_sure` asks for so long a match that it is worth saving a neural drafter's steps.
LLAMA_API int lh_draft_ngram(const int32_t * tokens, int n_tokens, int32_t token, int length, bool only_if_sure, int32_t * draft);

// See draft/lengths.hpp.
struct lh_lengths;
LLAMA_API struct lh_lengths * lh_new_lengths(int longest, int first);
LLAMA_API void lh_free_lengths(struct lh_lengths * lengths);
LLAMA_API int lh_choose_length(const struct lh_lengths * lengths, int n_left, int min_output);
LLAMA_API void lh_record_step(struct lh_lengths * lengths, int asked, const int * accepted, int n_drafts, double seconds, double miss_rate);

// Routing

struct lh_routing {
    int n_layer;
    int n_tokens;
    int n_used;
    int32_t * ids;     // [n_layer][n_tokens][n_used]
    int32_t * n_noted; // by layer; for recording only
};

// A context made with these parameters adds its choices of experts to `record`, while there is room.
LLAMA_API void lh_record_routing(struct llama_context_params * params, struct lh_routing * record);

struct lh_replay_settings {
    int n_expert;
    int n_slots;
    double uploads_per_token;
    bool plain;
};

// Runs the cache's policy from `scores`, which it updates. Fills `hits` by token and returns the
// number of uploads. A negative batch size is a part of a prompt that goes on.
LLAMA_API uint64_t lh_replay(const struct lh_routing * record, const struct lh_replay_settings * settings,
                             const int32_t * batch_sizes, float * scores, int32_t * hits);

// Measuring. All by lh_now(); false, with the reason logged, on failure.

struct lh_cpu_rates {
    double read_gbps;
    double fused_gbps;
    double stock_gbps;
};

struct lh_gpu_rates {
    double pcie_gbps;
    double pageable_gbps;
    double vram_gbps;
    double tflops;
    double kernel_us;
    double round_trip_us;
    double copy_us;     // of a layer's input, among others
    double launch_us;   // the host's time for a split that the device has seen before
    double sync_us;     // device to CPU and back through ggml's scheduler, with no work on either side
};

LLAMA_API bool lh_measure_cpu(int n_threads, int n_tokens, int n_missed, int up_type, int down_type, struct lh_cpu_rates * rounds, int n_rounds);
// Not measured here: see cpu/kernel_rates.hpp.
LLAMA_API double lh_reference_gbps(int type, int n_tokens, bool fused);
// The instruction set of our kernels for experts, or "llama.cpp"; null if LLAMAHYBRID_CPU_KERNELS is wrong.
LLAMA_API const char * lh_cpu_kernels(void);
// GB/s, by the real clock; 0 on failure.
LLAMA_API double lh_measure_disk(const char * path);
LLAMA_API bool lh_measure_gpu(void * device, int n_threads, struct lh_gpu_rates * out);

// The time that this thread has spent in the CPU's splits, counted from the first call for a context.
LLAMA_API double lh_cpu_seconds(struct llama_context * ctx);

// Chat and sampling. These are in a library of their own, as they need llama.cpp's `common`.
// Requests and answers are JSON. An answer is valid until this thread's next one.
// A failure gives null or -1, with the reason logged.

struct common_chat_templates;
struct lh_chat;
struct lh_sampler;

// The model's own.
LH_BRIDGE_API struct common_chat_templates * lh_new_templates(const struct llama_model * model);
LH_BRIDGE_API void lh_free_templates(struct common_chat_templates * templates);
LH_BRIDGE_API const char * lh_template_abilities(const struct common_chat_templates * templates);

LH_BRIDGE_API struct lh_chat * lh_new_chat(const struct common_chat_templates * templates, const struct llama_model * model, const char * request);
LH_BRIDGE_API void lh_free_chat(struct lh_chat * chat);
LH_BRIDGE_API const char * lh_describe_chat(const struct lh_chat * chat);
// It lives as long as the chat, and serves until the reply begins.
LH_BRIDGE_API struct lh_reply_parser lh_parser_of(const struct lh_chat * chat);
// Whether this byte of the reply so far lies after its reasoning and before its tool calls.
LH_BRIDGE_API bool lh_is_in_answer(const struct lh_chat * chat, const char * text, size_t size, size_t position);
LH_BRIDGE_API void lh_add_to_chat(struct lh_chat * chat, const char * text, size_t size, int32_t token);
// What has changed in the message since the last call. Nothing may follow a `complete` call.
LH_BRIDGE_API const char * lh_parse_chat(struct lh_chat * chat, bool complete);

// "messages", "tools", "functions" and "chat_template_kwargs", as one of llama-cpp-python's handlers is to get them.
LH_BRIDGE_API const char * lh_tidy_for_handler(const struct llama_model * model, const char * json, bool checks_roles);

LH_BRIDGE_API const char * lh_schema_grammar(const char * schema);
// Whether that grammar holds all that the schema asks.
LH_BRIDGE_API bool lh_check_schema(const char * schema, const char * name);

// The bytes that a vision file's encoder takes with its largest image, by a dry run; 0 if it cannot be loaded.
LH_BRIDGE_API size_t lh_encoder_size(const char * path);

// `chat`, if not null, adds its grammar.
LH_BRIDGE_API struct lh_sampler * lh_new_sampler(const struct llama_model * model, const char * settings, const struct lh_chat * chat);
LH_BRIDGE_API void lh_free_sampler(struct lh_sampler * sampler);
LH_BRIDGE_API int32_t lh_sample(struct lh_sampler * sampler, struct llama_context * ctx, int row);
// END CFFI

#ifdef __cplusplus
}
#endif
