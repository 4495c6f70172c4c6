// The ways in which a process ends without running its exit handlers.
#pragma once

namespace lh {

// From now on, `save` runs on a thread of its own before SIGTERM or SIGHUP ends the process or, on Windows,
// before Ctrl+Break or the closing of its console does. A signal that the program handles or ignores is left alone.
// Calls must not overlap.
void save_before_termination(void (*save)());

} // namespace lh
