// The products' inner loops, for any width of register. The file that includes this defines KVC_TARGET, Vector,
// kRowsAtOnce, repeat and multiply_add, inside a namespace of its own.

constexpr size_t kSumsEach = sizeof(Vector) / sizeof(int32_t);

KVC_TARGET void dense(const Pair* rows, size_t pairs, const Pair* tile, int32_t* sums) {
  constexpr size_t kVectors = kDenseTile / kSumsEach;
  for (size_t first = 0; first < kDenseRows; first += kRowsAtOnce) {
    Vector totals[kRowsAtOnce * kVectors] = {};
    const Vector* weights = reinterpret_cast<const Vector*>(tile);
    for (size_t pair = 0; pair < pairs; ++pair, weights += kVectors) {
#pragma GCC unroll 12
      for (size_t row = 0; row < kRowsAtOnce; ++row) {
        const Vector factor = repeat(rows[(first + row) * pairs + pair]);
#pragma GCC unroll 2
        for (size_t i = 0; i < kVectors; ++i) multiply_add(totals[row * kVectors + i], factor, weights[i]);
      }
    }
#pragma GCC unroll 12
    for (size_t i = 0; i < kRowsAtOnce * kVectors; ++i) reinterpret_cast<Vector*>(sums + first * kDenseTile)[i] = totals[i];
  }
}

KVC_TARGET void sparse(const Term* terms, std::span<const uint32_t> ends, const Pair* tile, const Pair* next, int32_t* sums) {
  constexpr size_t kVectors = kSparseTile / kSumsEach;
  const Term* term = terms;
  Vector* row = reinterpret_cast<Vector*>(sums);
  for (const uint32_t end : ends) {
    for (size_t line = 0; line < 2; ++line, next += 16) __builtin_prefetch(next, 0, 2);
    Vector totals[kVectors];
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) totals[i] = row[i];
    for (; term < terms + end; ++term) {
      const Vector factor = repeat(term->pair), *weights = reinterpret_cast<const Vector*>(tile + term->number * kSparseTile);
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) multiply_add(totals[i], factor, weights[i]);
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) *row++ = totals[i];
  }
}
