// Splits floats into a sign-and-exponent symbol, which is worth entropy coding, and a mantissa, which is not.
#pragma once

#include "rans.h"

namespace kvc {

// Channels whose symbols are spread alike share a class, and each class has one table.
constexpr size_t kFloatClasses = 128;

// [heads, tokens, width] floats. Each head is contiguous; a channel is one (head, column).
struct Floats {
  void* data;
  size_t heads, tokens, width;
  ptrdiff_t head_stride;  // in floats
  unsigned bytes_each, mantissa_bits;
};

// Fills `symbols` [channels, tokens], `pivots` [channels] and `modes` [channels], adds the symbols to
// `counts` [kFloatClasses, kMaxSymbols], and returns the remaining bits. A mode is 2 * class + sign flip.
// Long channels add only a sample to `counts`.
Bytes split_floats(const Kernel& kernel, const Floats& floats, uint8_t* symbols, uint8_t* pivots, uint8_t* modes,
                   uint32_t* counts);
void join_floats(const Kernel& kernel, const uint8_t* symbols, const uint8_t* pivots, const uint8_t* modes,
                 ByteView rest, const Floats& floats);

}  // namespace kvc
