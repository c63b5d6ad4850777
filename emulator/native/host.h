// The host's clock and settings.
#pragma once
#include <cstdint>
#include <cstdlib>
#include <ctime>

using Ns = int64_t;
constexpr Ns kUnknown = INT64_MAX;

inline Ns now(clockid_t clock = CLOCK_MONOTONIC) {
    timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1'000'000'000LL + t.tv_nsec;
}

inline void spend(Ns host_ns) {
    for (Ns until = now() + host_ns; now() < until;) {}
}

inline double setting(const char* name, double fallback) {
    const char* text = getenv(name);
    return text ? atof(text) : fallback;
}

inline int device_count() { return setting("EMULATED_GPUS", setting("LOCAL_WORLD_SIZE", 1)); }
inline size_t capacity() { return setting("EMULATED_GPU_GB", 40) * (1 << 30); }
