// Which requests a server answers. Any web page can make a browser send one to this machine, either openly, with the
// page's Origin, or under a name of the page's own that it has made to resolve to this machine, which Host then shows.

#include "llamahybrid.h"

#include <algorithm>
#include <cctype>
#include <sstream>
#include <string>
#include <vector>

namespace {

bool starts_with(const std::string & text, const std::string & start) {
    return text.compare(0, start.size(), start) == 0;
}

bool ends_with(const std::string & text, const std::string & end) {
    return text.size() >= end.size() && text.compare(text.size() - end.size(), end.size(), end) == 0;
}

// An origin, a Host header or an IP address, in lower case.
struct Address {
    std::string scheme, name, port;

    explicit Address(std::string text) {
        std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return char(std::tolower(c)); });
        text.erase(0, text.find_first_not_of(" \t"));
        if (const size_t end = text.find("://"); end != std::string::npos) {
            scheme = text.substr(0, end);
            text.erase(0, end + 3);
        }
        name = text.substr(0, text.find_first_of("/ \t"));
        const size_t colon = name.rfind(':');
        if (colon != std::string::npos && colon > 0 && (name[colon - 1] == ']' || name.find(':') == colon)) {
            port = name.substr(colon + 1);
            name.erase(colon);
        }
        if (starts_with(name, "[") && ends_with(name, "]")) {
            name = name.substr(1, name.size() - 2);
        }
        if ((scheme == "http" && port == "80") || (scheme == "https" && port == "443")) {
            port.clear();
        }
    }

    bool is_loopback() const {
        const std::string ipv4 = starts_with(name, "::ffff:") ? name.substr(7) : name;
        return name == "::1" || (starts_with(ipv4, "127.") && ipv4.find_first_not_of("0123456789.") == std::string::npos);
    }

    // No one on the internet can own these names.
    bool is_this_machine() const {
        return is_loopback() || name == "localhost" || ends_with(name, ".localhost") || name == "0.0.0.0" || name == "::";
    }

    // Desktop apps and editors load their pages under schemes of their own, which a web page cannot have.
    bool is_app() const { return !scheme.empty() && !starts_with(scheme, "http") && scheme != "ftp" && !ends_with(scheme, "extension"); }

    bool is_host_of_containers() const { return name == "host.docker.internal" || name == "host.containers.internal"; }

    // An entry without a scheme allows every origin that has its name.
    bool allows(const Address & origin) const {
        return name == origin.name && (scheme.empty() || (scheme == origin.scheme && port == origin.port));
    }
};

std::vector<Address> entries_of(const std::string & list) {
    std::vector<Address> entries;
    std::istringstream stream(list);
    for (std::string entry; std::getline(stream, entry, ',');) {
        entries.emplace_back(entry);
    }
    return entries;
}

} // namespace

const char * lh_foreign_header(const char * host_header, const char * origin_header, const char * local_address, const char * allowed) {
    const Address host(host_header), origin(origin_header);
    bool host_is_known = !*host_header || !Address(local_address).is_loopback() || host.is_this_machine() || host.is_host_of_containers();
    bool origin_is_known = !*origin_header || origin.is_this_machine() || origin.is_app() || (!origin.scheme.empty() && origin.name == host.name);
    for (const Address & entry : entries_of(allowed)) {
        host_is_known |= entry.name == "*" || entry.name == host.name;
        origin_is_known |= entry.name == "*" || entry.allows(origin);
    }
    return !host_is_known ? "Host" : !origin_is_known ? "Origin" : nullptr;
}
