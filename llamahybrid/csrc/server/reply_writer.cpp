#include "server/reply_writer.hpp"

#include "chat/fields.hpp"

#include <ctime>
#include <utility>

namespace lh {

std::string Choice::joined(Part::Kind kind) const {
    std::string text;
    for (const Part & part : parts) {
        text += part.kind == kind ? part.text : "";
    }
    return text;
}

size_t Choice::n_calls() const {
    return size_t(std::count_if(parts.begin(), parts.end(), [](const Part & part) { return part.kind == Part::CALL; }));
}

ReplyWriter::ReplyWriter(ReplySettings settings) : settings_(std::move(settings)), created_(std::time(nullptr)) {
    for (size_t index = 0; index < settings_.n_choices; ++index) {
        choices_.emplace_back().index = index;
        written_.push_back({ settings_.prefill.reasoning_content.size(), settings_.prefill.content.size(), 0, false });
    }
}

void ReplyWriter::begin() {
    if (stage_ == NEW) {
        stage_ = BEGUN;
        on_begin();
    }
}

void ReplyWriter::advance(size_t index, const common_chat_msg & message, const std::vector<ScoredToken> & tokens) {
    begin();
    if (Choice & choice = choices_.at(index); !has_ended() && choice.finish == Finish::NOT_YET) {
        choice.scored.insert(choice.scored.end(), tokens.begin(), tokens.end());
        write(choice, message, false);
    }
}

void ReplyWriter::finish(size_t index, const common_chat_msg & message, Finish reason, const std::string & stop_string) {
    begin();
    Choice & choice = choices_.at(index);
    if (has_ended() || choice.finish != Finish::NOT_YET) {
        return;
    }
    write(choice, message, true);
    choice.finish = reason;
    if (choice.n_calls() && !choice.is_cut_short()) {
        choice.finish = Finish::CALLS;
    }
    choice.stop_string = choice.finish == Finish::STOP_STRING ? stop_string : "";
    close(choice);
    on_finish(choice);
    if (std::none_of(choices_.begin(), choices_.end(), [](const Choice & each) { return each.finish == Finish::NOT_YET; })) {
        stage_ = ENDED;
        on_end();
    }
}

void ReplyWriter::fail(const Json & error) {
    begin();
    if (!has_ended()) {
        stage_ = ENDED;
        on_failure(error);
    }
}

void ReplyWriter::keep_alive() {
    begin();
    if (!has_ended() && !pings_with_comments()) {
        on_idle(choices_.front());
    }
    comments_ = events_.empty() ? ":\n\n" : "";
}

void ReplyWriter::report_progress(size_t index, const Json & progress) {
    begin();
    if (!has_ended() && choices_.at(index).finish == Finish::NOT_YET) {
        on_idle(choices_.at(index));
        annotate("prompt_progress", progress);
    }
}

void ReplyWriter::annotate(const std::string & key, const Json & value) {
    annotations_[key] = value;
    if (!events_.empty()) {
        events_.back()[key] = value;
    }
}

std::string ReplyWriter::take_events() {
    std::string text = std::exchange(comments_, "");
    for (const Json & event : events_) {
        text += event.contains("type") ? "event: " + event.at("type").get<std::string>() + "\n" : "";
        text += "data: " + event.dump_safe() + "\n\n";
    }
    text += has_ended() && !events_.empty() ? last_line() : "";
    events_.clear();
    return text;
}

Json ReplyWriter::whole() const {
    Json reply = collected();
    for (const auto & item : annotations_.items()) {
        reply[item.key()] = item.value();
    }
    return reply;
}

void ReplyWriter::write(Choice & choice, const common_chat_msg & message, bool is_complete) {
    Written & written = written_[choice.index];
    const auto & calls = message.tool_calls;
    // Until it has arguments, the last call's name may still grow.
    const size_t n_named = calls.size() - size_t(!calls.empty() && !is_complete && calls.back().arguments.empty());
    if (is_open(choice, Part::CALL)) {
        if (written.calls <= calls.size()) {
            write_arguments(choice, calls[written.calls - 1].arguments);
        }
        if (written.calls >= n_named && !is_complete) {
            return; // a part cannot be opened twice, so other text waits while this call may go on
        }
    }
    write_text(choice, Part::REASONING, message.reasoning_content, written.reasoning);
    write_text(choice, Part::TEXT, message.content, written.text);
    for (; written.calls < n_named; ++written.calls) {
        const common_chat_tool_call & call = calls[written.calls];
        if (!call.name.empty()) {
            open(choice, { Part::CALL, "", call.name, call.id });
            write_arguments(choice, call.arguments);
        } else if (!is_complete) {
            break;
        }
    }
}

void ReplyWriter::write_text(Choice & choice, Part::Kind kind, const std::string & text, size_t & n_written) {
    if (text.size() > n_written) {
        if (!is_open(choice, kind)) {
            open(choice, { kind, "", "", "" });
        }
        add(choice, text.substr(std::exchange(n_written, text.size())));
    }
}

void ReplyWriter::write_arguments(Choice & choice, const std::string & arguments) {
    if (const size_t n_written = choice.parts.back().text.size(); arguments.size() > n_written) {
        add(choice, arguments.substr(n_written));
    }
}

bool ReplyWriter::is_open(const Choice & choice, Part::Kind kind) const {
    return written_[choice.index].part_is_open && choice.parts.back().kind == kind;
}

void ReplyWriter::open(Choice & choice, Part part) {
    close(choice);
    choice.parts.push_back(std::move(part));
    written_[choice.index].part_is_open = true;
    on_open(choice, choice.parts.back());
}

void ReplyWriter::add(Choice & choice, const std::string & added) {
    choice.parts.back().text += added;
    on_add(choice, choice.parts.back(), added);
}

void ReplyWriter::close(Choice & choice) {
    if (is_open(choice, Part::CALL) && choice.parts.back().text.empty() && !choice.is_cut_short()) {
        add(choice, "{}");
    }
    if (std::exchange(written_[choice.index].part_is_open, false)) {
        on_close(choice, choice.parts.back());
    }
}

} // namespace lh
