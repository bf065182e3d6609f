// The `lossless` codec, but for its framing: floats are split, and their symbols coded with tables made for them.
#pragma once

#include "floats.h"

namespace kvc {

struct CodedFloats {
  Bytes side;                         // every channel's pivot, then every channel's mode
  std::vector<uint16_t> frequencies;  // [tables, kMaxSymbols]
  Bytes stream;
  size_t rest_size;
};

// `rest` must have room for `most_rest_bytes`.
CodedFloats encode_floats(const Kernel& kernel, std::span<const Floats> tensors, uint8_t* rest);
void decode_floats(const Kernel& kernel, ByteView side, std::span<const uint16_t> frequencies, ByteView stream,
                   ByteView rest, std::span<const Floats> tensors);

}  // namespace kvc
