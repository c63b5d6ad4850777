// NVML, as the process that uses the device sees it. No wheel has its header, so the types are spelled out.
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstring>

#include "memory.h"
#include "timeline.h"

namespace {
enum Status { kSuccess = 0, kUninitialized = 1, kInvalidArgument = 2, kNotFound = 6, kInsufficientSize = 7, kLibraryNotFound = 12 };

constexpr Ns kSamplePeriodNs = 1'000'000'000 / 6;
constexpr unsigned kOtherPid = (1 << 22) + 1;  // above any that Linux gives out
constexpr unsigned long long kOtherBytes = 1ULL << 30;
constexpr unsigned kNoInstance = ~0U;

struct Rates { unsigned gpu, memory; };
struct Memory { unsigned long long total, free, used; };
struct Process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
struct Sample { unsigned pid; unsigned long long time_us; unsigned sm, memory, encoder, decoder; };

// A handle is the device's index plus one, as is the last byte of its UUID.
using Handle = intptr_t;
std::atomic<int> users;

Status check(Handle handle) { return !users ? kUninitialized : handle < 1 || handle > device_count() ? kInvalidArgument : kSuccess; }
double other_share() { return setting("EMULATED_OTHER_PROCESS", 0); }
unsigned percent(double share) { return std::lround(100 * std::min(1.0, share)); }

// The driver's figure changes once a period, however often it is read.
Span last_period() {
    Ns end = now() / kSamplePeriodNs * kSamplePeriodNs;
    return {end - kSamplePeriodNs, end};
}

bool is_ours(Handle handle) { return device.ask([&] { return device.index == handle - 1; }); }
double own_share(Handle handle, Span period) { return is_ours(handle) ? double(device.busy_ns(period)) / kSamplePeriodNs : 0; }
void write_uuid(Handle handle, char* out, size_t size) { snprintf(out, size, "GPU-00000000-0000-0000-0000-%012lx", handle); }

template <class Item> Status give(const std::vector<Item>& items, Item* out, unsigned* count) {
    bool fits = items.size() <= (out ? *count : 0);
    *count = items.size();
    if (fits) std::copy(items.begin(), items.end(), out);
    return fits ? kSuccess : kInsufficientSize;
}
}  // namespace

extern "C" {
int nvmlInitWithFlags(unsigned) {
    if (!setting("EMULATED_NVML", 1)) return kLibraryNotFound;
    users++;
    return kSuccess;
}

int nvmlInit() { return nvmlInitWithFlags(0); }
int nvmlInit_v2() { return nvmlInitWithFlags(0); }
int nvmlShutdown() { return users ? (users--, kSuccess) : kUninitialized; }
const char* nvmlErrorString(int) { return "error in the emulated NVML"; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = device_count(); return users ? kSuccess : kUninitialized; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* out) { return check(*out = Handle(index) + 1); }
int nvmlDeviceGetUUID(Handle handle, char* out, unsigned size) { write_uuid(handle, out, size); return check(handle); }

int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* out) {
    if (!users) return kUninitialized;
    char known[64];
    for (Handle handle = 1; handle <= device_count(); handle++) {
        write_uuid(handle, known, sizeof known);
        if (!strcmp(uuid, known)) return *out = handle, kSuccess;
    }
    return kNotFound;
}

int nvmlDeviceGetUtilizationRates(Handle handle, Rates* out) {
    *out = {percent(own_share(handle, last_period()) + other_share()), 0};
    return check(handle);
}

int nvmlDeviceGetMemoryInfo(Handle handle, Memory* out) {
    auto used = std::min<unsigned long long>(capacity(), (is_ours(handle) ? used_device_bytes() : 0) + (other_share() ? kOtherBytes : 0));
    *out = {capacity(), capacity() - used, used};
    return check(handle);
}

// Only torch's out-of-memory message calls the first version.
int nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count, void*) { *count = 0; return kSuccess; }

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, Process* out) {
    if (Status status = check(handle)) return status;
    std::vector<Process> processes;
    if (has_context[handle - 1]) processes.push_back({unsigned(getpid()), used_device_bytes(), kNoInstance, kNoInstance});
    if (other_share()) processes.push_back({kOtherPid, kOtherBytes, kNoInstance, kNoInstance});
    return give(processes, out, count);
}

// A process that ran nothing has no sample. Times are the wall clock's.
int nvmlDeviceGetProcessUtilization(Handle handle, Sample* out, unsigned* count, unsigned long long seen_us) {
    if (Status status = check(handle)) return status;
    static const Ns wall_offset = now(CLOCK_REALTIME) - now();
    Span period = last_period();
    unsigned long long time_us = (period.end + wall_offset) / 1000;
    std::vector<Sample> samples;
    if (unsigned own = percent(own_share(handle, period))) samples.push_back({unsigned(getpid()), time_us, own});
    if (unsigned other = percent(other_share())) samples.push_back({kOtherPid, time_us, other});
    if (samples.empty() || time_us <= seen_us) return *count = 0, kNotFound;
    return give(samples, out, count);
}
}
