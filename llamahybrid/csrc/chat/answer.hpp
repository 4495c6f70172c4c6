#pragma once

#include "chat.h"

#include <memory>

namespace lh {

// Finds a reply's answer: what follows its reasoning and comes before its tool calls. A caller's stop strings apply only there.
// One finder serves one reply, as it grows.
class AnswerFinder {
  public:
    AnswerFinder() = default;
    explicit AnswerFinder(const common_chat_session & session);

    // `position` counts the bytes of `text`, which is the reply so far.
    bool is_in_answer(const std::string & text, size_t position) const;

    bool may_stop(const std::string & stop, const std::string & text, size_t position) const;

  private:
    size_t end_of_reasoning(const std::string & text, size_t from) const;
    size_t answer_start(const std::string & text) const;
    size_t calls_start(const std::string & text) const;

    std::string generation_prompt_, opening_;
    std::vector<std::string> closings_, own_stops_;
    bool opened_by_prompt_ = false;
    std::shared_ptr<const common_peg_arena> parser_; // null if no tool can be called
    std::map<std::string, llama_token> parsers_tokens_;
    mutable size_t known_calls_start_ = std::string::npos;
};

} // namespace lh
