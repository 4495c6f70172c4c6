#include "chat/markers.hpp"

#include "chat/fields.hpp"
#include "chat/marker_break.hpp"

namespace lh {
namespace {

// Where llama-cpp-python's handlers put an image.
constexpr const char * MEDIA_MARKER = "<__media__>";

std::string with_breaks(const std::string & text, const common_trie & markers) {
    // A marker's start is broken at the text's end too, as the template may trim it and join it to the next.
    const std::string_view trimmed = std::string_view(text).substr(0, text.find_last_not_of(" \t\r\n\f\v") + 1);
    std::string escaped;
    bool after_marker_start = false;
    for (size_t at = 0; at < text.size(); ++at) {
        if ((text[at] & 0xC0) != 0x80) { // a character begins here
            escaped += after_marker_start ? MARKER_BREAK : "";
            after_marker_start = markers.check_at(trimmed, at) != common_trie::NO_MATCH;
        }
        escaped += text[at];
    }
    return escaped += after_marker_start ? MARKER_BREAK : "";
}

// In every string and key.
Json escape_json(const Json & value, const common_trie & markers) {
    if (!value.is_array() && !value.is_object()) {
        return value.is_string() ? Json(with_breaks(value.get<std::string>(), markers)) : value;
    }
    Json escaped = value.is_array() ? Json::array() : Json::object();
    for (const auto & [key, item] : value.items()) {
        if (value.is_array()) {
            escaped.push_back(escape_json(item, markers));
        } else {
            escaped[with_breaks(key, markers)] = escape_json(item, markers);
        }
    }
    return escaped;
}

// A template's variable such as eos_token is meant as a marker.
bool names_token(const std::string & variable) {
    return string_ends_with(variable, "_token");
}

} // namespace

Markers::Markers(const llama_vocab * vocab, const std::string & template_source) {
    const auto add = [&](const std::string & marker, bool is_tag) {
        all_.insert(marker);
        if (!is_tag) {
            beyond_replies_.insert(marker);
        }
    };
    add(std::string(MARKER_BREAK), false); // so that a text which holds one keeps it
    add(MEDIA_MARKER, false);
    const llama_token n_tokens = vocab ? llama_vocab_n_tokens(vocab) : 0;
    for (llama_token token = 0; token < n_tokens; ++token) {
        const llama_token_attr kind = llama_vocab_get_attr(vocab, token);
        if (!(kind & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN | LLAMA_TOKEN_ATTR_USER_DEFINED))) {
            continue;
        }
        const std::string text = llama_vocab_get_text(vocab, token);
        if (!(kind & LLAMA_TOKEN_ATTR_USER_DEFINED) || string_starts_with(text, "<|") || string_ends_with(text, "|>")) {
            add(text, is_among(text, { "<think>", "</think>" }));
        } else if (text.find_first_of("<[") != std::string::npos && template_source.find(text) != std::string::npos) {
            add(text, true); // other added tokens, such as Gemma's for HTML, are ordinary words
        }
    }
}

std::string Markers::escape(const std::string & text) const {
    return with_breaks(text, all_);
}

// It is parsed, as some clients write < as \u003c. If nothing changes, it keeps its own spelling.
bool Markers::escape_serialized(std::string & json) const {
    const Json value = Json::parse_no_throw(json);
    const std::string plain = value.is_discarded() ? json : value.dump();
    const std::string escaped = value.is_discarded() ? escape(json) : escape_json(value, all_).dump();
    if (escaped != plain) {
        json = escaped;
    }
    return escaped != plain;
}

void Markers::escape_conversation(common_chat_templates_inputs & inputs) const {
    for (common_chat_msg & turn : inputs.messages) {
        const common_trie & markers = markers_for(turn.role);
        turn.content = with_breaks(turn.content, markers);
        turn.reasoning_content = with_breaks(turn.reasoning_content, markers);
        for (common_chat_msg_content_part & part : turn.content_parts) {
            part.text = part.type == "media_marker" ? part.text : with_breaks(part.text, markers);
            part.name = escape(part.name);
        }
        for (common_chat_tool_call & call : turn.tool_calls) {
            call.name = escape(call.name);
            call.id = escape(call.id);
            escape_serialized(call.arguments);
        }
        turn.tool_name = escape(turn.tool_name);
        turn.tool_call_id = escape(turn.tool_call_id);
        escape_serialized(turn.extra_json);
    }
    for (auto & [name, value] : inputs.chat_template_kwargs) {
        if (!names_token(name)) {
            escape_serialized(value);
        }
    }
}

bool Markers::escape_tools(std::vector<common_chat_tool> & tools) const {
    bool changed = false;
    for (common_chat_tool & tool : tools) {
        for (std::string * text : { &tool.name, &tool.description }) {
            const size_t size = text->size();
            *text = escape(*text);
            changed |= text->size() != size;
        }
        changed |= escape_serialized(tool.parameters);
    }
    return changed;
}

void Markers::escape_request(Json & request) const {
    for (Json & message : request.at("messages")) {
        if (!message.is_object()) {
            continue;
        }
        const std::string role = field(message, "role").is_string() ? message.at("role").get<std::string>() : "";
        for (const auto & [key, value] : message.items()) {
            value = escape_json(value, is_among(key, { "content", "reasoning_content" }) ? markers_for(role) : all_);
        }
    }
    for (const char * key : { "tools", "functions" }) {
        request[key] = escape_json(request.at(key), all_);
    }
    for (const auto & [name, value] : request.at("chat_template_kwargs").items()) {
        value = names_token(name) ? value : escape_json(value, all_);
    }
}

} // namespace lh
