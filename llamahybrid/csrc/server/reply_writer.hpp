#pragma once

// The state machine behind every protocol's replies. A protocol says how to write each step; this class alone decides their order:
//
//     begin, { open a part, add to it ..., close it } ..., finish the choice, end
//
// Each choice has at most one open part. A failure takes the place of whatever is left. A whole reply is a collected stream.

#include "chat.h"
#include "server/logprobs.hpp"

#include <memory>

namespace lh {

struct Part {
    enum Kind { REASONING, TEXT, CALL } kind;
    std::string text; // of a call: its arguments
    std::string name, call_id;
};

enum class Finish { NOT_YET, END_OF_TURN, STOP_STRING, CALLS, MAX_TOKENS, CONTEXT_FULL };

struct Choice {
    size_t index = 0;
    std::vector<Part> parts;
    Finish finish = Finish::NOT_YET;
    std::string stop_string;
    std::vector<ScoredToken> scored;

    bool is_cut_short() const { return finish == Finish::MAX_TOKENS || finish == Finish::CONTEXT_FULL; }
    std::string joined(Part::Kind kind) const;
    size_t n_calls() const;
};

struct Usage {
    int prompt = 0, cached = 0, generated = 0, reasoning = 0;
};

struct ReplySettings {
    std::string id, model, fingerprint;
    size_t n_choices = 1;
    common_chat_msg prefill; // what the request has already put into the assistant's mouth
    bool with_logprobs = false, logprobs_after_sampling = false, with_usage_chunk = false;
};

class ReplyWriter {
  public:
    explicit ReplyWriter(ReplySettings settings);
    virtual ~ReplyWriter() = default;

    // Each of these begins the reply if need be, and does nothing once it has ended. `message` is all that the choice has said so far.
    void begin();
    void advance(size_t index, const common_chat_msg & message, const std::vector<ScoredToken> & tokens);
    void finish(size_t index, const common_chat_msg & message, Finish reason, const std::string & stop_string);
    void fail(const common_json & error);
    void keep_alive();
    void report_progress(size_t index, const common_json & progress);

    // Adds one of llama.cpp's own keys, such as "timings", to the last event that has not been taken, and to the whole reply.
    void annotate(const std::string & key, const common_json & value);

    bool has_ended() const { return stage_ == ENDED; }
    std::string take_events();
    common_json whole() const;

    Usage usage;

  protected:
    virtual void on_begin() {}
    virtual void on_open(const Choice &, const Part &) {}
    virtual void on_add(const Choice & choice, const Part & part, const std::string & added) = 0;
    virtual void on_close(const Choice &, const Part &) {}
    virtual void on_finish(const Choice &) {}
    virtual void on_end() = 0;
    virtual void on_failure(const common_json & error) = 0;
    // An event that says nothing, if the protocol has one for this moment.
    virtual void on_idle(const Choice & choice) = 0;
    virtual common_json collected() const = 0;
    // Whether a comment serves to keep a stream alive. Some clients count only events.
    virtual bool pings_with_comments() const { return false; }
    virtual const char * last_line() const { return ""; }

    void emit(common_json event) { events_.push_back(std::move(event)); }
    const std::vector<Choice> & choices() const { return choices_; }

    const ReplySettings settings_;
    const int64_t created_;

  private:
    struct Written {
        size_t reasoning = 0, text = 0, calls = 0; // bytes, bytes and whole or open calls
        bool part_is_open = false;
    };

    void write(Choice & choice, const common_chat_msg & message, bool is_complete);
    void write_text(Choice & choice, Part::Kind kind, const std::string & text, size_t & n_written);
    void write_arguments(Choice & choice, const std::string & arguments);
    bool is_open(const Choice & choice, Part::Kind kind) const;
    void open(Choice & choice, Part part);
    void add(Choice & choice, const std::string & added);
    void close(Choice & choice);

    enum { NEW, BEGUN, ENDED } stage_ = NEW;
    std::vector<Choice> choices_;
    std::vector<Written> written_;
    std::vector<common_json> events_;
    std::string comments_;
    common_json annotations_ = common_json::object();
};

std::unique_ptr<ReplyWriter> chat_writer(ReplySettings settings);
std::unique_ptr<ReplyWriter> completion_writer(ReplySettings settings);
std::unique_ptr<ReplyWriter> responses_writer(ReplySettings settings, const common_json & request);
std::unique_ptr<ReplyWriter> anthropic_writer(ReplySettings settings);

} // namespace lh
