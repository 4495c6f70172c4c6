#pragma once

// GBNF for a call's parameters, which models write in any order.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lh {

using RuleSink = std::function<std::string(const std::string & name, const std::string & rule)>;

// Each string is a piece of GBNF.
struct MemberList {
    std::vector<std::string> required, optional;
    std::string others;    // a member that the schema does not list; empty if there may be none
    std::string separator;
    std::string early_end; // may stand for the separator while a required member is missing; or empty
    bool may_repeat = false; // if false, only a long list's optional members may; read_reply drops what repeats
};

// Adds rules whose names start with `name`, which must be unique. Returns GBNF for the whole list.
std::string any_order(const MemberList & list, const std::string & name, const RuleSink & add_rule);

// GBNF for any name but these, without control characters and those of `forbidden`.
std::string other_name(const std::vector<std::string> & names, const std::vector<uint32_t> & forbidden, const std::string & name, const RuleSink & add_rule);


// As it is spelled inside a character class.
std::string class_member(uint32_t code_point);

} // namespace lh
