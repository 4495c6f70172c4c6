#include "chat/reasoning_effort.hpp"

#include "chat/fields.hpp"

namespace lh {
namespace {

using Levels = std::vector<std::string>;

bool has(const Levels & levels, const std::string & level) {
    return std::find(levels.begin(), levels.end(), level) != levels.end();
}

} // namespace

void apply_reasoning_effort(const std::string & effort, const common_chat_templates * templates, common_chat_templates_inputs & inputs) {
    if (effort.empty()) {
        return;
    }
    const Json abilities = common_chat_templates_get_caps(templates);
    const Levels usual = { "minimal", "low", "medium", "high", "xhigh", "max" };
    const Levels own = abilities.at("reasoning_effort_levels").get<Levels>(), rejected = abilities.at("reasoning_effort_rejected").get<Levels>();
    if (effort == "none") {
        inputs.enable_thinking = false;
        inputs.chat_template_kwargs["enable_thinking"] = "false";
        if (!has(own, effort)) { // as a level, it would make some templates fail
            inputs.chat_template_kwargs.erase("reasoning_effort");
            return;
        }
    } else if (has(rejected, effort) || !(has(usual, effort) || has(own, effort))) {
        const std::string known = (has(own, "none") ? "" : "none, ") + string_join(own.empty() ? usual : own, ", ");
        refuse("reasoning_effort", "must be one of " + known + " for this model, not " + Json(effort).dump());
    }
    inputs.chat_template_kwargs["reasoning_effort"] = Json(effort).dump();
}

} // namespace lh
