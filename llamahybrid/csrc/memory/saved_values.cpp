#include "memory/saved_values.hpp"

#include "ggml-backend.h"
#include "llama-impl.h"
#include "llama-io.h"

#include <algorithm>
#include <cstring>

namespace lh {

namespace {

template <typename T> T read(llama_io_read_i & io) {
    T value;
    io.read(&value, sizeof(value));
    return value;
}

std::vector<char> read_transposed(llama_io_read_i & io, size_t n_rows, size_t n_columns, size_t element_size) {
    constexpr size_t ROWS_AT_ONCE = 32; // so that whole cache lines are written
    std::vector<char> result(n_rows * n_columns * element_size), rows;
    for (size_t first = 0; first < n_rows; first += ROWS_AT_ONCE) {
        const size_t count = std::min(ROWS_AT_ONCE, n_rows - first);
        rows.resize(count * n_columns * element_size);
        io.read(rows.data(), rows.size());
        for (size_t column = 0; column < n_columns; ++column) {
            for (size_t row = 0; row < count; ++row) {
                std::memcpy(&result[(column * n_rows + first + row) * element_size], &rows[(row * n_columns + column) * element_size], element_size);
            }
        }
    }
    return result;
}

} // namespace

bool read_values_of_other_layout(llama_io_read_i & io, bool saved_transposed, ggml_tensor * values, uint32_t width, const std::vector<uint32_t> & cells) {
    const size_t element_size = ggml_type_size(values->type), n_cells = cells.size();
    const bool same_type = read<int32_t>(io) == values->type && !ggml_is_quantized(values->type);
    const bool same_width = saved_transposed ? read<uint32_t>(io) == element_size && read<uint32_t>(io) == width : read<uint64_t>(io) == width * element_size;
    if (!same_type || !same_width) {
        LLAMA_LOG_ERROR("the state's values are of another %s than the context's\n", same_type ? "size" : "type");
        return false;
    }
    const std::vector<char> converted = saved_transposed ? read_transposed(io, width, n_cells, element_size) : read_transposed(io, n_cells, width, element_size);
    // Rows of the cache are written in runs of neighbouring cells.
    const size_t cell_size = saved_transposed ? width * element_size : element_size, n_rows = saved_transposed ? 1 : width;
    for (size_t first = 0, end = 1; first < n_cells; first = end++) {
        while (end < n_cells && cells[end] == cells[end - 1] + 1) {
            ++end;
        }
        for (size_t row = 0; row < n_rows; ++row) {
            ggml_backend_tensor_set(values, &converted[(row * n_cells + first) * cell_size], (row * values->ne[1] + cells[first]) * cell_size, (end - first) * cell_size);
        }
    }
    return true;
}

} // namespace lh
