#include "memory/pages.hpp"

#include <cstdint>
#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace lh {

namespace {

constexpr size_t HUGE_PAGE = 2 << 20;

} // namespace

size_t page_size() {
#ifdef _WIN32
    return 4096;
#else
    return size_t(sysconf(_SC_PAGESIZE));
#endif
}

void FreeHugePages::operator()(char * memory) const {
    ::operator delete(memory, std::align_val_t(HUGE_PAGE));
}

HugePages allocate_huge_pages(size_t size) {
    HugePages memory(static_cast<char *>(::operator new(size, std::align_val_t(HUGE_PAGE), std::nothrow)));
#ifdef __linux__
    if (memory) {
        madvise(memory.get(), size, MADV_HUGEPAGE);
    }
#endif
    return memory;
}

void release_mapped_pages(const char * data, size_t size) {
    const uintptr_t page = page_size(), first = (uintptr_t(data) + page - 1) / page * page, end = (uintptr_t(data) + size) / page * page;
    if (first >= end) {
        return;
    }
#ifdef _WIN32
    VirtualUnlock(reinterpret_cast<void *>(first), end - first); // which takes pages that are not locked out of the working set
#else
    madvise(reinterpret_cast<void *>(first), end - first, MADV_DONTNEED);
#endif
}

} // namespace lh
