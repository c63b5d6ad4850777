// The file of executed intervals that truth.py reads. It is mapped, so a killed process loses none.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "host.h"

struct Interval {
    enum Kind : int64_t { kUnused, kKernel, kCopy, kCollective, kHostWait } kind;
    Ns start, end;  // kUnknown while it lasts
};

class Truth {
  public:
    // The caller may move the end later. The device's index stands in for a RANK that is not set.
    Interval* add(Interval interval, int device_index) {
        if (!folder) return &(discarded = interval);
        if (!first) create(device_index);
        if (count % kChunk == 0) grow();
        return &(first[count++] = interval);
    }

  private:
    static constexpr size_t kChunk = 4096, kChunkBytes = kChunk * sizeof(Interval), kMostBytes = 1ULL << 34;
    const char* folder = getenv("EMULATED_TRUTH") && *getenv("EMULATED_TRUTH") ? getenv("EMULATED_TRUTH") : nullptr;
    std::string path;
    Interval *first = nullptr, discarded;
    size_t count = 0;
    int file = -1;

    void create(int device_index) {
        int rank = setting("RANK", device_index);
        path = std::string(folder) + "/rank-" + std::to_string(rank) + "-" + std::to_string(getpid()) + ".intervals";
        file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
        require(file >= 0);
        first = (Interval*)mmap(nullptr, kMostBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
        require(first != MAP_FAILED);
    }

    void grow() {
        size_t size = count * sizeof(Interval);
        require(size + kChunkBytes <= kMostBytes && ftruncate(file, size + kChunkBytes) == 0);
        // Written pages would count as the script's memory, and look like a leak.
        madvise(first, size, MADV_DONTNEED);
    }

    // A truth with gaps would be worse than none.
    void require(bool is_fine) {
        if (is_fine) return;
        perror(("emulator: cannot write " + path).c_str());
        _exit(70);
    }
};
