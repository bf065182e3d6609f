// A kernel is the inner loops for one kind of processor. It is chosen at run time, so a build suits every machine.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__) && defined(__GNUC__)
#define KVC_HAS_X86_KERNELS 1
#endif

namespace kvc {

struct RansLoops;
struct ProductLoops;

struct Kernel {
  const char* name;
  const RansLoops* rans;
  const ProductLoops* products;  // null where torch's float products are the faster ones
  bool has_avx2;
};

// The kernels that this processor runs, fastest first. The last is the portable one.
const std::vector<const Kernel*>& available_kernels();
const Kernel& kernel_named(const std::string& name);

#ifdef KVC_HAS_X86_KERNELS
// Without FMA, so that floats round as they do in the portable kernel.
template <class Work>
__attribute__((target("avx2,popcnt"), flatten)) auto with_avx2(Work& work) {
  return work();
}
#endif

// Runs plain loops as the compiler vectorises them for the kernel's processor.
template <class Work>
auto vectorised([[maybe_unused]] const Kernel& kernel, Work work) {
#ifdef KVC_HAS_X86_KERNELS
  if (kernel.has_avx2) return with_avx2(work);
#endif
  return work();
}

}  // namespace kvc
