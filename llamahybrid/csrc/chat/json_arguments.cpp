#include "chat/json_arguments.hpp"

#include "chat/alternatives.hpp"
#include "chat/any_order.hpp"
#include "common.h"

#include <algorithm>
#include <typeinfo>

namespace lh {
namespace {

constexpr int MAX_COUNTED_ITEMS = 100;
constexpr const char * COMMA = R"("," space)";

// A subclass holds more limits, which only the converter knows.
template <typename Node> const Node * plain(const common_chat_schema & schema) {
    return typeid(schema) == typeid(Node) ? static_cast<const Node *>(&schema) : nullptr;
}

// Writes the rules on the way to each object, and leaves the others to the converter.
class ArgumentRules {
  public:
    ArgumentRules(const common_grammar_builder & builder, const std::string & prefix) : builder_(builder), prefix_(prefix) {}

    std::string write(const common_chat_schema & root) {
        const std::string first = value(root);
        while (!unwritten_.empty()) {
            const common_chat_schema & shape = *unwritten_.back();
            unwritten_.pop_back();
            const auto * object = plain<common_chat_schema_object>(shape);
            builder_.add_rule(names_.at(&shape), object ? R"("{" space )" + members(*object) + R"( space "}")" : R"("[" space )" + items(shape) + R"( space "]")");
        }
        return first;
    }

  private:
    std::string new_name() { return prefix_ + "-" + std::to_string(n_names_++); }

    static bool is_ours(const common_chat_schema * shape) {
        const auto * array = plain<common_chat_schema_array>(*shape);
        return array ? std::max(array->min_items, array->max_items) <= MAX_COUNTED_ITEMS : plain<common_chat_schema_object>(*shape) || plain<common_chat_schema_tuple>(*shape);
    }

    std::string value(const common_chat_schema & schema) {
        const Alternatives alternatives(schema);
        if (std::none_of(alternatives.shapes.begin(), alternatives.shapes.end(), is_ours)) {
            return builder_.add_schema(new_name(), schema);
        }
        std::vector<std::string> options;
        for (const common_json & constant : alternatives.constants) {
            options.push_back(gbnf_format_literal(constant.dump()));
        }
        for (const common_chat_schema * shape : alternatives.shapes) {
            options.push_back(rule_of(*shape));
        }
        return builder_.add_rule(new_name(), string_join(options, " | "));
    }

    static std::string key(const std::string & name) { return gbnf_format_literal(common_json::make(name).dump()) + R"( space ":" space )"; }

    std::string rule_of(const common_chat_schema & shape) {
        std::string & name = names_[&shape];
        if (name.empty() && is_ours(&shape)) {
            name = new_name();
            unwritten_.push_back(&shape);
        } else if (name.empty()) {
            name = builder_.add_schema(new_name(), shape);
        }
        return name;
    }

    std::string members(const common_chat_schema_object & object) {
        MemberList list;
        list.separator = COMMA;
        std::vector<std::string> listed;
        for (const common_chat_schema_property & property : object.properties) {
            const std::string member = key(property.name) + value(*property.schema);
            (property.required ? list.required : list.optional).push_back(builder_.add_rule(new_name(), member));
            listed.push_back(property.name);
        }
        if (object.additional_properties) {
            const std::string other = listed.empty() ? builder_.add_schema(new_name(), common_chat_schema_string()) :
                R"("\"" )" + other_name(listed, { '"', '\\' }, new_name(), builder_.add_rule) + R"( "\"")";
            list.others = other + R"( space ":" space )" + value(*object.additional_properties);
        }
        return any_order(list, new_name(), builder_.add_rule);
    }

    std::string items(const common_chat_schema & shape) {
        if (const auto * tuple = plain<common_chat_schema_tuple>(shape)) {
            std::vector<std::string> each;
            for (const common_chat_schema_ptr & item : tuple->items) {
                each.push_back(value(*item));
            }
            return string_join(each, std::string(" ") + COMMA + " ");
        }
        const auto & array = static_cast<const common_chat_schema_array &>(shape);
        if (array.max_items == 0) {
            return "";
        }
        const std::string item = value(*array.items);
        const std::string count = "{" + std::to_string(std::max(array.min_items - 1, 0)) + "," + (array.max_items < 0 ? "" : std::to_string(array.max_items - 1)) + "}";
        const std::string list = item + (array.max_items == 1 ? "" : " " + builder_.add_rule(new_name(), COMMA + (" " + item)) + count);
        return array.min_items ? list : "(" + list + ")?";
    }

    const common_grammar_builder & builder_;
    const std::string prefix_;
    size_t n_names_ = 0;
    std::map<const common_chat_schema *, std::string> names_;
    std::vector<const common_chat_schema *> unwritten_;
};

} // namespace

std::string add_arguments(const common_grammar_builder & builder, const std::string & name, const common_chat_schema & schema) {
    return ArgumentRules(builder, name).write(schema);
}

} // namespace lh
