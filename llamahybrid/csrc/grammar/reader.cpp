#include "grammar/reader.hpp"

#include "grammar/formats.hpp"
#include "grammar/numbers.hpp"
#include "grammar/pattern.hpp"

#include <algorithm>
#include <cctype>

namespace lh::schemas {
namespace {

using Kind = Formula::Kind;

constexpr double MAX_COUNT = 1e9; // no reply is that long
const std::map<std::string, unsigned> TYPES = {
    { "null", type::null }, { "boolean", type::boolean }, { "integer", type::integer }, { "number", type::number },
    { "string", type::string }, { "array", type::array }, { "object", type::object },
    { "bool", type::boolean }, { "int", type::integer }, { "float", type::number }, { "str", type::string }, { "list", type::array }, { "dict", type::object },
};

// A part of the document. References that start with # are resolved in its `resource`.
struct Place {
    const Json * json;
    const Json * resource;
    std::string path;
};

std::string id_of(const Json & schema) {
    for (const std::string key : { "$id", "id" }) {
        if (schema.is_object() && schema.contains(key) && schema.at(key).is_string()) {
            return schema.at(key).get<std::string>();
        }
    }
    return "";
}

Place step(const Place & from, const Json & json, const std::string & name) {
    const std::string id = id_of(json);
    return { &json, id.empty() || id[0] == '#' ? from.resource : &json, from.path + "/" + name };
}

// The names in a JSON pointer that is a URI's fragment.
std::vector<std::string> pointer_steps(const std::string & fragment) {
    std::vector<std::string> steps;
    for (size_t at = 0; at < fragment.size(); ++at) {
        const auto is_hex = [&](size_t index) { return index < fragment.size() && std::isxdigit(static_cast<unsigned char>(fragment[index])); };
        if (fragment[at] == '/') {
            steps.emplace_back();
        } else if (fragment[at] == '%' && is_hex(at + 1) && is_hex(at + 2)) {
            steps.back() += char(std::stoi(fragment.substr(at + 1, 2), nullptr, 16));
            at += 2;
        } else if (fragment.compare(at, 2, "~0") == 0 || fragment.compare(at, 2, "~1") == 0) {
            steps.back() += fragment[++at] == '0' ? '~' : '/';
        } else {
            steps.back() += fragment[at];
        }
    }
    return steps;
}

// Gives each schema of the document an id, and keeps those that are still to be read.
class Document {
  public:
    Document(Formulas & formulas, const Json & root) : formulas_(formulas), root_{ &root, &root, "#" } {}

    const Place & root() const { return root_; }

    FormulaId formula_at(const Place & place) {
        if (place.json->is_boolean()) {
            return place.json->get<bool>() ? ANYTHING : NOTHING;
        }
        const auto [known, is_new] = ids_.emplace(place.json, ANYTHING);
        if (is_new) {
            known->second = formulas_.add(Formula{ Kind::schema, { ANYTHING }, nullptr, place.path });
            unread.push_back({ known->second, place });
        }
        return known->second;
    }

    std::optional<FormulaId> resolve(const std::string & reference, const Place & from) {
        const auto [known, is_new] = targets_.emplace(std::pair(from.resource, reference), std::nullopt);
        if (is_new) {
            if (const auto place = find(reference, from)) {
                known->second = formula_at(*place);
            }
        }
        return known->second;
    }

    std::deque<std::pair<FormulaId, Place>> unread;

  private:
    std::optional<Place> find(const std::string & reference, const Place & from) {
        const size_t hash = std::min(reference.find('#'), reference.size());
        const std::string fragment = reference.substr(std::min(hash + 1, reference.size()));
        if (!fragment.empty() && fragment[0] != '/') {
            return named(reference);
        }
        if (hash > 0) {
            const auto start = named(reference.substr(0, hash));
            return start ? follow(*start, fragment) : std::nullopt;
        }
        // Old schemas give their parts ids, and still mean the whole document.
        const auto nearest = follow({ from.resource, from.resource, "#" }, fragment);
        return nearest ? nearest : follow(root_, fragment);
    }

    std::optional<Place> follow(Place place, const std::string & pointer) {
        for (const std::string & name : pointer_steps(pointer)) {
            const Json & json = *place.json;
            formulas_.regexes.budget.spend(10 + json.size() / 2);
            const bool is_index = json.is_array() && !name.empty() && name.size() < 9 && name.find_first_not_of("0123456789") == std::string::npos;
            if (is_index ? std::stoul(name) >= json.size() : !json.contains(name)) {
                return std::nullopt;
            }
            place = step(place, is_index ? json.at(size_t(std::stoul(name))) : json.at(name), name);
        }
        return place;
    }

    std::optional<Place> named(const std::string & name) {
        if (names_.empty()) {
            names_.emplace("", root_);
            gather_names(root_);
        }
        const auto known = names_.find(name);
        return known == names_.end() ? std::nullopt : std::optional<Place>(known->second);
    }

    void gather_names(const Place & place) {
        formulas_.regexes.budget.spend(10 + place.path.size() / 32);
        const std::string id = id_of(*place.json);
        names_.emplace(id.substr(0, id.find_last_not_of('#') + 1), place);
        for (const auto & [key, child] : place.json->items()) {
            if (key == "$anchor" && child.is_string()) {
                names_.emplace("#" + child.get<std::string>(), place);
            } else if (child.is_object() || child.is_array()) {
                gather_names(step(place, child, key));
            }
        }
    }

    Formulas & formulas_;
    const Place root_;
    std::map<const Json *, FormulaId> ids_;
    std::map<std::pair<const Json *, std::string>, std::optional<FormulaId>> targets_;
    std::map<std::string, Place> names_;
};

// Reads the keywords of one schema.
class Keywords {
  public:
    Keywords(Formulas & formulas, Document & document, const Place & place) : f_(formulas), document_(document), place_(place) {
        for (const auto & [key, value] : place.json->items()) {
            f_.regexes.budget.spend(10);
            if (!value.is_null() || key == "const") { // clients write null for what they leave out
                values_[key] = &value;
            }
        }
    }

    FormulaId read(bool is_old_draft) {
        for (const std::string key : { "contains", "$dynamicRef", "$recursiveRef" }) {
            if (has(key)) {
                f_.note_unenforced(path_of(key), "");
            }
        }
        std::vector<FormulaId> parts = children("allOf");
        read_type();
        read_number();
        read_string();
        read_array();
        read_object();
        if (!parts.empty() && !shape_.object.demands.empty()) { // known first, they rule out most combinations of the parts' conditions
            Shape required;
            required.hinted_types = type::object;
            required.object.demands.swap(shape_.object.demands);
            parts.insert(parts.begin(), f_.add(std::move(required)));
        }
        if (shape_.names_types || shape_.hinted_types) {
            parts.push_back(f_.add(std::move(shape_)));
        }
        read_constants(parts);
        read_alternatives(parts);
        read_dependencies(parts);

        FormulaId whole = all_of(parts);
        if (const Json * reference = typed("$ref", &Json::is_string, "a string")) {
            if (const auto target = document_.resolve(reference->get<std::string>(), place_)) { // before 2019, its neighbours did not count
                whole = whole == ANYTHING ? *target : f_.add(Formula{ is_old_draft ? Kind::narrowed : Kind::all_of, { *target, whole } });
            } else {
                f_.note({ path_of("$ref"), "is " + reference->dump() + ", which is not in the schema", "" });
            }
        }
        return has("unevaluatedProperties") ? f_.add(Formula{ Kind::sealed, { whole, child("unevaluatedProperties") } }) : whole;
    }

  private:
    bool has(const std::string & key) const { return values_.count(key) > 0; }

    bool is_true(const std::string & key) const { return has(key) && *values_.at(key) == true; }

    std::string path_of(const std::string & key) const { return place_.path + "/" + key; }

    void note_wrong(const std::string & key, const std::string & expected) { f_.note({ path_of(key), "must be " + expected, "" }); }

    const Json * typed(const std::string & key, bool (Json::*is_right)() const, const std::string & expected) {
        if (has(key) && !(values_.at(key)->*is_right)()) {
            note_wrong(key, expected);
            return nullptr;
        }
        return has(key) ? values_.at(key) : nullptr;
    }

    // Such a keyword is about values of these types.
    const Json * about(unsigned types, const Json * value) {
        shape_.hinted_types |= value ? types : 0;
        return value;
    }

    FormulaId schema_of(const Json & json, const std::string & steps) { return document_.formula_at(step(place_, json, steps)); }

    FormulaId child(const std::string & key) { return has(key) ? schema_of(*values_.at(key), key) : ANYTHING; }

    std::vector<FormulaId> children(const std::string & key) {
        std::vector<FormulaId> found;
        if (const Json * list = typed(key, &Json::is_array, "a list of schemas")) {
            for (const auto & [index, item] : list->items()) {
                found.push_back(schema_of(item, key + "/" + index));
            }
        }
        return found;
    }

    FormulaId all_of(const std::vector<FormulaId> & parts) { return parts.empty() ? ANYTHING : parts.size() == 1 ? parts[0] : f_.add(Formula{ Kind::all_of, parts }); }

    FormulaId demanding(const std::string & name, bool present) {
        Shape shape;
        shape.hinted_types = type::object;
        shape.object.demand(name) = { present, present ? ANYTHING : NOTHING, 0 };
        return f_.add(std::move(shape));
    }

    int count(const std::string & key, unsigned types, int if_absent) {
        const Json * value = about(types, typed(key, &Json::is_number, "a count"));
        if (value && (type_of(*value) != type::integer || value->get<double>() < 0)) {
            note_wrong(key, "a count");
            return if_absent;
        }
        return !value || (if_absent == INT_MAX && value->get<double>() > MAX_COUNT) ? if_absent : int(std::min(value->get<double>(), MAX_COUNT));
    }

    Count counts(const std::string & noun, unsigned types) { return { count("min" + noun, types, 0), count("max" + noun, types, INT_MAX) }; }

    PatternPtr pattern(const std::string & source, const std::string & path) {
        try {
            parse_pattern(f_.regexes, source);
            return std::make_shared<const Pattern>(Pattern{ source, source, path });
        } catch (const BeyondGrammar & error) {
            f_.note_unenforced(path, error.what());
            return nullptr;
        }
    }

    void read_type() {
        if (!has("type")) {
            return;
        }
        unsigned types = 0;
        for (const Json & each : *values_.at("type")) { // a string gives itself
            std::string name = each.is_string() ? each.get<std::string>() : each.dump();
            std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return char(std::tolower(c)); });
            if (!TYPES.count(name)) {
                return f_.note({ path_of("type"), "is " + each.dump() + ", which is no type of JSON", "" });
            }
            types |= TYPES.at(name);
        }
        shape_.types = types;
        shape_.names_types = true;
    }

    void read_number() {
        for (const bool is_floor : { true, false }) {
            const std::string exclusive = is_floor ? "exclusiveMinimum" : "exclusiveMaximum";
            if (const Json * value = about(type::number, typed(is_floor ? "minimum" : "maximum", &Json::is_number, "a number"))) {
                shape_.number.bounds.push_back({ *value, is_floor, is_true(exclusive) }); // as draft 4 says it
            }
            if (has(exclusive) && !values_.at(exclusive)->is_boolean() && about(type::number, typed(exclusive, &Json::is_number, "a number"))) {
                shape_.number.bounds.push_back({ *values_.at(exclusive), is_floor, true });
            }
        }
        if (const Json * divisor = about(type::number, typed("multipleOf", &Json::is_number, "a number"))) {
            if (is_exact_divisor(divisor->get<double>())) {
                shape_.number.divisors.push_back({ divisor->get<double>(), true });
            } else if (shape_.types & type::number) {
                f_.note_unenforced(path_of("multipleOf"), "it is not a whole number, 0.5, 0.25 or 0.125");
            }
        }
        shape_.number.n_places = count("x-decimal-places", type::number, INT_MAX);
    }

    void read_string() {
        if (!(shape_.types & type::string)) {
            return;
        }
        shape_.string.length = counts("Length", type::string);
        const Json * source = about(type::string, typed("pattern", &Json::is_string, "a string"));
        const Json * format = typed("format", &Json::is_string, "a string");
        for (const PatternPtr & found : { source ? pattern(source->get<std::string>(), path_of("pattern")) : nullptr,
                                          format ? format_pattern(format->get<std::string>(), path_of("format")) : nullptr }) {
            if (found) {
                shape_.string.patterns.push_back({ found, true });
                shape_.hinted_types |= type::string;
            }
        }
    }

    void read_array() {
        if (!(shape_.types & type::array)) {
            return;
        }
        ArrayLimits & array = shape_.array;
        const bool lists_items = has("items") && values_.at("items")->is_array(); // as tuples were written before 2020
        std::string others = lists_items ? "additionalItems" : "items";
        if (!has(others) && has("unevaluatedItems")) {
            others = "unevaluatedItems";
            if (has("$ref") || has("allOf") || has("anyOf") || has("oneOf") || has("if")) {
                f_.note_unenforced(path_of(others), "it stands beside other schemas");
                others = "";
            }
        }
        array.first_items = children(lists_items ? "items" : "prefixItems");
        array.n_tuple_items = int(array.first_items.size());
        array.invites_others = !others.empty() && has(others);
        array.other_items = array.invites_others ? child(others) : ANYTHING;
        array.length = counts("Items", type::array);
        array.unique_path = is_true("uniqueItems") ? path_of("uniqueItems") : "";
        shape_.hinted_types |= array.invites_others || array.n_tuple_items > 0 || is_true("uniqueItems") ? type::array : 0;
    }

    void read_object() {
        if (!(shape_.types & type::object)) {
            return;
        }
        PropertyRules rules;
        if (const Json * properties = typed("properties", &Json::is_object, "an object")) {
            for (const auto & [name, value] : properties->items()) {
                rules.order.push_back(name);
                rules.listed[name] = schema_of(value, "properties/" + name);
            }
            rules.lists = true;
        }
        if (const Json * patterned = typed("patternProperties", &Json::is_object, "an object")) {
            for (const auto & [source, value] : patterned->items()) {
                if (const PatternPtr found = pattern(source, path_of("patternProperties/" + source))) {
                    rules.patterned.push_back({ found, schema_of(value, "patternProperties/" + source) });
                }
            }
            rules.lists |= !rules.patterned.empty();
        }
        rules.has_others = has("additionalProperties");
        rules.others = child("additionalProperties");
        rules.names = child("propertyNames");
        if (has("patternProperties") && rules.patterned.size() < values_.at("patternProperties")->size()) { // its names are left to the model
            rules.has_others = true;
            rules.others = ANYTHING;
        }
        if (rules.lists || rules.has_others || has("propertyNames")) {
            shape_.object.rules.push_back(std::make_shared<const PropertyRules>(std::move(rules)));
            shape_.hinted_types |= type::object;
        }
        if (has("required") && values_.at("required")->is_array()) {
            for (const Json & name : *about(type::object, values_.at("required"))) {
                if (name.is_string()) {
                    shape_.object.demand(name.get<std::string>()).required = true;
                }
            }
        }
        shape_.object.count = counts("Properties", type::object);
    }

    void read_constants(std::vector<FormulaId> & parts) {
        if (has("const")) {
            parts.push_back(f_.constant(*values_.at("const")));
        }
        const Json * list = typed("enum", &Json::is_array, "a list");
        if (!list) {
            return;
        }
        std::vector<FormulaId> options;
        Shape simple;
        simple.types = 0;
        simple.names_types = true;
        auto constants = std::make_shared<Constants>();
        for (const Json & value : *list) {
            f_.regexes.budget.spend(12);
            if (value.is_array() || value.is_object()) {
                options.push_back(f_.constant(value));
            } else {
                constants->add(value);
                simple.types |= type_of(value);
            }
        }
        simple.constants = constants;
        options.push_back(f_.add(std::move(simple)));
        parts.push_back(options.size() == 1 ? options[0] : f_.add(Formula{ Kind::any_of, options }));
    }

    void read_alternatives(std::vector<FormulaId> & parts) {
        for (const std::string key : { "anyOf", "oneOf" }) {
            if (!typed(key, &Json::is_array, "a list of schemas")) {
                continue;
            }
            const FormulaId choice = f_.add(Formula{ key == "anyOf" ? Kind::any_of : Kind::one_of, children(key) });
            // A reader picks the alternative by its tag, which the schema does not require if it has a default.
            const Json * tag = has("discriminator") && values_.at("discriminator")->contains("propertyName") ? &values_.at("discriminator")->at("propertyName") : nullptr;
            parts.push_back(tag && tag->is_string() ? f_.add(Formula{ Kind::narrowed, { choice, demanding(tag->get<std::string>(), true) } }) : choice);
        }
        if (has("not")) { // zod writes {"not": {}} for "absent"
            parts.push_back(*values_.at("not") == Json::object() || is_true("not") ? NOTHING : f_.add(Formula{ Kind::negation, { child("not") } }));
        }
        if (has("if") && (has("then") || has("else"))) {
            const FormulaId otherwise = all_of({ f_.add(Formula{ Kind::negation, { child("if") } }), child("else") });
            parts.push_back(f_.add(Formula{ Kind::any_of, { all_of({ child("if"), child("then") }), otherwise } }));
        }
    }

    void read_dependencies(std::vector<FormulaId> & parts) {
        for (const std::string key : { "dependencies", "dependentRequired", "dependentSchemas" }) {
            const Json * dependencies = typed(key, &Json::is_object, "an object");
            if (!dependencies) {
                continue;
            }
            for (const auto & [name, needed] : dependencies->items()) {
                Shape present;
                present.types = type::object;
                present.object.demand(name).required = true;
                const bool is_schema = needed.is_object() || needed.is_boolean();
                for (const Json & other : needed) {
                    if (!is_schema && other.is_string()) {
                        present.object.demand(other.get<std::string>()).required = true;
                    }
                }
                const FormulaId with = all_of({ f_.add(std::move(present)), is_schema ? schema_of(needed, key + "/" + name) : ANYTHING });
                parts.push_back(f_.add(Formula{ Kind::any_of, { demanding(name, false), with } }));
            }
        }
    }

    Formulas & f_;
    Document & document_;
    const Place & place_;
    std::map<std::string, const Json *> values_;
    Shape shape_;
};

} // namespace

FormulaId read_schema(Formulas & formulas, const Json & root) {
    const bool is_old_draft = root.contains("$schema") && root.at("$schema").dump().find("draft-0") != std::string::npos;
    Document document(formulas, root);
    const FormulaId whole = document.formula_at(document.root());
    for (; !document.unread.empty(); document.unread.pop_front()) {
        const auto & [id, place] = document.unread.front();
        if (place.json->is_object()) {
            const FormulaId inner = Keywords(formulas, document, place).read(is_old_draft);
            formulas[id].parts[0] = inner;
        } else {
            formulas.note({ place.path, "must be a schema: an object, true or false", "" });
        }
    }
    return whole;
}

} // namespace lh::schemas
