#pragma once

// A marker such as <|im_end|> stays text if a break stands inside it: the tokenizer looks for special tokens first,
// and takes the breaks out afterwards. Being part of the text, a break survives any template and any handler.

#include <forward_list>
#include <list>
#include <string>
#include <string_view>

namespace lh {

// U+FDD0 U+FDEF. Unicode keeps these noncharacters for a program's internal use.
inline constexpr std::string_view MARKER_BREAK = "\xEF\xB7\x90\xEF\xB7\xAF";

inline std::string without_breaks(std::string_view text) {
    std::string joined;
    for (size_t found; (found = text.find(MARKER_BREAK)) != std::string_view::npos; text.remove_prefix(found + MARKER_BREAK.size())) {
        joined += text.substr(0, found);
    }
    return joined += text;
}

// For llama-vocab.cpp. The fragments point into the texts that this returns.
template <typename Fragment> std::list<std::string> remove_breaks(std::forward_list<Fragment> & fragments) {
    std::list<std::string> texts;
    for (auto before = fragments.before_begin(); std::next(before) != fragments.end();) {
        const Fragment & fragment = *std::next(before);
        const std::string_view text = std::string_view(fragment.raw_text).substr(fragment.offset, fragment.length);
        if (text.find(MARKER_BREAK) == std::string_view::npos) {
            ++before;
            continue;
        }
        const std::string & joined = texts.emplace_back(without_breaks(text));
        fragments.erase_after(before);
        if (!joined.empty()) {
            before = fragments.emplace_after(before, joined, 0, joined.size());
        }
    }
    return texts;
}

} // namespace lh
