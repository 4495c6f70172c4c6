#pragma once

// The parser and the grammar of a call's arguments, for templates that write each between tags, and strings without quotes.

#include "chat-peg-parser.h"
#include "chat/rule_book.hpp"

namespace lh {

struct TaggedSyntax {
    std::string before_name, before_value;
    std::string after_value;       // if it starts with a newline, the model may leave that out
    std::string end;               // what follows the last argument
    bool spells_as_python = false; // whether None, True and False are such values even where a string would fit
};

// A parser has a rule of this name if it reads tagged arguments.
inline constexpr const char * TAGGED_ARGUMENTS_RULE = "tagged-arguments";

// By the tools' indices; none if the syntax lacks a tag. `tags` are the template's special tokens, which a string may hold.
std::map<size_t, common_peg_parser> tagged_arguments(common_chat_peg_builder & p, const TaggedSyntax & syntax, const common_json & tools,
                                                     const common_peg_tokens & specials = {}, const std::vector<std::string> & tags = {});

} // namespace lh
