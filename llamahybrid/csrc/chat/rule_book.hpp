#pragma once

// llama.cpp derives a reply's grammar from its parser. This lets a part of the parser bring a grammar of its own.

#include "chat/any_order.hpp"
#include "json-schema-to-grammar.h"
#include "peg-parser.h"

namespace lh {

// Reads nothing and allows nothing, but the grammar defines these rules and knows these tokens.
inline common_peg_parser declared(common_peg_parser_builder & p, const std::vector<common_peg_parser> & parsers) {
    const common_peg_parser never = p.choice();
    return p.gbnf(p.optional(never + p.sequence(parsers)), "");
}

class RuleBook {
  public:
    RuleBook(common_peg_parser_builder & builder, const std::string & name) : p(builder), name_(name) {}
    RuleBook(const RuleBook &) = delete;

    const RuleSink add = [this](const std::string & name, const std::string & rule) { return rules_.emplace(name, rule).first->first; };

    std::string new_name() { return name_ + "-" + std::to_string(n_names_++); }

    // A rule for the JSON of one of the document's values.
    std::string json(const common_chat_schema_document_ptr & document, const common_chat_schema & schema) {
        const std::string name = new_name();
        parts_.push_back(p.rule(name, p.schema(p.eps(), "tool-" + name, document, schema)));
        return name;
    }

    // GBNF for a tag, which may be a special token.
    std::string tag(const std::string & text, const common_peg_tokens & specials) {
        const llama_token token = specials.token_id(text);
        parts_.push_back(p.token(text));
        return token == LLAMA_TOKEN_NULL ? gbnf_format_literal(text) : "<[" + std::to_string(token) + "]>";
    }

    // `parser`, with `grammar` in the place of its own.
    common_peg_parser with_grammar(const common_peg_parser & parser, const std::string & grammar) {
        return p.gbnf(parser, add(new_name(), grammar)) + declared(p, { p.ref(name_) });
    }

    // Call it last. The rules go in as one text, since there may be tens of thousands.
    void close() {
        std::string text = "\"\"";
        for (const auto & [name, rule] : rules_) {
            text += "\n" + name + " ::= " + rule;
        }
        p.rule(name_, p.gbnf(p.sequence(parts_), text));
    }

  private:
    common_peg_parser_builder & p;
    const std::string name_;
    std::map<std::string, std::string> rules_;
    std::vector<common_peg_parser> parts_;
    size_t n_names_ = 0;
};

} // namespace lh
