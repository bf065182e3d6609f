// Copies to memory that will not be read soon. Ordinary stores would first fetch each line that they overwrite.
#pragma once

#include "bytes.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvc {

constexpr size_t kLineBytes = 64;

// The processor does not foresee rows with gaps between them. Asking for one past the end does no harm.
template <class Word>
void fetch_later_row(const Word* row, ptrdiff_t stride, ptrdiff_t columns) {
  constexpr ptrdiff_t kRowsAhead = 12;
  for (ptrdiff_t at = 0; at < columns; at += kLineBytes / sizeof(Word)) __builtin_prefetch(row + kRowsAhead * stride + at);
}

// Other threads see the bytes only after `finish_streaming`.
inline void stream_bytes(void* to, const void* from, size_t size) {
  auto* target = static_cast<char*>(to);
  const auto* source = static_cast<const char*>(from);
#ifdef __SSE2__
  if (const size_t lead = -reinterpret_cast<uintptr_t>(target) % kLineBytes; lead + kLineBytes <= size) {
    if (lead) std::memcpy(target, source, lead);
    for (target += lead, source += lead, size -= lead; size >= kLineBytes; size -= kLineBytes)
      for (size_t part = 0; part < kLineBytes / 16; ++part, target += 16, source += 16)
        _mm_stream_si128(reinterpret_cast<__m128i*>(target), load<__m128i>(source));
  }
#endif
  if (size) std::memcpy(target, source, size);
}

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace kvc
