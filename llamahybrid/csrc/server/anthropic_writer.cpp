// Anthropic's messages. Each part of the reply is a content block.

#include "chat/fields.hpp"
#include "server/errors.hpp"
#include "server/reply_writer.hpp"

namespace lh {
namespace {

Json block_of(const Part & part) {
    if (part.kind == Part::REASONING) {
        return { { "type", "thinking" }, { "thinking", part.text }, { "signature", "" } };
    }
    if (part.kind == Part::TEXT) {
        return text_part(part.text);
    }
    const Json input = Json::parse_no_throw(part.text);
    return { { "type", "tool_use" }, { "id", part.call_id }, { "name", part.name }, { "input", input.is_object() ? input : Json::object() } };
}

Json stop_of(const Choice & choice) {
    static const std::map<Finish, const char *> reasons = {
        { Finish::END_OF_TURN, "end_turn" },  { Finish::STOP_STRING, "stop_sequence" },
        { Finish::CALLS, "tool_use" },        { Finish::CONTEXT_FULL, "model_context_window_exceeded" },
        { Finish::MAX_TOKENS, "max_tokens" },
    };
    return {
        { "stop_reason", choice.finish == Finish::NOT_YET ? Json() : Json(reasons.at(choice.finish)) },
        { "stop_sequence", choice.stop_string.empty() ? Json() : Json(choice.stop_string) },
    };
}

class AnthropicWriter : public ReplyWriter {
  public:
    using ReplyWriter::ReplyWriter;

  private:
    Json token_counts() const {
        return {
            { "input_tokens", usage.prompt - usage.cached },
            { "cache_creation_input_tokens", 0 },
            { "cache_read_input_tokens", usage.cached },
            { "output_tokens", usage.generated },
        };
    }

    void emit_delta(const Choice & choice, const char * type, const char * key, const std::string & value) {
        emit({ { "type", "content_block_delta" }, { "index", choice.parts.size() - 1 }, { "delta", Json{ { "type", type }, { key, value } } } });
    }

    void on_begin() override { emit({ { "type", "message_start" }, { "message", collected() } }); }

    void on_open(const Choice & choice, const Part & part) override {
        emit({ { "type", "content_block_start" }, { "index", choice.parts.size() - 1 }, { "content_block", block_of(part) } });
    }

    void on_add(const Choice & choice, const Part & part, const std::string & added) override {
        switch (part.kind) {
            case Part::REASONING: return emit_delta(choice, "thinking_delta", "thinking", added);
            case Part::TEXT:      return emit_delta(choice, "text_delta", "text", added);
            case Part::CALL:      return emit_delta(choice, "input_json_delta", "partial_json", added);
        }
    }

    void on_close(const Choice & choice, const Part & part) override {
        if (part.kind == Part::REASONING) {
            emit_delta(choice, "signature_delta", "signature", "");
        }
        emit({ { "type", "content_block_stop" }, { "index", choice.parts.size() - 1 } });
    }

    // A request that waited began before its share of cached tokens was known, so all counts come again.
    void on_end() override {
        emit({ { "type", "message_delta" }, { "delta", stop_of(choices().front()) }, { "usage", token_counts() } });
        emit({ { "type", "message_stop" } });
    }

    void on_failure(const Json & error) override { emit({ { "type", "error" }, { "error", anthropic_error(error) } }); }

    void on_idle(const Choice &) override { emit({ { "type", "ping" } }); }

    Json collected() const override {
        Json message = stop_of(choices().front());
        message["id"] = settings_.id;
        message["type"] = "message";
        message["role"] = "assistant";
        message["model"] = settings_.model;
        message["usage"] = token_counts();
        message["content"] = Json::array();
        for (const Part & part : choices().front().parts) {
            message["content"].push_back(block_of(part));
        }
        return message;
    }
};

} // namespace

std::unique_ptr<ReplyWriter> anthropic_writer(ReplySettings settings) {
    return std::make_unique<AnthropicWriter>(std::move(settings));
}

} // namespace lh
