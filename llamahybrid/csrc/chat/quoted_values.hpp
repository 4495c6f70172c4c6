#pragma once

// For Gemma 4, whose calls are like JSON but for the strings: those stand between two tags, without escapes.

#include "chat/raw_strings.hpp"
#include "chat/rule_book.hpp"

namespace lh {

class QuotedValues {
  public:
    QuotedValues(common_peg_parser_builder & p, const std::string & quote, const common_peg_tokens & specials);

    // `parser` reads any value. This holds it to a schema that is no object, array or union.
    common_peg_parser limited(const common_peg_parser & parser, const common_chat_schema_document_ptr & document, const common_chat_schema & schema);

    // Call it last.
    void close() { rules_.close(); }

  private:
    RuleBook rules_;
    RawStrings strings_;
    std::string quote_;
};

} // namespace lh
