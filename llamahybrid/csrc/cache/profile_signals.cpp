#include "cache/profile_signals.hpp"

#include <atomic>

#ifdef _WIN32
#include <windows.h>
#else
#include <cerrno>
#include <csignal>
#include <fcntl.h>
#include <initializer_list>
#include <poll.h>
#include <thread>
#include <unistd.h>
#endif

namespace lh {

#ifdef _WIN32

namespace {

std::atomic<void (*)()> save_function{ nullptr };

BOOL WINAPI on_console_event(DWORD event) {
    if (event != CTRL_C_EVENT) { // Python and the server both handle that, and exit in order
        save_function.load()();
    }
    return FALSE; // on to the next handler; the last one ends the process
}

} // namespace

void save_before_termination(void (*save)()) {
    if (!save_function.exchange(save)) {
        SetConsoleCtrlHandler(on_console_event, TRUE);
    }
}

#else

namespace {

constexpr int HOLD_MS = 1000;

// Saving takes locks and allocates, which a signal handler may not. So the handler wakes a thread, through a pipe.
std::atomic<int> wake_saver{ -1 };
std::atomic<pid_t> saver_process{ 0 }; // a forked child has the handler, but not the thread

void raise_unhandled(int number) {
    std::signal(number, SIG_DFL);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
    std::raise(number);
}

void on_signal(int number) {
    const int interrupted_errno = errno;
    const char message = char(number);
    if (getpid() == saver_process && write(wake_saver, &message, 1) == 1) {
        poll(nullptr, 0, HOLD_MS); // the program should not go on, but this thread may hold a lock that the saver needs
    } else {
        raise_unhandled(number);
    }
    errno = interrupted_errno;
}

bool start_saver(void (*save)()) {
    int ends[2];
    if (pipe(ends) != 0) {
        return false;
    }
    for (int end : ends) {
        fcntl(end, F_SETFD, FD_CLOEXEC);
    }
    std::thread([save, from = ends[0]] {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        char number;
        while (read(from, &number, 1) == 1) {
            save();
            raise_unhandled(number);
        }
    }).detach();
    wake_saver = ends[1];
    saver_process = getpid();
    return true;
}

} // namespace

void save_before_termination(void (*save)()) {
    if (saver_process != getpid() && !start_saver(save)) {
        return;
    }
    for (int number : { SIGTERM, SIGHUP }) {
        struct sigaction action;
        if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
            action.sa_handler = on_signal;
            action.sa_flags = SA_RESTART;
            sigaction(number, &action, nullptr);
        }
    }
}

#endif

} // namespace lh
