// What the rest of the emulator needs to know of device memory.
#pragma once
#include <cstddef>

constexpr size_t kRealCopyBytes = 1 << 16;  // larger copies only take time

size_t used_device_bytes();

// Says that values will be put here, which must be gone when torch's allocator reuses the place.
void will_hold_values(void* at, size_t size);
