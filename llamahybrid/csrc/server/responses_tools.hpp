#pragma once

// A chat template knows only functions. Each tool that a client of the Responses API runs itself is offered as one,
// and a call of that function goes back as the tool's own kind of item.

#include "json.h"

namespace lh {

class ResponsesTools {
  public:
    // Those of "tools", and those that items of "input" add.
    explicit ResponsesTools(const common_json & request);

    const common_json & functions() const { return functions_; }
    // The types of the tools that OpenAI would run, such as web search.
    const std::vector<std::string> & hosted() const { return hosted_; }

    // The function that stands for a tool or a past call.
    std::string function_name(const common_json & named) const;
    // The same for a tool_choice, which has no field for a namespace.
    std::string function_chosen_by(const common_json & choice) const;
    // A past call, as a function_call item; null if the item is no call that a client runs.
    common_json as_function_call(const common_json & item) const;

    // The item for a call, but for its ids and status. Null if its kind holds the arguments as an object and they are not yet whole.
    common_json item_for(const std::string & function, const std::string & arguments) const;

  private:
    struct Tool {
        std::string type, space, name;

        bool operator==(const Tool & other) const { return type == other.type && space == other.space && name == other.name; }
    };

    void offer_all(common_json tools, const std::string & path, const std::string & space, std::string introduction);
    static Tool identify(const common_json & named, const std::string & space);

    common_json functions_ = common_json::array();
    std::map<std::string, Tool> by_function_;
    std::vector<std::string> hosted_;
};

} // namespace lh
