#include "grammar/values.hpp"

#include "grammar/containers.hpp"
#include "grammar/limits.hpp"

#include <algorithm>

namespace lh {
namespace {

using namespace schemas;
using Compiled = std::shared_ptr<const CompiledSchema>;
using NodePtr = common_chat_schema_ptr;

constexpr int MAX_INLINE_DEPTH = 24; // llama.cpp walks the tree by recursion
constexpr size_t MAX_COPIED_CONSTANTS = 16;

struct Written {
    Compiled compiled;
    std::string rule;
    virtual ~Written() = default;
};

template <typename Node> struct WithRule : Node, Written {
    using Node::Node;
};

struct LimitedString : WithRule<common_chat_schema_string> {
    StringLimits limits;
};

bool is_object(const Shape & shape) {
    return shape.types == type::object;
}

bool is_plain(const ObjectLimits & object) {
    return object.count.least == 0 && object.count.most == INT_MAX && (object.others.empty() || !object.limits_names);
}

// A tool's parameters must stay one object, also with alternatives beside them.
bool merges_root(const CompiledSchema & compiled, const Json & schema) {
    const std::vector<Shape> & shapes = compiled.values.at(compiled.root).shapes;
    return shapes.size() > 1 && schema.contains("properties") && std::all_of(shapes.begin(), shapes.end(), is_object);
}

class TreeBuilder {
  public:
    explicit TreeBuilder(Compiled compiled) : compiled_(std::move(compiled)) {}

    common_chat_schema_document build(const Json & schema) {
        common_chat_schema_document document;
        document.root = merges_root(*compiled_, schema) ? merged(value(compiled_->root)) : whole(compiled_->root, 0);
        for (size_t at = 0; at < references_.size(); ++at) {
            const auto [reference, id] = references_[at];
            NodePtr & target = document.refs[reference->ref];
            if (!target) {
                target = whole(id, 0);
            }
            reference->target = target.get();
        }
        return document;
    }

  private:
    const CompiledSchema::Value & value(FormulaId id) const { return compiled_->values.at(id); }

    template <typename Node> std::unique_ptr<Node> written(std::unique_ptr<Node> node, const std::string & rule) const {
        node->compiled = compiled_;
        node->rule = rule;
        return node;
    }

    template <typename Node, typename... Arguments> std::unique_ptr<WithRule<Node>> make(const std::string & rule, Arguments... arguments) const {
        return written(std::make_unique<WithRule<Node>>(arguments...), rule);
    }

    template <typename Node> std::unique_ptr<Node> container(bool plain, const std::string & rule) const {
        return plain ? std::make_unique<Node>() : std::unique_ptr<Node>(make<Node>(rule));
    }

    bool has_parts(FormulaId id) const {
        const std::vector<Shape> & shapes = value(id).shapes;
        return id != ANYTHING && std::any_of(shapes.begin(), shapes.end(), [](const Shape & shape) { return shape.types == type::array || is_object(shape); });
    }

    NodePtr part(FormulaId id, int depth) {
        const std::vector<Shape> & shapes = value(id).shapes;
        const bool is_large = has_parts(id) || shapes.size() > MAX_COPIED_CONSTANTS ||
            std::any_of(shapes.begin(), shapes.end(), [](const Shape & shape) { return shape.constants && shape.constants->list.size() > MAX_COPIED_CONSTANTS; });
        if (!is_large || (value(id).n_uses == 1 && depth < MAX_INLINE_DEPTH)) {
            return whole(id, depth + 1);
        }
        auto reference = make<common_chat_schema_ref>(value(id).rule, "#/" + std::to_string(id));
        references_.push_back({ reference.get(), id });
        return NodePtr(std::move(reference));
    }

    NodePtr any_part(const std::set<FormulaId> & ids, int depth) {
        if (ids.size() <= 1) {
            return ids.empty() ? nullptr : part(*ids.begin(), depth);
        }
        auto any = make<common_chat_schema_any_of>("");
        for (const FormulaId id : ids) {
            any->rule += (any->children.empty() ? "" : " | ") + value(id).rule;
            any->children.push_back(part(id, depth));
        }
        return NodePtr(std::move(any));
    }

    NodePtr whole(FormulaId id, int depth) {
        const CompiledSchema::Value & all = value(id);
        if (id == ANYTHING) {
            return make<common_chat_schema_any>(all.rule);
        }
        if (all.shapes.size() == 1) {
            return node(all.shapes[0], all.rule, true, depth);
        }
        // Objects that hold others under one name must be followed as one, which only their compiled rules do.
        std::set<std::string> names;
        bool are_apart = true;
        for (const Shape & shape : all.shapes) {
            for (const Member & member : shape.object.members) {
                are_apart &= !has_parts(member.value) || names.insert(member.name).second;
            }
        }
        auto any = make<common_chat_schema_any_of>(all.rule);
        for (size_t index = 0; index < all.shapes.size(); ++index) {
            any->children.push_back(node(all.shapes[index], all.shape_rules[index], are_apart, depth));
        }
        return NodePtr(std::move(any));
    }

    NodePtr node(const Shape & shape, const std::string & rule, bool may_be_plain, int depth) {
        if (shape.constants && shape.constants->list.size() == 1) {
            return make<common_chat_schema_const>(rule, shape.constants->list[0]);
        }
        if (shape.constants) {
            auto listed = make<common_chat_schema_enum>(rule);
            listed->values = shape.constants->list;
            return NodePtr(std::move(listed));
        }
        switch (shape.types) {
            case type::null:    return make<common_chat_schema_null>(rule);
            case type::boolean: return make<common_chat_schema_boolean>(rule);
            case type::integer: return make<common_chat_schema_integer>(rule);
            case type::string:  return string(shape.string, rule);
            case type::array:   return array(shape.array, rule, depth);
            case type::object:  return object({ &shape.object }, rule, may_be_plain && is_plain(shape.object), depth);
            default:            return make<common_chat_schema_number>(rule);
        }
    }

    NodePtr string(const StringLimits & limits, const std::string & rule) const {
        auto found = written(std::make_unique<LimitedString>(), rule);
        found->limits = limits;
        found->min_length = limits.length.least;
        found->max_length = limits.length.limit();
        if (!limits.patterns.empty() || !limits.excluded.empty()) {
            found->pattern = "^"; // tells that there is more to it than a length; strings_within has what
        }
        return NodePtr(std::move(found));
    }

    NodePtr array(const ArrayLimits & limits, const std::string & rule, int depth) {
        const bool plain = limits.unique_path.empty();
        if (!limits.first_items.empty() && limits.length.least == limits.length.most && size_t(limits.length.most) == limits.first_items.size()) {
            auto tuple = container<common_chat_schema_tuple>(plain, rule);
            for (const FormulaId item : limits.first_items) {
                tuple->items.push_back(part(item, depth));
            }
            return NodePtr(std::move(tuple));
        }
        auto list = container<common_chat_schema_array>(plain && limits.first_items.empty(), rule);
        std::set<FormulaId> items(limits.first_items.begin(), limits.first_items.end());
        items.insert(limits.other_items);
        list->items = any_part(items, depth);
        list->min_items = limits.length.least;
        list->max_items = limits.length.limit();
        return NodePtr(std::move(list));
    }

    NodePtr merged(const CompiledSchema::Value & root) {
        std::vector<const ObjectLimits *> alternatives;
        for (const Shape & shape : root.shapes) {
            alternatives.push_back(&shape.object);
        }
        return object(alternatives, root.rule, false, 0);
    }

    // Its properties allow what any of the alternatives does.
    NodePtr object(const std::vector<const ObjectLimits *> & alternatives, const std::string & rule, bool plain, int depth) {
        std::vector<std::string> names;
        std::map<std::string, std::pair<std::set<FormulaId>, size_t>> properties; // the values, and how many require it
        std::set<FormulaId> others;
        for (const ObjectLimits * alternative : alternatives) {
            for (const Member & member : alternative->members) {
                auto & known = properties[member.name];
                if (known.first.empty()) {
                    names.push_back(member.name);
                }
                known.first.insert(member.value);
                known.second += member.required;
            }
            for (const OtherMembers & group : alternative->others) {
                others.insert(group.value);
            }
        }
        auto found = container<common_chat_schema_object>(plain, rule);
        for (const std::string & name : names) {
            found->properties.push_back({ name, any_part(properties[name].first, depth), properties[name].second == alternatives.size() });
        }
        found->additional_properties = any_part(others, depth);
        return NodePtr(std::move(found));
    }

    Compiled compiled_;
    std::vector<std::pair<common_chat_schema_ref *, FormulaId>> references_;
};

std::string plain_object_rule(const common_chat_schema_object & object, RuleWriter & out, const std::function<std::string(const common_chat_schema &)> & rule_of) {
    ObjectLayout layout;
    std::string contents;
    for (const common_chat_schema_property & property : object.properties) {
        layout.add(out, { property.name, ANYTHING, property.required }, rule_of(*property.schema));
        contents += layout.entries.back().text + (property.required ? "!" : "?");
    }
    if (object.additional_properties) {
        Regexes r;
        std::vector<Regexes::Id> taken;
        for (const common_chat_schema_property & property : object.properties) {
            taken.push_back(r.literal(property.name));
        }
        const std::string names = out.texts(r.automaton(r.negate(r.any_of(taken))), UNBOUNDED, Spelling::json_string);
        layout.others = out.any_of({ other_member(names, rule_of(*object.additional_properties)) });
    }
    ObjectWriter::Forks forks;
    return ObjectWriter(out, "o" + name_digest(contents + layout.others) + "-").any_of({ layout }, forks);
}

} // namespace

common_chat_schema_document schema_document(const common_json & schema) {
    try {
        return TreeBuilder(compile(schema)).build(schema);
    } catch (const BeyondGrammar & error) {
        throw std::runtime_error(std::string("a JSON schema cannot be used, as ") + error.what());
    }
}

bool has_plain_root(const CompiledSchema & compiled, const common_json & schema) {
    const std::vector<Shape> & shapes = compiled.values.at(compiled.root).shapes;
    return !merges_root(compiled, schema) && std::all_of(shapes.begin(), shapes.end(), [](const Shape & shape) { return is_plain(shape.object); });
}

std::optional<std::string> value_rule(const common_chat_schema & schema, GbnfRules & rules, const std::function<std::string(const common_chat_schema &)> & rule_of) {
    if (const auto * found = dynamic_cast<const Written *>(&schema)) {
        copy_rules(found->compiled->rules, found->rule, rules);
        return found->rule;
    }
    Budget budget;
    RuleWriter out = { rules, budget };
    if (const auto * object = dynamic_cast<const common_chat_schema_object *>(&schema)) {
        return plain_object_rule(*object, out, rule_of);
    }
    if (const auto * array = dynamic_cast<const common_chat_schema_array *>(&schema)) {
        return array_rule(out, {}, rule_of(*array->items), { array->min_items, array->max_items < 0 ? INT_MAX : array->max_items });
    }
    if (const auto * tuple = dynamic_cast<const common_chat_schema_tuple *>(&schema)) {
        std::vector<std::string> items;
        for (const NodePtr & item : tuple->items) {
            items.push_back(rule_of(*item));
        }
        return array_rule(out, items, "", { int(items.size()), int(items.size()) });
    }
    return std::nullopt;
}

Regexes::Id strings_within(Regexes & r, const common_chat_schema_string & string, int max_length) {
    const auto * limited = dynamic_cast<const LimitedString *>(&string);
    return r.all_of({ limited ? schemas::strings_within(r, limited->limits) : r.any_text(string.min_length), r.any_text(0, max_length) });
}

} // namespace lh
