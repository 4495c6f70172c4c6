#include "chat/tagged_arguments.hpp"

#include "chat/alternatives.hpp"
#include "chat/raw_strings.hpp"
#include "common.h"
#include "grammar/code_points.hpp"
#include "parsers/parsers.h"

namespace lh {
namespace {

using Parser = common_peg_parser;
using Schema = common_chat_schema;

const std::map<std::string, std::string> PYTHON_WORDS = { { "null", "None" }, { "true", "True" }, { "false", "False" } };

bool is_python_word(const std::string & text) {
    return text == "None" || text == "True" || text == "False";
}

// The JSON texts of the values that have no parts: constants, null and the booleans.
std::vector<std::string> words_of(const Alternatives & alternatives) {
    std::vector<std::string> words;
    for (const common_json & constant : alternatives.constants) {
        if (!constant.is_string()) {
            words.push_back(constant.dump());
        }
    }
    for (const Schema * shape : alternatives.shapes) {
        if (shape->value_types().has(Schema::TYPE_NULL)) {
            words.push_back("null");
        }
        if (shape->value_types().has(Schema::TYPE_BOOLEAN)) {
            words.insert(words.end(), { "true", "false" });
        }
    }
    return words;
}

// The parser takes any of a tool's parameters at any place; the grammar says which may come. Both end a value at the same byte.
class TaggedArguments {
  public:
    TaggedArguments(common_chat_peg_builder & builder, RuleBook & rules, const TaggedSyntax & syntax, const StringEnding & ending, const std::map<std::string, int> & tokens) :
        p(builder), rules_(rules), syntax_(syntax), strings_(ending, tokens, rules_.add), close_(p.eps()), string_(p.eps()) {
        const Parser tag = p.literal(ending.tag), next = p.peek(p.literal(syntax.before_name) | syntax.end);
        const Parser start = ending.on_own_line ? ("\n" + tag) | tag : tag;
        const Parser closing = start + p.chars("[ \\t\\r\\n]", 0) + next;
        close_ = p.tool_arg_close(closing);
        string_ = p.tool_arg_string_value(p.until(start) + p.zero_or_more(p.negate(closing) + p.any() + p.until(start))) + close_;
        rules_.add("tagged-close", gbnf_format_literal(ending.tag) + R"( [ \t\n]{0,12})");
    }

    Parser of(const common_json & function) {
        document_ = std::make_shared<const common_chat_schema_document>(common_chat_schema_from_json(common_chat_tool_parameters(function)));
        const Alternatives roots(*document_->root);
        std::map<std::string, Alternatives> parameters;
        Alternatives others;
        std::vector<std::string> lists;
        bool has_required = false;
        for (const Schema * root : roots.shapes) {
            const auto * object = dynamic_cast<const common_chat_schema_object *>(root);
            const common_chat_schema_object & shape = object ? *object : any_object();
            for (const common_chat_schema_property & property : shape.properties) {
                parameters[property.name].add(*property.schema);
                has_required |= property.required;
            }
            if (shape.additional_properties) {
                others.add(*shape.additional_properties);
            }
            lists.push_back(list_rule(shape));
        }

        Parser argument = p.choice();
        for (const auto & [name, alternatives] : parameters) {
            argument |= argument_parser(p.literal(name), alternatives);
        }
        if (!others.shapes.empty() || !others.constants.empty()) {
            argument |= argument_parser(p.until(syntax_.before_value), others);
        }
        // A model that closes the call too early is made to go on with what is missing.
        const Parser early_end = has_required ? p.optional(p.literal(syntax_.end) + p.negate(p.end()) + p.peek(p.literal(syntax_.before_name))) : p.eps();
        return rules_.with_grammar(p.zero_or_more(early_end + argument), lists.empty() ? R"("")" : string_join(lists, " | "));
    }

  private:
    static const common_chat_schema_object & any_object() {
        static const common_chat_schema_object object = [] {
            common_chat_schema_object made;
            made.additional_properties = std::make_unique<common_chat_schema_any>();
            return made;
        }();
        return object;
    }

    static bool may_be_string(const Alternatives & alternatives) {
        return std::any_of(alternatives.shapes.begin(), alternatives.shapes.end(), [](const Schema * shape) { return shape->value_types().has(Schema::TYPE_STRING); });
    }

    std::vector<std::string> spellings_of(const Alternatives & alternatives) const {
        std::vector<std::string> spellings;
        for (const std::string & word : words_of(alternatives)) {
            spellings.push_back(word);
            if (PYTHON_WORDS.count(word) && (syntax_.spells_as_python || !may_be_string(alternatives))) {
                spellings.push_back(PYTHON_WORDS.at(word));
            }
        }
        return spellings;
    }

    Parser argument_parser(const Parser & name, const Alternatives & alternatives) {
        Schema::type_set types;
        for (const Schema * shape : alternatives.shapes) {
            types |= shape->value_types();
        }
        Parser typed = p.choice();
        const auto add = [&](const Parser & json) { typed |= p.tool_arg_json_value(json) + close_; };
        for (const common_json & constant : alternatives.constants) {
            if (constant.is_string()) {
                types.add(Schema::TYPE_STRING);
                const std::string text = constant.get<std::string>();
                if (is_python_word(text) || !common_json::parse_no_throw(text).is_discarded()) {
                    typed |= p.tool_arg_string_value(p.literal(text)) + close_;
                }
            }
        }
        for (const std::string & spelling : spellings_of(alternatives)) {
            add(p.literal(spelling));
        }
        if (types.has(Schema::TYPE_NUMBER)) {
            add(p.json_number());
        } else if (types.has(Schema::TYPE_INTEGER)) {
            add(p.optional(p.literal("-")) + (p.literal("0") | p.chars("[0-9]")));
        }
        if (types.has(Schema::TYPE_ARRAY)) {
            add(p.json_array());
        }
        if (types.has(Schema::TYPE_OBJECT)) {
            add(p.json_object());
        }
        // A text that may still turn out to be a string cannot be streamed as anything else.
        const Parser word = p.atomic(p.choice({ p.literal("None"), p.literal("True"), p.literal("False") }));
        const Parser value = types.has(Schema::TYPE_STRING) ? p.atomic(typed) | string_ : p.tool_arg_json_value(word | p.json()) + close_;
        return p.tool_arg(p.tool_arg_open(syntax_.before_name + p.tool_arg_name(name) + syntax_.before_value) + value);
    }

    std::string list_rule(const common_chat_schema_object & object) {
        MemberList list;
        list.separator = R"("")";
        list.early_end = gbnf_format_literal(syntax_.end);
        list.may_repeat = true; // or the repeated value would be forced into another parameter
        std::vector<std::string> names;
        for (const common_chat_schema_property & property : object.properties) {
            (property.required ? list.required : list.optional).push_back(argument_rule(gbnf_format_literal(property.name), *property.schema));
            names.push_back(property.name);
        }
        if (object.additional_properties) {
            list.others = argument_rule(other_name(names, { code_points(syntax_.before_value).front() }, rules_.new_name(), rules_.add), *object.additional_properties);
        }
        return any_order(list, rules_.new_name(), rules_.add);
    }

    std::string argument_rule(const std::string & name, const Schema & schema) {
        const Alternatives alternatives(schema);
        std::set<std::string> options;
        for (const std::string & spelling : spellings_of(alternatives)) {
            options.insert(strings_.exactly(spelling));
        }
        for (const common_json & constant : alternatives.constants) {
            if (constant.is_string()) {
                options.insert(strings_.exactly(constant.get<std::string>()));
            }
        }
        for (const Schema * shape : alternatives.shapes) {
            if (const auto * limits = dynamic_cast<const common_chat_schema_string *>(shape)) {
                options.insert(strings_.within(*limits));
            } else if (shape->value_types().has(Schema::TYPE_STRING)) {
                options.insert(strings_.within(common_chat_schema_string()));
            } else if (shape->kind() != Schema::KIND_NULL && shape->kind() != Schema::KIND_BOOLEAN) {
                options.insert(json_rule(*shape));
            }
        }
        if (options.empty()) {
            options.insert(json_rule(schema));
        }
        const std::string value = "(" + string_join({ options.begin(), options.end() }, " | ") + ")";
        return rules_.add(rules_.new_name(), gbnf_format_literal(syntax_.before_name) + " " + name + " " + gbnf_format_literal(syntax_.before_value) + " " + value + " tagged-close");
    }

    std::string json_rule(const Schema & schema) { return rules_.json(document_, schema) + " " + strings_.exactly(""); }

    common_chat_peg_builder & p;
    RuleBook & rules_;
    const TaggedSyntax syntax_;
    RawStrings strings_;
    Parser close_, string_;
    common_chat_schema_document_ptr document_;
};

} // namespace

std::map<size_t, common_peg_parser> tagged_arguments(common_chat_peg_builder & p, const TaggedSyntax & syntax, const common_json & tools,
                                                     const common_peg_tokens & specials, const std::vector<std::string> & tags) {
    const StringEnding ending = { string_strip(syntax.after_value), { syntax.before_name, syntax.end }, string_starts_with(syntax.after_value, "\n") };
    const auto is_tag = [](const std::string & text) { return !text.empty() && BLANKS.find(text[0]) == std::string_view::npos; };
    if (!is_tag(ending.tag) || !is_tag(syntax.before_name) || !is_tag(syntax.end) || syntax.before_value.empty()) {
        return {};
    }
    RuleBook rules(p, TAGGED_ARGUMENTS_RULE);
    std::map<std::string, int> tokens;
    for (const std::string & tag : tags) {
        if (specials.token_id(tag) != LLAMA_TOKEN_NULL) {
            tokens[rules.tag(tag, specials)] = int(tag.size());
        }
    }
    TaggedArguments arguments(p, rules, syntax, ending, tokens);
    std::map<size_t, Parser> parsers;
    foreach_function(tools, [&](size_t index, const common_json & tool) { parsers.emplace(index, arguments.of(tool.at("function"))); });
    rules.close();
    return parsers;
}

} // namespace lh
