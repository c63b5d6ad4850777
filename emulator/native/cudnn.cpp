// There is no cuDNN. These replace torch's own switches for it, so torch takes its fallback kernels.
namespace at {
struct Context {
    bool userEnabledCuDNN() const;
    bool userEnabledCuDNNSDP() const;
};

bool Context::userEnabledCuDNN() const { return false; }
bool Context::userEnabledCuDNNSDP() const { return false; }
}  // namespace at
