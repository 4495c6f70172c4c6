// OpenAI's Responses. Each part of the reply is an output item.

#include "chat/fields.hpp"
#include "server/errors.hpp"
#include "server/reply_writer.hpp"
#include "server/responses_tools.hpp"

#include <ctime>
#include <utility>

namespace lh {
namespace {

// A response repeats these fields of its request.
Json repeated_fields(const Json & request) {
    Json fields = Json::parse(R"({"instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null, "truncation": "disabled"})");
    for (const std::string & key : keys_of(fields)) {
        fields[key] = field(request, key).is_null() ? fields.at(key) : request.at(key);
    }
    return fields;
}

Json content_of(const Part & part) {
    if (part.kind == Part::REASONING) {
        return { { "type", "reasoning_text" }, { "text", part.text } };
    }
    return { { "type", "output_text" }, { "text", part.text }, { "annotations", Json::array() }, { "logprobs", Json::array() } };
}

// How the text of an item is streamed.
struct TextEvents {
    const char * prefix;
    const char * key;
};

const std::map<std::string, TextEvents> TEXT_EVENTS = {
    { "reasoning", { "response.reasoning_text", "text" } },
    { "message", { "response.output_text", "text" } },
    { "function_call", { "response.function_call_arguments", "arguments" } },
    { "custom_tool_call", { "response.custom_tool_call_input", "input" } },
};

class ResponsesWriter : public ReplyWriter {
  public:
    ResponsesWriter(ReplySettings settings, const Json & request) :
        ReplyWriter(std::move(settings)), tools_(request), repeated_(repeated_fields(request)), key_(settings_.id.substr(settings_.id.find('-') + 1)) {}

  private:
    // Null for a call that can only be given whole, and is not.
    Json item_of(const Part & part, const std::string & status) const {
        Json item;
        if (part.kind == Part::CALL) {
            if (item = tools_.item_for(part.name, part.text); item.is_null()) {
                return item;
            }
            item["call_id"] = "call_" + part.call_id;
        } else {
            item = part.kind == Part::TEXT ? Json{ { "type", "message" }, { "role", "assistant" } } :
                                             Json{ { "type", "reasoning" }, { "summary", Json::array() }, { "encrypted_content", "" } };
            item["content"] = part.text.empty() ? Json::array() : Json::array({ content_of(part) });
        }
        const char * prefix = part.kind == Part::CALL ? "fc_" : part.kind == Part::TEXT ? "msg_" : "rs_";
        item["id"] = prefix + key_ + std::to_string(output_.size());
        item["status"] = status;
        return item;
    }

    Json snapshot(const std::string & status) const {
        Json response = repeated_;
        response["id"] = "resp_" + key_;
        response["object"] = "response";
        response["created_at"] = created_;
        response["completed_at"] = status == "completed" ? Json(int64_t(std::time(nullptr))) : Json();
        response["status"] = status;
        response["model"] = settings_.model;
        response["store"] = false;
        response["output"] = output_;
        response["error"] = nullptr;
        response["incomplete_details"] = status == "incomplete" ? Json{ { "reason", "max_output_tokens" } } : Json();
        response["usage"] = status == "completed" || status == "incomplete" ? token_counts() : Json();
        return response;
    }

    Json token_counts() const {
        return {
            { "input_tokens", usage.prompt },
            { "input_tokens_details", Json{ { "cached_tokens", usage.cached }, { "cache_write_tokens", 0 } } },
            { "output_tokens", usage.generated },
            { "output_tokens_details", Json{ { "reasoning_tokens", usage.reasoning } } },
            { "total_tokens", usage.prompt + usage.generated },
        };
    }

    void emit_numbered(const std::string & type, Json event) {
        event["type"] = type;
        event["sequence_number"] = n_events_++;
        emit(std::move(event));
    }

    void emit_item(const std::string & type, const Json & item) { emit_numbered(type, { { "output_index", output_.size() }, { "item", item } }); }

    void emit_within_item(const std::string & type, const Part & part, Json event) {
        event["item_id"] = open_item_.at("id");
        event["output_index"] = output_.size();
        if (part.kind != Part::CALL) {
            event["content_index"] = 0;
        }
        if (type.rfind("response.output_text", 0) == 0) {
            event["logprobs"] = Json::array();
        }
        emit_numbered(type, std::move(event));
    }

    const TextEvents & text_events() const { return TEXT_EVENTS.at(open_item_.at("type").get<std::string>()); }

    void on_begin() override {
        emit_numbered("response.created", { { "response", snapshot("in_progress") } });
        on_idle(choices().front());
    }

    void on_open(const Choice &, const Part & part) override {
        open_item_ = item_of(part, "in_progress");
        streamed_.clear();
        if (!open_item_.is_null()) {
            emit_item("response.output_item.added", open_item_);
        }
        if (part.kind != Part::CALL) {
            emit_within_item("response.content_part.added", part, { { "part", content_of(part) } });
        }
    }

    void on_add(const Choice &, const Part & part, const std::string & added) override {
        std::string delta = added;
        if (field(open_item_, "type") == "custom_tool_call") {
            const std::string input = tools_.item_for(part.name, part.text).at("input").get<std::string>();
            delta = input.substr(std::min(streamed_.size(), input.size()));
        }
        if (!open_item_.is_null() && !delta.empty()) {
            streamed_ += delta;
            emit_within_item(text_events().prefix + std::string(".delta"), part, { { "delta", delta } });
        }
    }

    void on_close(const Choice & choice, const Part & part) override {
        const bool is_streamed = !open_item_.is_null();
        const Json item = item_of(part, is_streamed && choice.is_cut_short() ? "incomplete" : "completed");
        if (item.is_null()) {
            return;
        }
        if (is_streamed) {
            Json done = { { text_events().key, streamed_ } };
            if (item.at("type") == "function_call") {
                done["name"] = item.at("name");
            }
            emit_within_item(text_events().prefix + std::string(".done"), part, done);
        } else {
            emit_item("response.output_item.added", item_of(part, "in_progress"));
        }
        if (part.kind != Part::CALL) {
            emit_within_item("response.content_part.done", part, { { "part", content_of(part) } });
        }
        emit_item("response.output_item.done", item);
        output_.push_back(item);
    }

    void on_end() override {
        const Json response = collected();
        emit_numbered("response." + response.at("status").get<std::string>(), { { "response", response } });
    }

    // OpenAI's clients raise at the first event's "error", and Codex reads the second event.
    void on_failure(const Json & failure) override {
        Json error = openai_error(failure, "input"), response = snapshot("failed");
        if (error.at("code").is_null()) {
            error["code"] = field(failure, "code") == 400 ? "invalid_prompt" : "server_error";
        }
        emit_numbered("error", { { "code", error.at("code") }, { "message", error.at("message") }, { "param", error.at("param") }, { "error", error } });
        response["error"] = Json{ { "code", error.at("code") }, { "message", error.at("message") } };
        emit_numbered("response.failed", { { "response", response } });
    }

    // A later snapshot would make clients forget the open item.
    void on_idle(const Choice & choice) override {
        if (choice.parts.empty()) {
            emit_numbered("response.in_progress", { { "response", snapshot("in_progress") } });
        }
    }

    Json collected() const override { return snapshot(choices().front().is_cut_short() ? "incomplete" : "completed"); }

    const ResponsesTools tools_;
    const Json repeated_;
    const std::string key_; // makes the ids unique
    Json output_ = Json::array(), open_item_;
    std::string streamed_; // of the open item's text
    size_t n_events_ = 0;
};

} // namespace

std::unique_ptr<ReplyWriter> responses_writer(ReplySettings settings, const Json & request) {
    return std::make_unique<ResponsesWriter>(std::move(settings), request);
}

} // namespace lh
