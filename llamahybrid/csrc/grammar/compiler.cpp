#include "grammar/compiler.hpp"

#include "grammar/containers.hpp"
#include "grammar/limits.hpp"
#include "grammar/numbers.hpp"
#include "grammar/reader.hpp"
#include "grammar/solver.hpp"

#include <algorithm>
#include <mutex>

namespace lh::schemas {
namespace {

constexpr size_t MAX_SCHEMA_BYTES = 1 << 20, MAX_KEPT_STEPS = 2 * Budget::MAX_STEPS;
constexpr int MAX_NESTING = 200;
constexpr size_t MAX_LISTED_CONSTANTS = 64, MAX_UNIQUE_CONSTANTS = 10;
constexpr size_t MAX_POSSIBILITIES = 1024; // that llama.cpp follows at once, at a cost of their square for each character

// Calls `visit` with each formula inside a shape, which it may replace.
template <typename Visit> void for_each_part(Shape & shape, Visit visit) {
    if (shape.types == type::array) {
        std::for_each(shape.array.first_items.begin(), shape.array.first_items.end(), visit);
        visit(shape.array.other_items);
    }
    for (Member & member : shape.object.members) {
        visit(member.value);
    }
    for (OtherMembers & others : shape.object.others) {
        visit(others.value);
    }
}

// Tuples seldom say that all their items are required, or that there are no more, and yet mean it.
void fill_tuple(ArrayLimits & array) {
    const auto n_possible = std::find(array.first_items.begin(), array.first_items.end(), NOTHING) - array.first_items.begin();
    array.length.least = std::max(array.length.least, std::min({ array.n_tuple_items, int(n_possible), array.length.most }));
    if (array.n_tuple_items > 0 && !array.invites_others) {
        array.length.most = std::min(array.length.most, array.length.least);
    }
}

class Compiler {
  public:
    Compiler(const std::string & prefix, bool loose) : solver_(f_, loose), prefix_(prefix), objects_(out_, prefix) {}

    CompiledSchema run(const Json & schema) {
        result_.root = f_.unwrapped(read_schema(f_, schema));
        gather();
        find_writable();
        if (!writable_.count(result_.root)) {
            throw BeyondGrammar("no value fits it");
        }
        for (auto id = order_.rbegin(); id != order_.rend(); ++id) { // parts mostly come before their wholes
            if (writable_.count(*id)) {
                drop_unwritable(result_.values.at(*id).shapes);
            }
        }
        for (auto id = order_.rbegin(); id != order_.rend(); ++id) {
            if (writable_.count(*id)) {
                write(*id, result_.values.at(*id));
            } else {
                result_.values.erase(*id);
            }
        }
        result_.problem = f_.problem;
        return std::move(result_);
    }

    size_t n_steps() const { return f_.regexes.budget.spent(); }

  private:
    void gather() {
        const auto reach = [&](FormulaId & id) {
            id = f_.unwrapped(id);
            if (result_.values[id].n_uses++ == 0) {
                order_.push_back(id);
            }
        };
        FormulaId anything = ANYTHING;
        reach(result_.root);
        reach(anything);
        for (size_t at = 0; at < order_.size(); ++at) {
            for (Shape & shape : result_.values[order_[at]].shapes = solver_.shapes(order_[at])) {
                r_.budget.spend(weight_of(shape) + 8 * shape.object.members.size());
                for_each_part(shape, reach);
                fill_tuple(shape.array);
            }
        }
    }

    // The number of items before the first that cannot be written.
    int longest_array(const ArrayLimits & array) const {
        for (size_t index = 0; index <= array.first_items.size(); ++index) {
            if (!writable_.count(array.item(index))) {
                return std::min(int(index), array.length.most);
            }
        }
        return array.length.most;
    }

    bool is_writable(const Shape & shape) {
        r_.budget.spend(2 + 2 * (shape.object.members.size() + shape.array.first_items.size()));
        if (shape.types != type::object) {
            return shape.types != type::array || shape.array.length.least <= longest_array(shape.array);
        }
        const ObjectLimits & object = shape.object;
        Count count = { 0, std::any_of(object.others.begin(), object.others.end(), [&](const OtherMembers & others) { return writable_.count(others.value) > 0; }) };
        for (const Member & member : object.members) {
            if (member.required && !writable_.count(member.value)) {
                return false;
            }
            count = { count.least + member.required, count.most + int(writable_.count(member.value)) };
        }
        count.narrow(object.count);
        return !count.is_empty();
    }

    // A value that must hold itself, or something impossible, has no end.
    void find_writable() {
        for (size_t n_known = SIZE_MAX; n_known != writable_.size();) {
            n_known = writable_.size();
            r_.budget.spend(2 * order_.size());
            for (auto id = order_.rbegin(); id != order_.rend(); ++id) {
                const std::vector<Shape> & shapes = result_.values.at(*id).shapes;
                if (!writable_.count(*id) && std::any_of(shapes.begin(), shapes.end(), [&](const Shape & shape) { return is_writable(shape); })) {
                    writable_.insert(*id);
                }
            }
        }
    }

    void drop_unwritable(std::vector<Shape> & shapes) {
        const auto drop = [&](auto & list, auto is_dropped) { list.erase(std::remove_if(list.begin(), list.end(), is_dropped), list.end()); };
        drop(shapes, [&](const Shape & shape) { return !is_writable(shape); });
        for (Shape & shape : shapes) {
            const size_t n_members = shape.object.members.size();
            drop(shape.object.members, [&](const Member & member) { return !writable_.count(member.value); });
            shape.object.limits_names |= shape.object.members.size() < n_members;
            drop(shape.object.others, [&](const OtherMembers & others) { return !writable_.count(others.value); });
            if (shape.types == type::array) {
                ArrayLimits & array = shape.array;
                array.length.most = longest_array(array);
                array.first_items.resize(std::min(array.first_items.size(), size_t(array.length.most)));
                array.other_items = size_t(array.length.most) == array.first_items.size() ? ANYTHING : array.other_items;
            }
        }
    }

    // Scalars with the same limits share a name, which lets alternative objects be followed as one.
    std::string rule_of(FormulaId id) {
        Value & value = result_.values.at(id);
        if (value.rule.empty() && std::any_of(value.shapes.begin(), value.shapes.end(), is_container)) {
            value.rule = prefix_ + std::to_string(id);
        } else if (value.rule.empty()) {
            for (const Shape & shape : value.shapes) {
                value.shape_rules.push_back(scalar(shape));
            }
            value.rule = out_.any_of(distinct(value.shape_rules));
        }
        return value.rule;
    }

    void write(FormulaId id, CompiledSchema::Value & value) {
        if (rule_of(id); !value.shape_rules.empty()) {
            return;
        }
        std::vector<std::string> options;
        std::vector<ObjectLayout> layouts;
        ObjectWriter::Forks forks;
        size_t in_arrays = 0, in_objects = 1;
        for (Shape & shape : value.shapes) {
            size_t inside = 1;
            for_each_part(shape, [&](FormulaId part) { inside = std::max(inside, possibilities_[part]); });
            if (shape.types == type::object) {
                layouts.push_back(layout_of(shape.object));
                value.shape_rules.push_back(objects_.any_of({ layouts.back() }, forks));
                in_objects = std::max(in_objects, inside);
            } else {
                options.push_back(shape.types == type::array ? array(shape.array) : scalar(shape));
                value.shape_rules.push_back(options.back());
                in_arrays += shape.types == type::array && std::count(options.begin(), options.end(), options.back()) == 1 ? inside : 0;
                r_.budget.spend(shape.types == type::array ? options.size() : 0);
            }
        }
        if (!layouts.empty()) {
            options.push_back(layouts.size() == value.shapes.size() && layouts.size() == 1 ? value.shape_rules[0] : objects_.any_of(layouts, forks));
        }
        for (const auto & fork : forks) {
            size_t sum = 0;
            for (const FormulaId part : fork) {
                sum += possibilities_[part];
            }
            in_objects = std::max(in_objects, sum);
        }
        if ((possibilities_[id] = std::max(in_arrays, in_objects)) > MAX_POSSIBILITIES) {
            throw BeyondGrammar("too many of its nested alternatives begin alike");
        }
        out_.define(value.rule, distinct(options));
    }

    static bool is_container(const Shape & shape) { return shape.types == type::array || shape.types == type::object; }

    static std::vector<std::string> distinct(std::vector<std::string> options) {
        std::sort(options.begin(), options.end());
        options.erase(std::unique(options.begin(), options.end()), options.end());
        return options;
    }

    std::string texts(Regexes::Id id, int max_length, Spelling spelling) {
        std::string & known = texts_[{ id, max_length, spelling }];
        return known.empty() ? known = out_.texts(r_.automaton(id), max_length, spelling) : known;
    }

    std::string scalar(const Shape & shape) {
        if (shape.constants) {
            return constants(shape.constants->list);
        }
        if (shape.types & type::number) {
            return texts(numbers_within(r_, shape.types, shape.number), UNBOUNDED, Spelling::raw);
        }
        if (shape.types != type::string) {
            return shape.types == type::null ? R"("null")" : out_.any_of({ R"("true")", R"("false")" });
        }
        const StringLimits & string = shape.string;
        const bool is_free = string.patterns.empty() && string.excluded.empty();
        return QUOTE + " " + (is_free ? out_.counted(any_char_, string.length.least, string.length.limit()) :
                                        texts(strings_within(r_, string), string.length.limit(), Spelling::json_string)) + " " + QUOTE;
    }

    // Many are sorted by their beginnings, or llama.cpp would follow each apart.
    std::string constants(const std::vector<Json> & values) {
        std::vector<std::string> spelled;
        for (const Json & value : values) {
            r_.budget.spend(12);
            spelled.push_back(value.dump());
        }
        std::sort(spelled.begin(), spelled.end());
        return trie(spelled.begin(), spelled.end(), 0, 0);
    }

    std::string trie(std::vector<std::string>::iterator first, std::vector<std::string>::iterator end, size_t n_shared, int depth) {
        std::vector<std::string> options;
        const bool lists_all = size_t(end - first) <= MAX_LISTED_CONSTANTS || depth == MAX_NESTING;
        while (first != end) {
            size_t length = n_shared + 1;
            while (length < first->size() && ((*first)[length] & 0xC0) == 0x80) {
                ++length;
            }
            const auto last = lists_all ? first + 1 : std::find_if(first + 1, end, [&](const std::string & text) { return text.compare(0, length, *first, 0, length) != 0; });
            r_.budget.spend(size_t(last - first) + first->size() / 4);
            options.push_back(last - first == 1 ? RuleWriter::literal(first->substr(n_shared)) :
                                                  RuleWriter::literal(first->substr(n_shared, length - n_shared)) + " " + trie(first, last, length, depth + 1));
            first = last;
        }
        return out_.any_of(options);
    }

    std::string array(const ArrayLimits & limits) {
        const std::string unique = !limits.unique_path.empty() && limits.length.most > 1 ? unique_items(limits) : "";
        if (!unique.empty()) {
            return in_brackets(out_, unique, limits.length);
        }
        std::vector<std::string> first_items;
        for (const FormulaId item : limits.first_items) {
            first_items.push_back(rule_of(item));
        }
        return array_rule(out_, first_items, rule_of(limits.other_items), limits.length);
    }

    // One item or more. A rule for each set of items that have been written keeps them from repeating. Empty if there would be too many.
    std::string unique_items(const ArrayLimits & limits) {
        Constants all;
        bool is_finite = limits.first_items.empty();
        for (const Shape & shape : result_.values.at(limits.other_items).shapes) {
            is_finite = is_finite && (shape.constants ? shape.constants->list.size() <= MAX_UNIQUE_CONSTANTS : shape.types == type::boolean || shape.types == type::null);
            if (is_finite) {
                for (const Json & value : shape.constants ? shape.constants->list : shape.types == type::null ? std::vector<Json>(1) : std::vector<Json>{ Json(true), Json(false) }) {
                    all.add(value);
                }
            }
        }
        const int n_values = int(all.list.size());
        if (!is_finite || all.list.size() > MAX_UNIQUE_CONSTANTS || n_values < limits.length.least) {
            f_.note({ limits.unique_path, "cannot be enforced, as the items are not one of at most " + std::to_string(MAX_UNIQUE_CONSTANTS) + " constants", "use a list in place of a set" });
            return "";
        }
        std::vector<std::string> after(size_t(1) << n_values);
        for (size_t used = after.size(); used-- > 0;) {
            std::vector<std::string> options;
            for (int index = 0; index < n_values; ++index) {
                if (!(used >> index & 1)) {
                    options.push_back((used ? COMMA : "") + RuleWriter::literal(all.list[index].dump()) + " " + after[used | size_t(1) << index]);
                }
            }
            const int n_used = n_values - int(options.size());
            options.resize(n_used < limits.length.most ? options.size() : 0);
            if (n_used >= std::max(limits.length.least, 1)) {
                options.push_back(R"("")");
            }
            after[used] = out_.any_of(options);
        }
        return after[0];
    }

    ObjectLayout layout_of(const ObjectLimits & object) {
        ObjectLayout layout = { {}, "", object.count };
        for (const Member & member : object.members) {
            layout.add(out_, member, rule_of(member.value));
        }
        std::vector<std::string> others;
        for (const OtherMembers & group : object.others) {
            others.push_back(other_member(texts(group.names, UNBOUNDED, Spelling::json_string), rule_of(group.value)));
        }
        layout.others = others.empty() ? "" : out_.any_of(others);
        return layout;
    }

    using Value = CompiledSchema::Value;

    Formulas f_;
    Regexes & r_ = f_.regexes;
    Solver solver_;
    CompiledSchema result_;
    RuleWriter out_ = { result_.rules, r_.budget };
    const std::string prefix_, any_char_ = out_.one_char({ { 0, LAST_CHAR } }, Spelling::json_string);
    ObjectWriter objects_;
    std::vector<FormulaId> order_; // as they were found
    std::set<FormulaId> writable_;
    std::map<FormulaId, size_t> possibilities_; // an estimate, for arrays and objects
    std::map<std::tuple<Regexes::Id, int, Spelling>, std::string> texts_;
};

void check_nesting(const Json & json, int depth) {
    if (depth > MAX_NESTING) {
        throw BeyondGrammar("it is nested more than " + std::to_string(MAX_NESTING) + " levels deep");
    }
    if (json.is_object() || json.is_array()) {
        for (const Json & child : json) {
            check_nesting(child, depth + 1);
        }
    }
}

// With the steps that it took.
std::pair<CompiledSchema, size_t> compile_anew(const Json & schema, const std::string & prefix) {
    std::string cause;
    try {
        Compiler exact(prefix, false);
        CompiledSchema compiled = exact.run(schema);
        return { std::move(compiled), exact.n_steps() };
    } catch (const BeyondGrammar & error) {
        cause = error.what();
    }
    Compiler loose(prefix, true);
    CompiledSchema compiled = loose.run(schema);
    compiled.problem = Problem{ "#", "cannot be enforced, as " + cause, "simplify its patterns, \"oneOf\" and \"not\"" };
    return { std::move(compiled), loose.n_steps() };
}

} // namespace

std::shared_ptr<const CompiledSchema> compile(const Json & schema) {
    static std::mutex mutex;
    static std::map<std::string, std::shared_ptr<const CompiledSchema>> kept;
    static size_t kept_size = 0;

    check_nesting(schema, 0);
    const std::string text = schema.dump();
    if (text.size() > MAX_SCHEMA_BYTES) {
        throw BeyondGrammar("it is longer than " + std::to_string(MAX_SCHEMA_BYTES >> 20) + " MiB");
    }
    {
        const std::lock_guard<std::mutex> lock(mutex);
        if (const auto known = kept.find(text); known != kept.end()) {
            return known->second;
        }
    }
    auto [compiled, n_steps] = compile_anew(schema, "s" + name_digest(text) + "-");
    const auto shared = std::make_shared<const CompiledSchema>(std::move(compiled));
    const std::lock_guard<std::mutex> lock(mutex);
    if ((kept_size += n_steps + text.size()) > MAX_KEPT_STEPS) {
        kept.clear();
        kept_size = n_steps + text.size();
    }
    return kept[text] = shared;
}

} // namespace lh::schemas
