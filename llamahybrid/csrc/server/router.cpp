#include "server/router.hpp"

#include "chat/fields.hpp"
#include "flags/flags.hpp"
#include "server-models.h"
#include "server/stopping.hpp"
#include "subproc.h"

namespace lh {
namespace {

const std::string ANSWER = "answer:", MODEL_ROUTE = "/v1/models/";

void wait_a_moment() {
    if (server_is_stopping) {
        throw PlanningError("the server is stopping");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

std::map<std::string, server_model_status> running(server_models & models) {
    std::map<std::string, server_model_status> found;
    for (const server_model_meta & model : models.get_all_meta()) {
        if (model.is_running()) {
            found[model.name] = model.status;
        }
    }
    return found;
}

} // namespace

ModelPlanner::ModelPlanner(const common_params & params) {
    if (const std::string & command = flags_of(params).planner; !command.empty()) {
        command_ = Json::parse(command).get<std::vector<std::string>>();
    }
}

Json ModelPlanner::ask(const Json & question) const {
    common_subproc process;
    if (!process.create(command_, subprocess_option_no_window | subprocess_option_combined_stdout_stderr | subprocess_option_inherit_environment)) {
        throw PlanningError("cannot run the planner, " + command_[0]);
    }
    std::fputs(question.dump_safe().c_str(), process.stdin_file());
    process.close_stdin();
    std::string output;
    for (int byte; (byte = std::fgetc(process.stdout_file())) != EOF;) {
        output += char(byte);
    }
    process.join();

    Json answer;
    for (const std::string & line : string_split<std::string>(output, '\n')) {
        if (string_starts_with(line, ANSWER)) {
            answer = Json::parse_no_throw(line.substr(ANSWER.size()));
        } else if (!line.empty()) {
            LOG("%s\n", line.c_str());
        }
    }
    if (!answer.is_object() || answer.contains("error")) {
        throw PlanningError(answer.is_object() ? answer.at("error").get<std::string>() : "the planner has failed; the server's log says why");
    }
    return answer;
}

common_presets ModelPlanner::downloaded_models(const common_preset_context & context) const {
    common_presets presets;
    const Json answer = ask({ { "action", "list" } });
    for (const auto & model : answer.at("models").items()) {
        common_preset & preset = presets[model.key()];
        preset.name = model.key();
        for (const auto & option : model.value().items()) {
            preset.set_option(context, option.key(), option.value().get<std::string>());
        }
    }
    return presets;
}

Launch ModelPlanner::plan(const std::string & name, server_models & models, const std::function<bool(const std::string &)> & stop_if_idle) {
    Launch launch;
    launch.turn = std::unique_lock<std::mutex>(turn_);
    for (;; wait_a_moment()) {
        const auto others = running(models);
        const auto model = models.get_meta(name);
        if (!model || model->is_running()) {
            return launch;
        }
        // Free memory means nothing while a model loads. One that sleeps would wake with a plan for memory that is gone.
        Json memory = Json::object();
        for (const auto & [other, status] : others) {
            if (status == SERVER_MODEL_STATUS_LOADED) {
                memory[other] = memory_[other];
            } else if (status == SERVER_MODEL_STATUS_SLEEPING) {
                stop_if_idle(other);
            }
        }
        if (memory.size() < others.size()) {
            continue;
        }

        const std::vector<std::string> arguments(model->args.begin() + 1, model->args.end());
        const Json answer = ask({ { "action", "plan" }, { "arguments", arguments }, { "loaded", memory } });
        if (!answer.contains("unload") && !server_is_stopping) {
            memory_[name] = answer.at("memory");
            launch.command = answer.at("command").get<std::vector<std::string>>();
            launch.environment = answer.at("environment").get<std::vector<std::string>>();
            return launch;
        }
        const auto candidates = answer.value("unload", std::vector<std::string>());
        SRV_INF("%s does not fit beside the other models, so the first of them that is idle makes room\n", name.c_str());
        for (bool is_stopping = false; running(models) == others; wait_a_moment()) {
            is_stopping = is_stopping || std::any_of(candidates.begin(), candidates.end(), stop_if_idle);
        }
    }
}

server_http_context::handler_t one_model_of(server_http_context::handler_t list) {
    return [list = std::move(list)](const server_http_req & request) {
        const std::string id = request.path.substr(request.path.find(MODEL_ROUTE) + MODEL_ROUTE.size());
        const Json models = Json::parse(list(request)->data);
        auto response = std::make_unique<server_http_res>();
        for (const Json & model : models.at("data")) {
            const auto aliases = model.value("aliases", std::vector<std::string>());
            const bool serves_any_name = !model.contains("status"); // which only the router gives
            if (serves_any_name || model.at("id").get<std::string>() == id || std::count(aliases.begin(), aliases.end(), id)) {
                response->data = safe_json_to_str(model);
                return response;
            }
        }
        response->status = 404;
        response->data = safe_json_to_str({ { "error", format_error_response("model '" + id + "' not found", ERROR_TYPE_NOT_FOUND) } });
        return response;
    };
}

} // namespace lh
