#include "server/access.hpp"

#include "llamahybrid.h"
#include "server-common.h"

namespace lh {

bool admits_local_apps(const common_params & params) {
    const bool runs_tools = !params.server_tools.empty() || !params.mcp_servers_config.empty() || !params.mcp_servers_json.empty() || params.ui_mcp_proxy;
    return params.cors_origins != "localhost" && !runs_tools;
}

std::string refusal_of_foreign_page(const common_params & params, const std::string & host, const std::string & origin, const std::string & local_address) {
    const std::string allowed = string_join(params.hostnames, ",") + (params.cors_origins_explicit ? "," + params.cors_origins : "");
    const char * header = lh_foreign_header(host.c_str(), origin.c_str(), local_address.c_str(), allowed.c_str());
    if (!header || !admits_local_apps(params)) {
        return "";
    }
    const std::string value = json(std::string(header) == "Host" ? host : origin).dump_safe();
    const std::string message = std::string("the ") + header + " " + value + " is not allowed; if it is yours, name it in --cors-origins";
    SRV_WRN("%s\n", message.c_str());
    return safe_json_to_str({ { "error", format_error_response(message, ERROR_TYPE_PERMISSION) } });
}

} // namespace lh
