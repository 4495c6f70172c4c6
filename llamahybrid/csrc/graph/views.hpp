#pragma once

namespace lh {

// The tensor whose memory a view lies in, or else the tensor itself.
template <typename Tensor> Tensor * base_of(Tensor * tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

} // namespace lh
