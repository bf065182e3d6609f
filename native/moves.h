// Moves a cache's values between layouts, in one pass with any cast and rotation.
#pragma once

#include "bytes.h"
#include "kernel.h"

namespace kvc {

// [heads, tokens, width] floats, with strides in floats. Where two views differ in `bytes_each`, or are rotated,
// 2 means bfloat16 and 4 float32. Narrowing rounds to the nearest finite value.
struct View {
  void* data;
  unsigned bytes_each;
  ptrdiff_t shape[3], stride[3];
};

void copy_values(const Kernel& kernel, const View& from, const View& to);
// The same for a target that will not be read soon. `finish_streaming` must follow.
void stream_values(const Kernel& kernel, const View& from, const View& to);

// RoPE: `cos` and `sin` are [tokens, pairs], and the pairs fill the channels from `offset` on.
struct Rotation {
  const float *cos, *sin;
  size_t pairs, offset;
  bool interleaved, backwards;
};

// Both views must have contiguous channels.
void rotate_values(const Kernel& kernel, const View& from, const View& to, const Rotation& rotation);

}  // namespace kvc
