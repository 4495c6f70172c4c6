#pragma once

// Runs a request's tasks, and gives their results to the protocol's writer.

#include "server-queue.h"
#include "server-stream.h"

namespace lh {

// llama.cpp decodes a prompt's choices side by side. Where there are too few slots for that, each becomes a task of its own.
void queue_choices_apart(std::vector<server_task> & tasks, int n_slots);

bool has_writer(task_response_type type);

struct CompletionRequest {
    const server_http_req & http;
    const common_json & fields; // as llama.cpp has converted them
    const common_chat_session & session;
    const llama_vocab * vocab;
    int n_ctx;
};

// Fills `response`, or makes it a stream, which `reader` must outlive. Throws for a request that is wrong.
void reply(const CompletionRequest & request, std::vector<server_task> tasks, server_response_reader & reader, server_res_spipe & response);

} // namespace lh
