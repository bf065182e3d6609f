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

// Of all the tensors' channels in turn. A mode is 2 * class + sign flip.
template <class Byte>
struct Channels {
  Byte *symbols, *pivots, *modes;  // each channel's tokens; and a byte for each channel, twice

  void skip(const Floats& floats) {
    symbols += floats.heads * floats.width * floats.tokens;
    pivots += floats.heads * floats.width;
    modes += floats.heads * floats.width;
  }
};

size_t most_rest_bytes(std::span<const Floats> tensors);
// Fills `channels`, and adds their symbols, or a sample of them, to `counts` [kFloatClasses, kMaxSymbols].
// The remaining bits go to `rest`, a section for each tensor. Returns their size.
size_t split_floats(const Kernel& kernel, std::span<const Floats> tensors, Channels<uint8_t> channels, uint32_t* counts,
                    uint8_t* rest);
void join_floats(const Kernel& kernel, Channels<const uint8_t> channels, ByteView rest, std::span<const Floats> tensors);

}  // namespace kvc
