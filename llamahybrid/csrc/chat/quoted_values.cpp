#include "chat/quoted_values.hpp"

#include "chat/alternatives.hpp"
#include "common.h"

namespace lh {
namespace {

// If the quote is a special token, its letters are harmless, and a string may hold anything but a zero byte.
StringEnding ending_for(const std::string & quote, const common_peg_tokens & specials) {
    return { specials.token_id(quote) == LLAMA_TOKEN_NULL ? quote : std::string(1, '\0'), { "" }, false };
}

} // namespace

QuotedValues::QuotedValues(common_peg_parser_builder & p, const std::string & quote, const common_peg_tokens & specials) :
    rules_(p, "quoted-values"), strings_(ending_for(quote, specials), {}, rules_.add), quote_(rules_.tag(quote, specials)) {}

common_peg_parser QuotedValues::limited(const common_peg_parser & parser, const common_chat_schema_document_ptr & document, const common_chat_schema & schema) {
    const auto quoted = [&](const std::string & text) { return quote_ + " " + text + " " + quote_; };
    if (const auto * limits = dynamic_cast<const common_chat_schema_string *>(&schema)) {
        return rules_.with_grammar(parser, quoted(strings_.within(*limits)));
    }
    std::vector<std::string> options;
    for (const common_json & constant : Alternatives(schema).constants) {
        options.push_back(constant.is_string() ? quoted(strings_.exactly(constant.get<std::string>())) : gbnf_format_literal(constant.dump()));
    }
    if (!options.empty()) {
        return rules_.with_grammar(parser, string_join(options, " | "));
    }
    const common_chat_schema::type_set types = schema.value_types();
    const bool is_json = !types.has(common_chat_schema::TYPE_STRING) && !types.has(common_chat_schema::TYPE_ARRAY) && !types.has(common_chat_schema::TYPE_OBJECT);
    return is_json ? rules_.with_grammar(parser, rules_.json(document, schema)) : parser;
}

} // namespace lh
