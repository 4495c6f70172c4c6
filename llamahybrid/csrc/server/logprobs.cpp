#include "server/logprobs.hpp"

#include "chat/fields.hpp"
#include "server-common.h"

#include <cmath>

namespace lh {
namespace {

bool continues_character(char byte) {
    return (byte & 0xC0) == 0x80;
}

// JSON has no infinity, and OpenAI gives this number for it.
double logprob(const Candidate & token) {
    return std::max(std::log(double(token.probability)), -9999.0);
}

// A part of a character is written as \xc3, after the prefix.
std::string spelled(const Candidate & token, std::string prefix) {
    if (is_valid_utf8(token.bytes)) {
        return token.bytes;
    }
    for (const unsigned char byte : token.bytes) {
        prefix += string_format("\\x%02x", byte);
    }
    return prefix;
}

Json chat_entry(const Candidate & token, bool after_sampling) {
    Json entry = { { "id", token.id }, { "token", spelled(token, "") }, { "bytes", std::vector<unsigned char>(token.bytes.begin(), token.bytes.end()) } };
    entry[after_sampling ? "prob" : "logprob"] = after_sampling ? double(token.probability) : logprob(token);
    return entry;
}

} // namespace

size_t count_characters(const std::string & utf8) {
    return utf8.size() - size_t(std::count_if(utf8.begin(), utf8.end(), continues_character));
}

void TokenQueue::add(ScoredToken token) {
    const std::string & bytes = token.chosen.bytes;
    token.offset = n_characters_ - size_t(n_characters_ > 0 && !bytes.empty() && continues_character(bytes[0]));
    n_characters_ += count_characters(bytes);
    waiting_.push_back(std::move(token));
}

void TokenQueue::drop_last() {
    if (!waiting_.empty()) {
        waiting_.pop_back();
    }
}

std::vector<ScoredToken> TokenQueue::take(size_t n_bytes) {
    auto end = waiting_.begin();
    for (; end != waiting_.end() && n_bytes_taken_ < n_bytes; ++end) {
        n_bytes_taken_ += end->chosen.bytes.size();
    }
    std::vector<ScoredToken> taken(waiting_.begin(), end);
    waiting_.erase(waiting_.begin(), end);
    return taken;
}

Json chat_logprobs(const std::vector<ScoredToken> & tokens, bool after_sampling) {
    Json content = Json::array();
    for (const ScoredToken & token : tokens) {
        Json entry = chat_entry(token.chosen, after_sampling), likeliest = Json::array();
        for (const Candidate & candidate : token.likeliest) {
            likeliest.push_back(chat_entry(candidate, after_sampling));
        }
        entry[after_sampling ? "top_probs" : "top_logprobs"] = likeliest;
        content.push_back(entry);
    }
    return { { "content", content }, { "refusal", nullptr } };
}

Json completion_logprobs(const std::vector<ScoredToken> & tokens) {
    Json columns = { { "tokens", Json::array() }, { "token_logprobs", Json::array() }, { "top_logprobs", Json::array() }, { "text_offset", Json::array() } };
    for (const ScoredToken & token : tokens) {
        Json top = Json::object();
        for (const Candidate & candidate : token.likeliest) {
            if (const std::string key = spelled(candidate, "bytes:"); !top.contains(key)) {
                top[key] = logprob(candidate);
            }
        }
        const std::string chosen = spelled(token.chosen, "bytes:");
        top[chosen] = logprob(token.chosen);
        columns["tokens"].push_back(chosen);
        columns["token_logprobs"].push_back(logprob(token.chosen));
        columns["top_logprobs"].push_back(top);
        columns["text_offset"].push_back(token.offset);
    }
    return columns;
}

} // namespace lh
