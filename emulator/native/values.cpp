// torch.distributed passes objects and flags with cat, sum, add, compare and fill on tiny tensors, and fails on zeros.
// These kernels are known by name, and their arguments are laid out as in torch 2.14.
#include "values.h"

#include <cstring>
#include <numeric>
#include <unordered_map>

#include "memory.h"

namespace {
constexpr int kMostElements = 64;

using Decoder = Effect (*)(void** arguments, unsigned rows);

// Libraries register their kernels while they load, which may be while other threads launch.
struct Decoders { std::mutex lock; std::unordered_map<const void*, Decoder> by_kernel; };
Decoders& decoders() { static auto& made = *new Decoders; return made; }

// An elementwise kernel takes a count, a functor and its operands, the result first.
template <class T, class Compute> Effect elementwise(void** arguments, Compute compute) {
    int count = *(int*)arguments[0];
    T* out = *(T**)arguments[2];
    if (count > kMostElements) return {};
    will_hold_values(out, count * sizeof(T));
    return [=] { for (int at = 0; at < count; at++) out[at] = compute(at); };
}

template <class T> Effect fill(void** arguments, unsigned) {
    return elementwise<T>(arguments, [value = *(T*)arguments[1]](int) { return value; });
}

Effect add_number(void** arguments, unsigned) {
    auto *functor = (long*)arguments[1], *left = ((long**)arguments[2])[1];
    return elementwise<long>(arguments, [left, term = functor[0] * functor[1]](int at) { return left[at] + term; });
}

Effect add_tensor(void** arguments, unsigned) {
    auto *left = ((long**)arguments[2])[1], *right = ((long**)arguments[2])[2];
    return elementwise<long>(arguments, [=, alpha = *(long*)arguments[1]](int at) { return left[at] + alpha * right[at]; });
}

Effect compare(void** arguments, unsigned) {
    auto *left = ((long**)arguments[2])[1], *right = ((long**)arguments[2])[2];
    return elementwise<bool>(arguments, [=, how = *(int*)arguments[1]](int at) {
        long a = left[at], b = right[at];
        return how == 0 ? a >= b : how == 1 ? a > b : how == 2 ? a <= b : a < b;
    });
}

Effect sum(void** arguments, unsigned) {
    struct Reduction {
        long functor, identity;
        int element_size, inputs, outputs, rest_of_config[13];
        int input_dims, input_sizes[25][3], input_strides[25], output_offsets[126];
        long *from, *to;
    };
    const Reduction& r = *(Reduction*)arguments[0];
    bool is_contiguous = r.inputs == 1 || (r.input_dims == 1 && r.input_strides[0] == sizeof(long));
    if (r.outputs != 1 || r.inputs > kMostElements || !is_contiguous) return {};
    will_hold_values(r.to, sizeof(long));
    return [from = r.from, to = r.to, count = r.inputs] { *to = std::accumulate(from, from + count, 0L); };
}

// Of contiguous vectors.
template <class T> Effect cat(void** arguments, unsigned rows) {
    struct Inputs { T* from[128]; unsigned offsets[128], lengths[128], counts[128]; };
    const Inputs& inputs = *(Inputs*)arguments[1];
    T* to = *(T**)arguments[0];
    size_t size = (size_t(inputs.offsets[rows - 1]) + inputs.counts[rows - 1]) * sizeof(T);
    if (size > kRealCopyBytes) return {};
    will_hold_values(to, size);
    return [=] { for (unsigned at = 0; at < rows; at++) std::copy_n(inputs.from[at], inputs.counts[at], to + inputs.offsets[at]); };
}

Decoder decoder_for(const char* name) {
    auto has = [&](const char* part) { return strstr(name, part) != nullptr; };
    if (has("vectorized_elementwise_kernel") || (has("unrolled_elementwise_kernel") && has("LoadWithoutCast"))) {
        if (has("11FillFunctorIfE")) return fill<float>;
        if (has("11FillFunctorIlE")) return fill<long>;
        if (has("11FillFunctorIiE")) return fill<int>;
        if (has("21CUDAFunctorOnSelf_addIlE")) return add_number;
        if (has("15CUDAFunctor_addIlE")) return add_tensor;
        if (has("14CompareFunctorIlE") && has("arrayIPcLm3E")) return compare;
    }
    if (has("13reduce_kernelILi512ELi1E") && has("11sum_functorIlllE")) return sum;
    if (has("_contigI") && has("CatArrayBatchedCopy")) {
        if (has("OpaqueTypeILj8EEEjLi1ELi128ELi1E")) return cat<long>;
        if (has("OpaqueTypeILj1EEEjLi1ELi128ELi1E")) return cat<char>;
    }
    return nullptr;
}
}  // namespace

Effect effect_of(const void* kernel, void** arguments, unsigned rows) {
    std::lock_guard guard(decoders().lock);
    auto found = decoders().by_kernel.find(kernel);
    return found == decoders().by_kernel.end() ? Effect{} : found->second(arguments, rows);
}

extern "C" void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
    std::lock_guard guard(decoders().lock);
    if (Decoder decoder = decoder_for(name)) decoders().by_kernel[kernel] = decoder;
}
