#pragma once

#include "chat.h"
#include "trie.h"

namespace lh {

// Keeps a request's texts from being read as special tokens. See marker_break.hpp.
class Markers {
  public:
    Markers(const llama_vocab * vocab, const std::string & template_source);

    // The messages and the template's variables.
    void escape_conversation(common_chat_templates_inputs & inputs) const;

    // Returns whether that changed any of them.
    bool escape_tools(std::vector<common_chat_tool> & tools) const;

    // The same for a handler's "messages", "tools", "functions" and "chat_template_kwargs".
    void escape_request(common_json & request) const;

  private:
    const common_trie & markers_for(const std::string & role) const { return role == "assistant" ? beyond_replies_ : all_; }
    std::string escape(const std::string & text) const;
    bool escape_serialized(std::string & json) const;

    // An assistant's turn keeps tags such as <think>: the model wrote them, and templates look for them.
    common_trie all_, beyond_replies_;
};

} // namespace lh
