// OpenAI's chat completions, and its plain completions, which have the same envelope.

#include "chat/fields.hpp"
#include "server/errors.hpp"
#include "server/reply_writer.hpp"

#include <utility>

namespace lh {
namespace {

Json finish_reason(const Choice & choice) {
    if (choice.finish == Finish::NOT_YET) {
        return nullptr;
    }
    return choice.is_cut_short() ? "length" : choice.finish == Finish::CALLS ? "tool_calls" : "stop";
}

class ChoicesWriter : public ReplyWriter {
  public:
    ChoicesWriter(ReplySettings settings, const char * whole_object, const char * chunk_object, const char * prompt_field) :
        ReplyWriter(std::move(settings)), whole_object_(whole_object), chunk_object_(chunk_object), prompt_field_(prompt_field),
        n_scored_(settings_.n_choices) {}

  protected:
    virtual Json logprobs(const std::vector<ScoredToken> & tokens) const = 0;
    // What the choice has said, under the protocol's key for it.
    virtual Json said(const Choice & choice) const = 0;

    // The chunk takes along the logprobs that have not been sent.
    Json chunk(const Choice & choice, Json entry, bool is_last = false) {
        const size_t n_sent = std::exchange(n_scored_[choice.index], choice.scored.size());
        const std::vector<ScoredToken> unsent(choice.scored.begin() + std::ptrdiff_t(n_sent), choice.scored.end());
        entry["index"] = choice.index;
        entry["logprobs"] = unsent.empty() ? Json() : logprobs(unsent);
        entry["finish_reason"] = is_last ? finish_reason(choice) : Json();
        return envelope(chunk_object_, Json::array({ entry }));
    }

    Json token_counts() const {
        return {
            { "prompt_tokens", usage.prompt },
            { "completion_tokens", usage.generated },
            { "total_tokens", usage.prompt + usage.generated },
            { "prompt_tokens_details", Json{ { "cached_tokens", usage.cached } } },
        };
    }

  private:
    Json envelope(const char * object, const Json & entries) const {
        return {
            { "id", settings_.id },       { "object", object },   { "created", created_ },
            { "model", settings_.model }, { "choices", entries }, { "system_fingerprint", settings_.fingerprint },
        };
    }

    void on_end() override {
        if (settings_.with_usage_chunk) {
            Json last = envelope(chunk_object_, Json::array());
            last["usage"] = token_counts();
            emit(last);
        }
    }

    void on_failure(const Json & error) override { emit({ { "error", openai_error(error, prompt_field_) } }); }

    bool pings_with_comments() const override { return true; }

    const char * last_line() const override { return "data: [DONE]\n\n"; }

    Json collected() const override {
        Json entries = Json::array();
        for (const Choice & choice : choices()) {
            Json entry = said(choice);
            entry["index"] = choice.index;
            entry["logprobs"] = settings_.with_logprobs ? logprobs(choice.scored) : Json();
            entry["finish_reason"] = finish_reason(choice);
            entries.push_back(entry);
        }
        Json reply = envelope(whole_object_, entries);
        reply["usage"] = token_counts();
        return reply;
    }

    const char *whole_object_, *chunk_object_, *prompt_field_;
    std::vector<size_t> n_scored_;
};

class ChatWriter : public ChoicesWriter {
  public:
    explicit ChatWriter(ReplySettings settings) : ChoicesWriter(std::move(settings), "chat.completion", "chat.completion.chunk", "messages") {}

  private:
    void emit_delta(const Choice & choice, const Json & delta, bool is_last = false) { emit(chunk(choice, { { "delta", delta } }, is_last)); }

    void emit_call(const Choice & choice, Json call) {
        call["index"] = choice.n_calls() - 1;
        emit_delta(choice, { { "tool_calls", Json::array({ call }) } });
    }

    void on_begin() override {
        for (const Choice & choice : choices()) {
            emit_delta(choice, { { "role", "assistant" }, { "content", nullptr } });
        }
    }

    void on_open(const Choice & choice, const Part & part) override {
        if (part.kind == Part::CALL) {
            emit_call(choice, { { "id", part.call_id }, { "type", "function" }, { "function", Json{ { "name", part.name }, { "arguments", "" } } } });
        }
    }

    void on_add(const Choice & choice, const Part & part, const std::string & added) override {
        if (part.kind == Part::CALL) {
            emit_call(choice, { { "function", Json{ { "arguments", added } } } });
        } else {
            emit_delta(choice, { { part.kind == Part::TEXT ? "content" : "reasoning_content", added } });
        }
    }

    void on_finish(const Choice & choice) override { emit_delta(choice, Json::object(), true); }

    void on_idle(const Choice & choice) override { emit_delta(choice, Json::object()); }

    Json logprobs(const std::vector<ScoredToken> & tokens) const override { return chat_logprobs(tokens, settings_.logprobs_after_sampling); }

    Json said(const Choice & choice) const override {
        common_chat_msg message;
        message.role = "assistant";
        message.content = choice.joined(Part::TEXT);
        message.reasoning_content = choice.joined(Part::REASONING);
        for (const Part & part : choice.parts) {
            if (part.kind == Part::CALL) {
                message.tool_calls.push_back({ part.name, part.text, part.call_id });
            }
        }
        return { { "message", message.to_json_oaicompat() } };
    }
};

class CompletionWriter : public ChoicesWriter {
  public:
    explicit CompletionWriter(ReplySettings settings) : ChoicesWriter(std::move(settings), "text_completion", "text_completion", "prompt") {}

  private:
    void on_add(const Choice & choice, const Part &, const std::string & added) override { emit(chunk(choice, { { "text", added } })); }

    // llama.cpp's clients read the usage here without asking for it.
    void on_finish(const Choice & choice) override {
        Json last = chunk(choice, { { "text", "" } }, true);
        last["usage"] = settings_.with_usage_chunk ? Json() : token_counts();
        emit(last);
    }

    void on_idle(const Choice & choice) override { emit(chunk(choice, { { "text", "" } })); }

    Json logprobs(const std::vector<ScoredToken> & tokens) const override { return completion_logprobs(tokens); }

    Json said(const Choice & choice) const override { return { { "text", choice.joined(Part::TEXT) } }; }
};

} // namespace

std::unique_ptr<ReplyWriter> chat_writer(ReplySettings settings) {
    return std::make_unique<ChatWriter>(std::move(settings));
}

std::unique_ptr<ReplyWriter> completion_writer(ReplySettings settings) {
    return std::make_unique<CompletionWriter>(std::move(settings));
}

} // namespace lh
