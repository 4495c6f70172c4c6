// cuBLAS's matrix products, summed in F32. Each counts as one kernel.
#include "cuda_bf16.h"
#include "runtime.hpp"

#include <cublas_v2.h>

#include <vector>

struct cublasContext {
    cudaStream_t stream = nullptr;
};

namespace {

using namespace cuda_on_cpu;

// A batch of column-major matrices.
struct Matrices {
    const void * data;
    cudaDataType type;
    int leading = 0;
    cublasOperation_t transposed = CUBLAS_OP_N;
    long long stride = 0;
    bool indirect = false; // `data` is an array of pointers, on the device

    template <typename T> T & at(int batch, long row, long column) const {
        const void * start = indirect ? static_cast<const void * const *>(data)[batch] : data;
        return static_cast<T *>(const_cast<void *>(start))[batch * stride + (transposed ? column + row * leading : row + column * leading)];
    }

    float get(int batch = 0, long row = 0, long column = 0) const {
        return type == CUDA_R_32F ? at<float>(batch, row, column) :
               type == CUDA_R_16F ? float(at<half>(batch, row, column)) : float(at<nv_bfloat16>(batch, row, column));
    }

    void set(int batch, long row, long column, float value) const {
        if (type == CUDA_R_32F) {
            at<float>(batch, row, column) = value;
        } else if (type == CUDA_R_16F) {
            at<half>(batch, row, column) = half(value);
        } else {
            at<nv_bfloat16>(batch, row, column) = value;
        }
    }
};

struct Product {
    int m, n, k, n_batches;
    Matrices a, b, c;

    void compute(int batch, float alpha, float beta) const {
        std::vector<float> row(k), columns(size_t(n) * k);
        for (size_t at = 0; at < columns.size(); ++at) {
            columns[at] = b.get(batch, long(at % k), long(at / k));
        }
        for (int i = 0; i < m; ++i) {
            for (int at = 0; at < k; ++at) {
                row[at] = a.get(batch, i, at);
            }
            for (int j = 0; j < n; ++j) {
                float sum = 0;
#pragma omp simd reduction(+ : sum)
                for (int at = 0; at < k; ++at) {
                    sum += row[at] * columns[size_t(j) * k + at];
                }
                c.set(batch, i, j, alpha * sum + (beta != 0 ? beta * c.get(batch, i, j) : 0));
            }
        }
    }
};

cublasStatus_t multiply(cublasHandle_t handle, const Product & product, const void * alpha, const void * beta, cublasComputeType_t precision) {
    const auto lock = lock_device();
    const cudaDataType scalar = precision == CUBLAS_COMPUTE_16F ? CUDA_R_16F : CUDA_R_32F;
    enqueue_kernel(handle->stream, "1x1x1 cublas", [product, alpha = Matrices{ alpha, scalar }.get(), beta = Matrices{ beta, scalar }.get()] {
        for (int batch = 0; batch < product.n_batches; ++batch) {
            product.compute(batch, alpha, beta);
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t * handle) {
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void *, size_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void * alpha,
                                          const void * a, cudaDataType type_a, int lda, long long stride_a,
                                          const void * b, cudaDataType type_b, int ldb, long long stride_b, const void * beta,
                                          void * c, cudaDataType type_c, int ldc, long long stride_c,
                                          int n_batches, cublasComputeType_t precision, cublasGemmAlgo_t) {
    return multiply(handle, { m, n, k, n_batches, { a, type_a, lda, op_a, stride_a }, { b, type_b, ldb, op_b, stride_b }, { c, type_c, ldc, CUBLAS_OP_N, stride_c } },
                    alpha, beta, precision);
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void * alpha,
                                   const void * const a[], cudaDataType type_a, int lda, const void * const b[], cudaDataType type_b, int ldb, const void * beta,
                                   void * const c[], cudaDataType type_c, int ldc, int n_batches, cublasComputeType_t precision, cublasGemmAlgo_t) {
    return multiply(handle, { m, n, k, n_batches, { a, type_a, lda, op_a, 0, true }, { b, type_b, ldb, op_b, 0, true }, { c, type_c, ldc, CUBLAS_OP_N, 0, true } },
                    alpha, beta, precision);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void * alpha,
                            const void * a, cudaDataType type_a, int lda, const void * b, cudaDataType type_b, int ldb, const void * beta,
                            void * c, cudaDataType type_c, int ldc, cublasComputeType_t precision, cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, 0, b, type_b, ldb, 0, beta, c, type_c, ldc, 0, 1, precision, algorithm);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const float * alpha,
                           const float * a, int lda, const float * b, int ldb, const float * beta, float * c, int ldc) {
    return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda, b, CUDA_R_32F, ldb, beta, c, CUDA_R_32F, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}
