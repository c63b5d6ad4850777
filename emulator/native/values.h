// The few kernels that do compute.
#pragma once
#include "timeline.h"

// What this launch does to memory, which for nearly all kernels is nothing. `rows` is the grid's y.
Effect effect_of(const void* kernel, void** arguments, unsigned rows);
