#pragma once

// llama.cpp's router starts a server for each model. With --models-planner, a program of ours lists the models,
// and writes each one's command line when it is to be loaded. See _cli/server_router.py for its questions and answers.

#include "json.h"
#include "preset.h"
#include "server-http.h"

#include <mutex>
#include <stdexcept>

struct server_models;

namespace lh {

// Asking again would not help.
struct PlanningError : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

struct Launch {
    std::vector<std::string> command, environment; // empty if the model has been loaded meanwhile
    std::unique_lock<std::mutex> turn;             // no other model is planned until this one has started
};

class ModelPlanner {
  public:
    explicit ModelPlanner(const common_params & params);
    explicit operator bool() const { return !command_.empty(); }

    common_presets downloaded_models(const common_preset_context & context) const;

    // Unloads idle models until this one fits, and waits for busy ones. `stop_if_idle` says whether it has told that model to stop.
    Launch plan(const std::string & name, server_models & models, const std::function<bool(const std::string &)> & stop_if_idle);

  private:
    common_json ask(const common_json & question) const;

    std::vector<std::string> command_;
    std::mutex turn_;
    std::map<std::string, common_json> memory_; // what each model's last plan takes
};

// GET /v1/models/ID, from the handler of the whole list.
server_http_context::handler_t one_model_of(server_http_context::handler_t list);

} // namespace lh
