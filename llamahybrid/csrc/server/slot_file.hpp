#pragma once

// A saved slot holds a user's text, and fits only the weights and settings that made it. Those are recorded at the file's end.

#include "common.h"

#include <stdexcept>

namespace lh {

// llama.cpp writes to `temporary()`. The file gets its name only when it is whole.
class NewSlotFile {
  public:
    NewSlotFile() = default;
    NewSlotFile(const NewSlotFile &) = delete;
    ~NewSlotFile();

    // Throws std::invalid_argument if a file of another kind has that name.
    void begin(const std::string & path);
    const std::string & temporary() const { return temporary_; }
    // `adapters` are those that the slot's tokens were read with.
    void complete(const common_params & params, const std::vector<common_adapter_lora_info> & adapters);

  private:
    std::string path_, temporary_;
};

// The server's adapters, with the scales that the file's tokens were read with. Throws if the file does not fit this server.
std::vector<common_adapter_lora_info> check_slot_file(const std::string & path, const common_params & params);

} // namespace lh
