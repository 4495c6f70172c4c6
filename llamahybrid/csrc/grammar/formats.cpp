#include "grammar/formats.hpp"

namespace lh::schemas {
namespace {

using Text = std::string;

const Text LEAP_YEAR = R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
const Text DATE = R"(((?!0000)\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" + LEAP_YEAR + "-02-29)";
const Text HOUR_MINUTE = R"(([01]\d|2[0-3]):[0-5]\d)";
const Text TIME = HOUR_MINUTE + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + HOUR_MINUTE + ")";
const Text DURATION = R"(P(\d{1,5}W|(?=.)(\d{1,4}Y)?(\d{1,5}M)?(\d{1,6}D)?(T(?=.)(\d{1,5}H)?(\d{1,6}M)?(\d{1,9}(\.\d{1,6})?S)?)?))";

const Text HEX = "[0-9a-fA-F]";
const Text OCTET = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
const Text IPV4 = OCTET + R"((\.)" + OCTET + "){3}";
const Text WORD = "[A-Za-z0-9]+";
// 64 characters in all keep each part within its own limit.
const Text EMAIL = R"((?=.{0,64}$)[\w%+'-]+(\.[\w%+'-]+)*@()" + WORD + "(-" + WORD + R"()*\.)+[A-Za-z]{2,})";
const Text POINTER = "(/([^~/]|~[01])*)*";

Text label(int length) {
    return "[A-Za-z0-9]([A-Za-z0-9-]{0," + std::to_string(length - 2) + "}[A-Za-z0-9])?";
}

Text ipv6() {
    const Text group = HEX + "{1,4}";
    Text options = "(" + group + ":){7}" + group + "|::ffff:" + IPV4;
    for (int n_before = 0; n_before <= 7; ++n_before) {
        options += "|" + (n_before == 0 ? ":" : "(" + group + ":){" + std::to_string(n_before) + "}") +
            (n_before == 7 ? ":" : "(:|(:" + group + "){1," + std::to_string(7 - n_before) + "})");
    }
    return "(" + options + ")";
}

Text uuid(const Text & version, const Text & variant) {
    return HEX + "{8}-" + HEX + "{4}-" + version + HEX + "{3}-" + variant + HEX + "{3}-" + HEX + "{12}";
}

// `more` is the inside of a class of the characters that an IRI adds.
Text uri(const Text & more, bool may_be_relative) {
    const auto one_of = [&](const Text & signs) { return R"(([\w.~!$&'()*+,;=)" + more + signs + "-]|%" + HEX + HEX + ")"; };
    const Text tail = one_of(":@/?") + "*", name = R"([\w.~)" + more + "-]+";
    const Text authority = "//((" + name + "(:" + name + ")?@)?" + name + R"((:\d+)?([/?])" + tail + ")?|/" + tail + ")";
    const Text rooted = authority + "|/(" + one_of(":@?") + tail + ")?";
    const Text absolute = "[A-Za-z][A-Za-z0-9+.-]*:(" + rooted + "|" + one_of(":@") + tail + ")";
    return "(" + absolute + (may_be_relative ? "|" + rooted + "|" + one_of("@") + "*(\\?" + tail + ")?|" + one_of("@") + "+/" + tail : "") + ")(#" + tail + ")?";
}

// Of what regex engines share: classes, escapes, repeats, and groups two deep.
Text regex() {
    const Text escape = R"(\\[dDsSwWnrt\\.*+?^$|(){}\[\]/])";
    const Text set = R"(\[\^?([\w .,:;@#%/+*?!=$(){}'"<>]|a-[fz]|A-[FZ]|[01]-9|)" + escape + R"()+-?\])";
    const Text repeat = R"((([*+?]|\{(\d\d?,?|[01],[1-9]|\d,[1-9]\d)\})\??)?)";
    Text whole;
    for (int depth = 0; depth < 3; ++depth) {
        whole = R"((([^\\*+?^$|(){}\[\]]|)" + escape + "|" + set + (depth > 0 ? R"(|\((\?:)?)" + whole + R"(\))" : "") + ")" + repeat + R"(|[|^$]|\\b)*)";
    }
    return whole;
}

// Each format's texts that every validator takes, and a search that finds all that any might.
std::map<Text, std::pair<Text, Text>> all_formats() {
    const Text international = R"(\u00A0-\uD7FF\uF900-\uFDCF)", any_date = R"(^\d{4}-\d\d?-\d\d?)", any_ipv4 = R"(^\d+\.\d+\.\d+\.\d+$)";
    const Text hostname = label(63) + R"((\.)" + label(31) + "){0,5}", any_hostname = "^[^:/@ ]*$";
    const Text any_uri = "^[A-Za-z][A-Za-z0-9+.-]*:", any_uuid = "^[0-9a-fA-F{}:urnid-]{32,}$";
    const Text base64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?";
    std::map<Text, std::pair<Text, Text>> formats = {
        { "date", { DATE, any_date + "$" } },
        { "time", { TIME, R"(^\d\d?:\d)" } },
        { "date-time", { DATE + "T" + TIME, any_date + "[Tt ]" } },
        { "duration", { DURATION, "^[-+]?P" } },
        { "email", { EMAIL, "@" } },
        { "idn-email", { EMAIL, "@" } },
        { "hostname", { hostname, any_hostname } },
        { "idn-hostname", { R"((?!(.*\.)?..--))" + hostname, any_hostname } },
        { "ipv4", { IPV4, any_ipv4 } },
        { "ipv6", { ipv6(), "^[0-9a-fA-F]*:" } },
        { "ipvanyaddress", { IPV4 + "|" + ipv6(), "" } },
        { "uri", { uri("", false), any_uri } },
        { "iri", { uri(international, false), any_uri } },
        { "uri-reference", { uri("", true), "" } },
        { "iri-reference", { uri(international, true), "" } },
        { "uri-template", { R"(([\w.~!#$&()*+,/:;=?@\[\]-]|%)" + HEX + HEX + R"(|\{[+#./;?&]?[A-Za-z]\w*\*?(,[A-Za-z]\w*\*?)*\})*)", "" } },
        { "json-pointer", { POINTER, "^(/|$)" } },
        { "relative-json-pointer", { R"((0|[1-9]{1,4})(#|)" + POINTER + ")", R"(^\d)" } },
        { "regex", { regex(), "" } },
        { "uuid", { uuid(HEX, HEX), any_uuid } },
        { "base64", { base64, "" } },
        { "byte", { base64, "" } },
    };
    for (const Text version : { "1", "2", "3", "4", "5", "6", "7", "8" }) {
        formats["uuid" + version] = { uuid(version, "[89abAB]"), any_uuid };
    }
    return formats;
}

} // namespace

PatternPtr format_pattern(const std::string & name, const std::string & path) {
    static const auto formats = all_formats();
    const auto known = formats.find(name);
    return known == formats.end() ? nullptr : std::make_shared<const Pattern>(Pattern{ "^(" + known->second.first + ")$", known->second.second, path });
}

} // namespace lh::schemas
