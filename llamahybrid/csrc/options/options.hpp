// The options that a model was loaded with.
#pragma once

#include "llamahybrid.h"

#include <memory>
#include <string>

struct llama_model_loader;

namespace lh {

// A copy that owns its texts.
class Options : public lh_options {
public:
    // Null gives the defaults.
    explicit Options(const lh_options * given);
    Options(const Options &) = delete;
    Options & operator=(const Options &) = delete;

private:
    std::string profile_;
};

// While it loads.
lh_options options_of(const llama_model_loader & loader);

// The model must keep the result for as long as it lives.
std::shared_ptr<const Options> keep_options(const llama_model & model, const llama_model_loader & loader);
lh_options options_of(const llama_model & model);

// Rounded up.
size_t bytes_of_mib(double mib);

} // namespace lh
