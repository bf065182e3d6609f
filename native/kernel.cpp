#include "kernel.h"

#include "products.h"
#include "rans.h"

namespace kvc {

const std::vector<const Kernel*>& available_kernels() {
  static const auto kernels = [] {
    std::vector<const Kernel*> found;
#ifdef KVC_HAS_X86_KERNELS
    static const Kernel avx512{"avx512", &kAvx2Rans, &kAvx512Products, true};
    static const Kernel avx512bw{"avx512bw", &kAvx2Rans, &kAvx512BwProducts, true};
    static const Kernel avx2{"avx2", &kAvx2Rans, &kAvx2Products, true};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("popcnt")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
        if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512);
        found.push_back(&avx512bw);
      }
      found.push_back(&avx2);
    }
#endif
    static const Kernel scalar{"scalar", &kScalarRans, nullptr, false};
    found.push_back(&scalar);
    return found;
  }();
  return kernels;
}

const Kernel& kernel_named(const std::string& name) {
  for (const Kernel* kernel : available_kernels())
    if (name == kernel->name) return *kernel;
  throw std::invalid_argument("this processor has no kernel named " + name);
}

}  // namespace kvc
