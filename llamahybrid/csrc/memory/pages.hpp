// Taking pages of RAM from the system, and giving them back.
#pragma once

#include <memory>

namespace lh {

size_t page_size();

struct FreeHugePages {
    void operator()(char * memory) const;
};
using HugePages = std::unique_ptr<char, FreeHugePages>;

// Null if it is refused. The system gives it a page at a time, as it is used, and the pages are huge where it allows that.
HugePages allocate_huge_pages(size_t size);

// Takes the whole pages within a part of a mapped file out of this process's memory. They can still be read.
// A page that is shared with a neighbour stays, as reading it again would map its surroundings too.
void release_mapped_pages(const char * data, size_t size);

} // namespace lh
