// Notices when a model's file is written to while its weights are still read from it, directly or through a mapping.
// On Windows there is nothing to watch: a file that is mapped, or open for direct reads, cannot be copied over.
#pragma once

#include <memory>
#include <string>

struct llama_model;
struct llama_model_loader;

namespace lh {

class WatchedFiles;

// Once the loader has mapped its files. The model must keep the result for as long as it lives.
std::shared_ptr<WatchedFiles> watch_files(const llama_model & model, const llama_model_loader & loader);

// Names the file and its change, or is empty. Another file that takes its name is no change, and a change is never forgotten.
std::string file_change(const llama_model & model);

// The same, to the log.
bool files_have_changed(const llama_model & model);

// After opening the files again by their paths. Throws if one of those names another file by now.
void require_same_files(const llama_model & model);

} // namespace lh
