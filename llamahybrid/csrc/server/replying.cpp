#include "server/replying.hpp"

#include "build-info.h"
#include "chat/fields.hpp"
#include "server/reply_writer.hpp"
#include "server/stopping.hpp"

#include <optional>
#include <utility>

namespace lh {
namespace {

// How many of the likeliest tokens to give with each token; nothing if no logprobs are asked for.
std::optional<int> n_likeliest(const Json & fields, const task_params & params) {
    const Json & asked = field(fields, "logprobs");
    const bool is_chat = params.res_type != TASK_RESPONSE_TYPE_OAI_CMPL;
    if (is_chat ? asked != true : !asked.is_number_integer()) {
        return params.sampling.n_probs > 0 ? std::optional<int>(params.sampling.n_probs) : std::nullopt;
    }
    const int count = is_chat ? fields.value("top_logprobs", 0) : asked.get<int>();
    if (count < 0) {
        refuse(is_chat ? "top_logprobs" : "logprobs", "must not be negative");
    }
    return count;
}

// Codex takes a 400 for a fault of its own. It compacts only when a stream fails, as OpenAI's streams do for this cause.
bool reads_overflow_from_stream(const server_http_req & http) {
    return std::any_of(http.headers.begin(), http.headers.end(), [](const auto & header) {
        return is_among(lower_case(header.first), { "originator", "user-agent" }) && lower_case(header.second).rfind("codex", 0) == 0;
    });
}

Json too_long(int n_tokens, int n_ctx) {
    server_task_result_error error;
    error.err_type = ERROR_TYPE_EXCEED_CONTEXT_SIZE;
    error.n_prompt_tokens = n_tokens;
    error.n_ctx = n_ctx;
    return error.to_json();
}

class Replying {
  public:
    Replying(const CompletionRequest & request, std::vector<server_task> tasks, server_response_reader & reader) :
        reader_(reader), vocab_(request.vocab), params_(tasks.at(0).params), own_stops_(request.session.additional_stops()),
        n_likeliest_(n_likeliest(request.fields, params_)) {
        int longest = 0, n_prompt = 0;
        for (server_task & task : tasks) {
            n_prompt += choices_.size() % size_t(params_.n_cmpl) == 0 ? task.n_tokens() : 0;
            longest = std::max(longest, task.n_tokens());
            add_choice(task, request.fields.at("prompt"));
            for (server_task & child : task.child_tasks) {
                add_choice(child, request.fields.at("prompt"));
            }
        }
        writer_ = new_writer(request);
        writer_->usage.prompt = n_prompt;
        if (longest >= request.n_ctx) {
            error_ = too_long(longest, request.n_ctx);
        } else {
            reader.post_tasks(std::move(tasks), request.session);
        }
    }

    ReplyWriter & writer() { return *writer_; }
    const task_params & params() const { return params_; }
    const Json & error() const { return error_; }

    // Takes one result, or sets the error. False if it gave up first; it asks that once a second.
    bool receive(const std::function<bool()> & gives_up) {
        try {
            const server_task_result_ptr result = reader_.next(gives_up);
            if (!result) {
                return false;
            }
            if (result->is_error()) {
                error_ = result->to_json();
            } else if (auto * last = dynamic_cast<server_task_result_cmpl_final *>(result.get())) {
                take_last(*last);
            } else {
                take_partial(dynamic_cast<server_task_result_cmpl_partial &>(*result));
            }
        } catch (const std::exception & failure) {
            reader_.stop();
            error_ = format_error_response(failure.what(), ERROR_TYPE_SERVER);
        }
        return true;
    }

  private:
    struct Progress {
        common_chat_msg unparsed; // all its text is content
        TokenQueue tokens;
        int n_prompt = 0, n_cached = 0;
    };

    void add_choice(server_task & task, const Json & prompts) {
        const size_t number = choices_.size() / size_t(params_.n_cmpl);
        const Json & prompt = prompts.is_array() && number < prompts.size() ? prompts.at(number) : prompts;
        choices_.emplace_back().tokens = TokenQueue(prompt.is_string() ? count_characters(prompt) : 0);
        choices_.back().n_prompt = task.n_tokens();
        task.params.sampling.n_probs = n_likeliest_ ? std::max(1, *n_likeliest_) : 0;
    }

    std::unique_ptr<ReplyWriter> new_writer(const CompletionRequest & request) const {
        ReplySettings settings;
        settings.id = params_.oaicompat_cmpl_id;
        settings.model = params_.oaicompat_model;
        settings.fingerprint = llama_build_info();
        settings.n_choices = choices_.size();
        settings.prefill = request.session.msg();
        settings.with_logprobs = n_likeliest_.has_value();
        settings.logprobs_after_sampling = params_.post_sampling_probs;
        settings.with_usage_chunk = params_.include_usage;
        if (params_.res_type == TASK_RESPONSE_TYPE_OAI_CHAT) {
            return chat_writer(settings);
        }
        if (params_.res_type == TASK_RESPONSE_TYPE_OAI_CMPL) {
            return completion_writer(settings);
        }
        if (choices_.size() > 1) {
            refuse("n", "must be 1, as this route gives one reply");
        }
        return params_.res_type == TASK_RESPONSE_TYPE_ANTHROPIC ? anthropic_writer(settings) : responses_writer(settings, Json::parse(request.http.body));
    }

    const common_chat_msg & message(size_t index) const {
        return params_.res_type == TASK_RESPONSE_TYPE_OAI_CMPL ? choices_[index].unparsed : reader_.states[index].chat_msg;
    }

    void score(size_t index, const completion_token_output & output) {
        ScoredToken token = { { output.tok, output.piece, output.prob }, {}, 0 };
        for (size_t rank = 0; rank < std::min(output.probs.size(), size_t(*n_likeliest_)); ++rank) {
            const auto & other = output.probs[rank];
            token.likeliest.push_back({ other.tok, other.txt.empty() ? common_token_to_piece(vocab_, other.tok, true) : other.txt, other.prob });
        }
        choices_[index].tokens.add(std::move(token));
    }

    // A prompt counts once, however many choices it has. The prompt cache may have put other tokens into it.
    template <typename Result> void count_prompt(const Result & result) {
        if (result.index % size_t(params_.n_cmpl) == 0) {
            Progress & choice = choices_.at(result.index);
            writer_->usage.prompt += result.n_prompt_tokens - std::exchange(choice.n_prompt, result.n_prompt_tokens);
            writer_->usage.cached += result.n_prompt_tokens_cache - std::exchange(choice.n_cached, result.n_prompt_tokens_cache);
        }
    }

    void take_partial(const server_task_result_cmpl_partial & result) {
        count_prompt(result);
        if (result.is_begin) {
            return;
        }
        Progress & choice = choices_.at(result.index);
        if (result.is_progress) {
            writer_->report_progress(result.index, result.progress.to_json());
        } else {
            choice.unparsed.content += result.content.text;
            if (n_likeliest_) {
                score(result.index, result.prob_output);
            }
            writer_->advance(result.index, message(result.index), choice.tokens.take(choice.unparsed.content.size()));
        }
        if (params_.timings_per_token && result.stats.is_set()) {
            writer_->annotate("timings", result.stats.to_json());
        }
    }

    Finish finish_of(const server_task_result_cmpl_final & result) const {
        if (result.stop == STOP_TYPE_WORD && !std::count(own_stops_.begin(), own_stops_.end(), result.stopping_word)) {
            return Finish::STOP_STRING;
        }
        return result.stop == STOP_TYPE_WORD || result.stop == STOP_TYPE_EOS ? Finish::END_OF_TURN : result.truncated ? Finish::CONTEXT_FULL : Finish::MAX_TOKENS;
    }

    void take_last(server_task_result_cmpl_final & result) {
        Progress & choice = choices_.at(result.index);
        choice.unparsed.content += result.content.text;
        for (size_t at = 0; !params_.stream && at < result.probs_output.size(); ++at) {
            score(result.index, result.probs_output[at]);
        }
        if (result.stop == STOP_TYPE_EOS) {
            choice.tokens.drop_last();
        }
        const common_chat_msg & said = message(result.index);
        count_prompt(result);
        writer_->usage.generated += result.n_decoded;
        writer_->usage.reasoning += std::min(result.n_decoded, int(common_tokenize(vocab_, said.reasoning_content, false, true).size()));
        writer_->advance(result.index, said, result.stop == STOP_TYPE_WORD ? choice.tokens.take(choice.unparsed.content.size()) : choice.tokens.take());
        writer_->finish(result.index, said, finish_of(result), result.stopping_word);
        if (result.stats.is_set()) {
            writer_->annotate("timings", result.stats.to_json());
        }
        if (result.verbose) {
            writer_->annotate("__verbose", result.to_json_non_oaicompat());
        }
    }

    server_response_reader & reader_;
    const llama_vocab * vocab_;
    const task_params params_;
    const std::vector<std::string> own_stops_; // the template's
    const std::optional<int> n_likeliest_;
    std::vector<Progress> choices_;
    std::unique_ptr<ReplyWriter> writer_;
    Json error_;
};

// The next events of a stream, or a ping after a silence. False if they are its last.
bool next_events(Replying & replying, server_res_spipe & response, std::string & output) {
    const int64_t interval_ms = int64_t(replying.params().sse_ping_interval) * 1000, start = ggml_time_ms();
    const auto ping_is_due = [&] { return interval_ms > 0 && ggml_time_ms() - start >= interval_ms; };
    ReplyWriter & writer = replying.writer();
    while ((output = writer.take_events()).empty() && !writer.has_ended()) {
        if (!replying.error().is_null()) {
            writer.fail(replying.error());
        } else if (server_is_stopping) {
            writer.fail(format_error_response("the server is stopping", ERROR_TYPE_UNAVAILABLE));
        } else if (response.should_stop()) {
            return false;
        } else if (ping_is_due()) {
            writer.keep_alive();
        } else {
            replying.receive([&] { return response.should_stop() || ping_is_due(); });
        }
    }
    return !writer.has_ended();
}

} // namespace

void queue_choices_apart(std::vector<server_task> & tasks, int n_slots) {
    std::vector<server_task> queued;
    for (server_task & task : tasks) {
        std::vector<server_task> children;
        if (int(task.child_tasks.size()) >= n_slots) {
            children.swap(task.child_tasks);
        }
        queued.push_back(std::move(task));
        for (server_task & child : children) {
            child.id_parent = -1;
            queued.push_back(std::move(child));
        }
    }
    tasks.swap(queued);
}

bool has_writer(task_response_type type) {
    return type != TASK_RESPONSE_TYPE_NONE && type != TASK_RESPONSE_TYPE_OAI_ASR;
}

void reply(const CompletionRequest & request, std::vector<server_task> tasks, server_response_reader & reader, server_res_spipe & response) {
    const auto replying = std::make_shared<Replying>(request, std::move(tasks), reader);
    const bool streams = replying->params().stream;
    if (streams && replying->error().is_null()) {
        replying->receive([] { return true; }); // an error in the first second can still have its status
    }
    while (!streams && replying->error().is_null() && !replying->writer().has_ended()) {
        if (!replying->receive(request.http.should_stop)) {
            return;
        }
    }
    const bool fails_in_stream = streams && replying->params().res_type == TASK_RESPONSE_TYPE_OAI_RESP && reads_overflow_from_stream(request.http);
    if (!replying->error().is_null() && !fails_in_stream) {
        response.status = replying->error().value("code", 500);
        response.data = safe_json_to_str({ { "error", replying->error() } });
    } else if (streams) {
        replying->writer().begin();
        response.content_type = "text/event-stream";
        response.set_next([replying, &response](std::string & output) { return next_events(*replying, response, output); });
    } else {
        response.data = safe_json_to_str(replying->writer().whole());
    }
}

} // namespace lh
