// The CUDA runtime and the driver, as far as torch calls them. Kernels take time and compute nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <vector>

#include "timeline.h"
#include "values.h"

namespace {
constexpr Ns kRecordNs = 2'000, kQueryNs = 1'000;
constexpr double kThreadNs = 0.03;

struct Launch { dim3 grid, block; size_t shared; void* stream; };
thread_local std::vector<Launch> configured;

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void** arguments, void* stream) {
    run_kernel(stream, kThreadNs * grid.x * grid.y * grid.z * block.x * block.y * block.z);
    if (Effect effect = effect_of(kernel, arguments, grid.y)) device.in_order(stream, std::move(effect));
    return cudaSuccess;
}

int succeed() { return 0; }
}  // namespace

extern "C" {
// The truth, for scripts: seconds so far in kernels (0), copies (1) or collectives and their waits (4).
double emulated_gpu_seconds(int kind) {
    std::lock_guard guard(device.lock);
    return device.total_ns[Op::Kind(kind)] / 1e9;
}

cudaError_t cudaGetDeviceCount(int* count) { *count = device_count(); return cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { *index = current_device; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "error in the emulated device"; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorEmulated"; }

cudaError_t cudaSetDevice(int index) {
    if (index < 0 || index >= std::min(device_count(), kMostDevices)) return cudaErrorInvalidDevice;
    has_context[current_device = index] = true;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
    *p = {};
    strcpy(p->name, "NVIDIA A100-SXM4-40GB (emulated)");
    p->uuid.bytes[15] = index + 1;
    p->major = 8, p->multiProcessorCount = 108, p->warpSize = 32, p->totalGlobalMem = capacity();
    p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->maxBlocksPerMultiProcessor = 32;
    p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
    p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
    p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 166912, p->sharedMemPerMultiprocessor = 167936;
    p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->l2CacheSize = 40 << 20, p->memoryBusWidth = 5120;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    static const std::map<cudaDeviceAttr, int> known = {
        {cudaDevAttrMultiProcessorCount, 108}, {cudaDevAttrComputeCapabilityMajor, 8}, {cudaDevAttrWarpSize, 32},
        {cudaDevAttrMaxGridDimX, INT32_MAX}, {cudaDevAttrMaxThreadsPerBlock, 1024},
        {cudaDevAttrMaxSharedMemoryPerBlock, 49152}, {cudaDevAttrMaxSharedMemoryPerBlockOptin, 166912},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 167936}};
    *value = known.count(which) ? known.at(which) : 0;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void*) {
    *a = {};
    a->binaryVersion = a->ptxVersion = 80, a->maxThreadsPerBlock = 1024, a->numRegs = 32;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
    *count = 2;
    return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
    configured.push_back({grid, block, shared, stream});
    return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
    Launch last = configured.back();
    configured.pop_back();
    *grid = last.grid, *block = last.block, *shared = last.shared, *stream = last.stream;
    return 0;
}

int __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return 0; }
int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t, void* stream) { return launch(kernel, grid, block, arguments, stream); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
    return launch(kernel, grid, block, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* kernel, void** arguments) {
    return launch(kernel, c->gridDim, c->blockDim, arguments, c->stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) { *out = (cudaStream_t) new long; return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0, *greatest = -3; return cudaSuccess; }
// A capture that seemed to work would replay in no time.
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return cudaErrorNotSupported; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) { *status = cudaStreamCaptureStatusNone; return cudaSuccess; }

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    spend(kQueryNs);
    return device.ask([&] { return device.is_idle(stream); }) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    device.spin_until([&] { return device.is_idle(stream); });
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    auto is_idle = [](auto& entry) { return device.is_idle(entry.first); };
    device.spin_until([&] { return std::all_of(device.streams.begin(), device.streams.end(), is_idle); });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { *out = (cudaEvent_t) new Stamp(new Ns(0)); return cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { delete (Stamp*)event; return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    spend(kRecordNs);
    device.queue(stream, {Op::kRecord, 0, *(Stamp*)event = std::make_shared<Ns>(kUnknown)});
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    device.queue(stream, {Op::kWait, 0, *(Stamp*)event});
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    spend(kQueryNs);
    return device.ask([&] { return **(Stamp*)event <= now(); }) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    device.spin_until([&] { return **(Stamp*)event <= now(); });
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t last) {
    if (cudaEventQuery(first) || cudaEventQuery(last)) return cudaErrorNotReady;
    *ms = (**(Stamp*)last - **(Stamp*)first) / 1e6;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
    void* own = dlsym(RTLD_DEFAULT, name);
    *out = own ? own : (void*)succeed;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* active) { *flags = 0, *active = has_context[index]; return CUDA_SUCCESS; }
// CUPTI asks for the driver's private functions, and would call through an empty table.
CUresult cuGetExportTable(const void** table, const CUuuid*) { *table = nullptr; return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = (CUcontext)&has_context[current_device]; return CUDA_SUCCESS; }
}
