#include "chat/results.hpp"

#include "chat/fields.hpp"

namespace lh {
namespace {

bool answers(const Json & result, const Json & call) {
    if (result.contains("tool_call_id")) {
        return result.at("tool_call_id") == field(call, "id");
    }
    return result.contains("name") && result.at("name") == field(field(call, "function"), "name");
}

// As they came, unless each of them says which call it answers.
std::vector<Json> in_order_of(const Json & calls, const std::vector<Json> & results) {
    std::vector<Json> ordered;
    for (const Json & result : results) {
        size_t place = 0;
        while (place < calls.size() && ((place < ordered.size() && !ordered[place].is_null()) || !answers(result, calls.at(place)))) {
            ++place;
        }
        if (place == calls.size()) {
            return results;
        }
        ordered.resize(std::max(ordered.size(), place + 1));
        ordered[place] = result;
    }
    for (size_t place = 0; place < ordered.size(); ++place) {
        if (ordered[place].is_null()) {
            ordered[place] = Json{ { "role", "tool" }, { "tool_call_id", field(calls.at(place), "id") }, { "content", "" } };
            tidy_object(ordered[place], "a result");
        }
    }
    return ordered;
}

} // namespace

void order_results(Json & messages) {
    Json ordered = Json::array();
    for (size_t index = 0; index < messages.size();) {
        const Json & calls = field(messages.at(index), "tool_calls");
        ordered.push_back(messages.at(index++));
        if (!calls.is_array() || calls.size() < 2) {
            continue;
        }
        std::vector<Json> results, others;
        for (; index < messages.size() && field(messages.at(index), "role") != "assistant"; ++index) {
            (field(messages.at(index), "role") == "tool" ? results : others).push_back(messages.at(index));
        }
        for (const std::vector<Json> & group : { in_order_of(calls, results), others }) {
            for (const Json & message : group) {
                ordered.push_back(message);
            }
        }
    }
    messages = std::move(ordered);
}

} // namespace lh
