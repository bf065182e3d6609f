#include "products.h"

#ifdef KVC_HAS_X86_KERNELS

#include <immintrin.h>

namespace kvc {

namespace {

namespace avx2 {

#define KVC_TARGET __attribute__((target("avx2")))
typedef uint32_t Vector __attribute__((vector_size(32), may_alias));
constexpr size_t kRowsAtOnce = 6;  // 12 sums leave 4 registers for the factors

KVC_TARGET inline Vector repeat(const Pair& pair) { return Vector(_mm256_set1_epi32(load<int32_t>(&pair))); }

KVC_TARGET inline void multiply_add(Vector& total, Vector first, Vector second) {
  total += Vector(_mm256_madd_epi16(__m256i(first), __m256i(second)));
  asm("" : "+x"(total));  // or the compiler does all the products first, and runs out of registers
}

#include "product_loops.h"
#undef KVC_TARGET

}  // namespace avx2

namespace avx512bw {

#define KVC_TARGET __attribute__((target("avx512f,avx512bw")))
typedef uint32_t Vector __attribute__((vector_size(64), may_alias));
constexpr size_t kRowsAtOnce = 12;

KVC_TARGET inline Vector repeat(const Pair& pair) { return Vector(_mm512_set1_epi32(load<int32_t>(&pair))); }

KVC_TARGET inline void multiply_add(Vector& total, Vector first, Vector second) {
  total += Vector(_mm512_madd_epi16(__m512i(first), __m512i(second)));
}

#include "product_loops.h"
#undef KVC_TARGET

}  // namespace avx512bw

namespace avx512 {

#define KVC_TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
using avx512bw::kRowsAtOnce, avx512bw::repeat, avx512bw::Vector;

KVC_TARGET inline void multiply_add(Vector& total, Vector first, Vector second) {
  total = Vector(_mm512_dpwssd_epi32(__m512i(total), __m512i(first), __m512i(second)));
}

#include "product_loops.h"
#undef KVC_TARGET

}  // namespace avx512

}  // namespace

const ProductLoops kAvx2Products = {avx2::dense, avx2::sparse};
const ProductLoops kAvx512BwProducts = {avx512bw::dense, avx512bw::sparse};
const ProductLoops kAvx512Products = {avx512::dense, avx512::sparse};

}  // namespace kvc

#endif
