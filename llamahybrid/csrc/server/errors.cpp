#include "server/errors.hpp"

#include "chat/fields.hpp"

namespace lh {
namespace {

bool is_too_long(const Json & error) {
    return field(error, "type") == "exceed_context_size_error";
}

// Null for a route that is not OpenAI's.
const char * openai_prompt_field(const std::string & path) {
    const std::pair<const char *, const char *> routes[] = {
        { "/chat/completions", "messages" }, { "/v1/completions", "prompt" }, { "/responses", "input" }, { "/v1/embeddings", "input" },
    };
    for (const auto & [route, name] : routes) {
        if (path.find(route) != std::string::npos) {
            return name;
        }
    }
    return nullptr;
}

} // namespace

Json openai_error(const Json & error, const std::string & prompt_field) {
    Json reworded = error; // llama.cpp's chat page reads the other keys
    reworded["param"] = nullptr;
    reworded["code"] = nullptr;
    if (is_too_long(error)) {
        reworded["message"] = "This model's maximum context length is " + error.at("n_ctx").dump() + " tokens. However, your request has " +
                              error.at("n_prompt_tokens").dump() + " input tokens. Please reduce the length of the " + prompt_field + ".";
        reworded["type"] = "invalid_request_error";
        reworded["param"] = prompt_field;
        reworded["code"] = "context_length_exceeded";
    }
    return reworded;
}

Json anthropic_error(const Json & error) {
    static const std::map<int, std::string> types = {
        { 400, "invalid_request_error" }, { 401, "authentication_error" }, { 403, "permission_error" },
        { 404, "not_found_error" },       { 503, "overloaded_error" },
    };
    const auto type = types.find(error.value("code", 500));
    Json reworded = { { "type", type == types.end() ? std::string("api_error") : type->second }, { "message", field(error, "message") } };
    if (is_too_long(error)) {
        const int longest = error.at("n_ctx").get<int>() - 1; // a reply needs one token
        reworded["message"] = "prompt is too long: " + error.at("n_prompt_tokens").dump() + " tokens > " + std::to_string(longest) + " maximum";
    }
    return reworded;
}

std::string reworded_error(const std::string & path, const std::string & body) {
    const Json parsed = Json::parse_no_throw(body);
    const Json & error = field(parsed, "error");
    if (!field(error, "code").is_number_integer()) {
        return body;
    }
    if (path.find("/v1/messages") != std::string::npos) {
        return Json{ { "type", "error" }, { "error", anthropic_error(error) } }.dump_safe();
    }
    const char * prompt_field = openai_prompt_field(path);
    return prompt_field ? Json{ { "error", openai_error(error, prompt_field) } }.dump_safe() : body;
}

} // namespace lh
