// Device and pinned memory, and copies. Small copies move real values, and all else reads as zeros.
#include "memory.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>

#include "timeline.h"

namespace {
constexpr double kDeviceBytesPerNs = 700, kPinnedBytesPerNs = 24, kPageableBytesPerNs = 8;

struct Block { size_t size; bool is_device; };
auto& blocks = *new std::map<const char*, Block>;
auto& written = *new std::map<char*, size_t>;
auto& blocks_lock = *new std::mutex;
std::atomic<size_t> used_bytes;

cudaError_t allocate(void** out, size_t size, bool is_device) {
    std::lock_guard guard(blocks_lock);
    if (is_device && used_bytes + size > capacity()) return cudaErrorMemoryAllocation;
    *out = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*out == MAP_FAILED) return cudaErrorMemoryAllocation;
    blocks[(char*)*out] = {size, is_device};
    used_bytes += is_device ? size : 0;
    has_context[current_device] = true;
    return cudaSuccess;
}

cudaError_t release(void* at) {
    std::lock_guard guard(blocks_lock);
    if (auto found = blocks.find((char*)at); found != blocks.end()) {
        used_bytes -= found->second.is_device ? found->second.size : 0;
        written.erase(written.lower_bound((char*)at), written.lower_bound((char*)at + found->second.size));
        munmap(at, found->second.size + 1);
        blocks.erase(found);
    }
    return cudaSuccess;
}

cudaMemoryType memory_type(const void* at) {
    std::lock_guard guard(blocks_lock);
    auto after = blocks.upper_bound((const char*)at);
    if (after == blocks.begin()) return cudaMemoryTypeUnregistered;
    auto& [start, block] = *--after;
    if (at >= start + block.size) return cudaMemoryTypeUnregistered;
    return block.is_device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
}

// Kernels write nothing, so an old value would pass for a result, such as the count of nonzero().
void forget_values(char* at, size_t size) {
    std::lock_guard guard(blocks_lock);
    auto each = written.lower_bound(at);
    for (; each != written.end() && each->first < at + size; each = written.erase(each)) {
        size_t inside = std::min<size_t>(each->second, at + size - each->first);
        if (inside < each->second) written[at + size] = std::max(written[at + size], each->second - inside);
        device.in_order(nullptr, [start = each->first, inside] { memset(start, 0, inside); });
    }
}
}  // namespace

size_t used_device_bytes() { return used_bytes; }

void will_hold_values(void* at, size_t size) {
    std::lock_guard guard(blocks_lock);
    written[(char*)at] = std::max(written[(char*)at], size);
}

// torch's caching allocator calls this for every block that it hands out or takes back.
namespace c10 {
struct Device { int8_t type, index; };

void reportMemoryUsageToProfiler(void* at, int64_t change, size_t allocated, size_t reserved, Device where) {
    constexpr int8_t kCuda = 1;
    static auto* original = (decltype(&reportMemoryUsageToProfiler))dlsym(
        dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
    if (where.type == kCuda && change > 0) forget_values((char*)at, change);
    original(at, change, allocated, reserved, where);
}
}  // namespace c10

extern "C" {
cudaError_t cudaMalloc(void** out, size_t size) { return allocate(out, size, true); }
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) { return allocate(out, size, false); }
cudaError_t cudaFreeHost(void* at) { return cudaFree(at); }
cudaError_t cudaFree(void* at) { cudaDeviceSynchronize(); return release(at); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = (*total = capacity()) - used_bytes; return cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* at) {
    *a = {};
    a->type = memory_type(at), a->device = current_device;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    cudaMemoryType target = memory_type(to), source = memory_type(from);
    bool is_pageable = target == cudaMemoryTypeUnregistered || source == cudaMemoryTypeUnregistered;
    double rate = target == source ? kDeviceBytesPerNs : is_pageable ? kPageableBytesPerNs : kPinnedBytesPerNs;
    spend(kLaunchNs);
    Op copy{Op::kCopy, kSmallestKernelNs + Ns(size / rate)};
    if (size <= kRealCopyBytes) {
        if (target == cudaMemoryTypeDevice) will_hold_values(to, size);
        if (source == cudaMemoryTypeUnregistered)
            copy.effects = {[to, staged = std::string((const char*)from, size)] { staged.copy((char*)to, staged.size()); }};
        else
            copy.effects = {[=] { memmove(to, from, size); }};
    }
    device.queue(stream, std::move(copy));
    // Pageable memory is staged: the host waits, except for a small copy to the device.
    if (is_pageable && (target != cudaMemoryTypeDevice || size > kRealCopyBytes)) cudaStreamSynchronize(stream);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, size, kind, nullptr);
    return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* at, int value, size_t size, cudaStream_t stream) {
    run_kernel(stream, size / (2 * kDeviceBytesPerNs));
    if (size > kRealCopyBytes) return cudaSuccess;
    will_hold_values(at, size);
    device.in_order(stream, [=] { memset(at, value, size); });
    return cudaSuccess;
}
}
