// cuBLAS: a matrix product takes its FLOPs at three quarters of an A100's published peak for its type.
#include <cublasLt.h>
#include <cublas_v2.h>

#include "timeline.h"

namespace {
struct Handle { void* stream = nullptr; cublasMath_t math = CUBLAS_DEFAULT_MATH; };
struct Layout { cudaDataType type; double rows, columns; int batches = 1; };

cublasStatus_t multiply(void* stream, double products, cudaDataType type, bool tf32) {
    double teraflops = type == CUDA_R_16F || type == CUDA_R_16BF ? 312 : type == CUDA_R_32F && tf32 ? 156 : 19.5;
    run_kernel(stream, 2 * products / (0.75 * teraflops * 1e3));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t multiply(void* handle, double m, double n, double k, double batches, cudaDataType type) {
    auto* h = (Handle*)handle;
    return multiply(h->stream, m * n * k * batches, type, h->math == CUBLAS_TF32_TENSOR_OP_MATH);
}
}  // namespace

using Transpose = cublasOperation_t;
using Type = cudaDataType;
using Stride = long long;

extern "C" {
cublasStatus_t cublasCreate_v2(cublasHandle_t* out) { *out = (cublasHandle_t) new Handle; return {}; }
cublasStatus_t cublasSetStream_v2(cublasHandle_t h, cudaStream_t stream) { ((Handle*)h)->stream = stream; return {}; }
cublasStatus_t cublasSetMathMode(cublasHandle_t h, cublasMath_t math) { ((Handle*)h)->math = math; return {}; }

cublasStatus_t cublasSgemm_v2(cublasHandle_t h, Transpose, Transpose, int m, int n, int k, const float*, const float*, int, const float*, int,
                              const float*, float*, int) { return multiply(h, m, n, k, 1, CUDA_R_32F); }
cublasStatus_t cublasDgemm_v2(cublasHandle_t h, Transpose, Transpose, int m, int n, int k, const double*, const double*, int, const double*, int,
                              const double*, double*, int) { return multiply(h, m, n, k, 1, CUDA_R_64F); }
cublasStatus_t cublasSgemv_v2(cublasHandle_t h, Transpose, int m, int n, const float*, const float*, int, const float*, int,
                              const float*, float*, int) { return multiply(h, m, n, 1, 1, CUDA_R_32F); }
cublasStatus_t cublasSdot_v2(cublasHandle_t h, int n, const float*, int, const float*, int, float*) { return multiply(h, n, 1, 1, 1, CUDA_R_32F); }
cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t h, Transpose, Transpose, int m, int n, int k, const float*, const float*, int, Stride,
                                         const float*, int, Stride, const float*, float*, int, Stride, int batches) {
    return multiply(h, m, n, k, batches, CUDA_R_32F);
}
cublasStatus_t cublasGemmEx(cublasHandle_t h, Transpose, Transpose, int m, int n, int k, const void*, const void*, Type type, int, const void*, Type,
                            int, const void*, void*, Type, int, cublasComputeType_t, cublasGemmAlgo_t) { return multiply(h, m, n, k, 1, type); }
cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t h, Transpose, Transpose, int m, int n, int k, const void*, const void*, Type type, int, Stride,
                                          const void*, Type, int, Stride, const void*, void*, Type, int, Stride, int batches,
                                          cublasComputeType_t, cublasGemmAlgo_t) { return multiply(h, m, n, k, batches, type); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* out, cublasComputeType_t compute, Type) {
    *out = (cublasLtMatmulDesc_t) new cublasComputeType_t(compute);
    return {};
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t desc) { delete (cublasComputeType_t*)desc; return {}; }
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, Type type, uint64_t rows, uint64_t columns, int64_t) {
    *out = (cublasLtMatrixLayout_t) new Layout{type, double(rows), double(columns)};
    return {};
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { delete (Layout*)layout; return {}; }
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which, const void* value, size_t) {
    if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) ((Layout*)layout)->batches = *(const int*)value;
    return {};
}
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
    results[0] = {}, *found = 1;
    return {};
}
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t desc, const void*, const void*, cublasLtMatrixLayout_t left, const void*,
                              cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t result,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
    auto *a = (Layout*)left, *d = (Layout*)result;
    return multiply(stream, a->rows * a->columns * d->columns * d->batches, a->type, *(cublasComputeType_t*)desc == CUBLAS_COMPUTE_32F_FAST_TF32);
}
}
