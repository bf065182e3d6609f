// Transposes words of 1, 2 or 4 bytes, in tiles of one 16-byte register a row.
#pragma once

#include <utility>

#include "bytes.h"

namespace kvc {

#if __has_builtin(__builtin_shufflevector)
template <class Word, size_t... I>
void transpose_tile(const Word* from, ptrdiff_t from_stride, Word* to, ptrdiff_t to_stride, std::index_sequence<I...>) {
  constexpr size_t kSide = sizeof...(I), kHalf = kSide / 2;
  typedef Word Row __attribute__((vector_size(16)));
  Row rows[kSide] = {load<Row>(from + ptrdiff_t(I) * from_stride)...};
  // A perfect shuffle moves one bit of a word's row into its column.
#pragma GCC unroll 4
  for (size_t round = 1; round < kSide; round *= 2) {
    const Row old[kSide] = {rows[I]...};
#pragma GCC unroll 8
    for (size_t i = 0; i < kHalf; ++i) {
      rows[2 * i] = __builtin_shufflevector(old[i], old[i + kHalf], (I / 2 + I % 2 * kSide)...);
      rows[2 * i + 1] = __builtin_shufflevector(old[i], old[i + kHalf], (kHalf + I / 2 + I % 2 * kSide)...);
    }
  }
  (store(to + ptrdiff_t(I) * to_stride, rows[I]), ...);
}
#else
template <class Word, size_t... I>
void transpose_tile(const Word* from, ptrdiff_t from_stride, Word* to, ptrdiff_t to_stride, std::index_sequence<I...>) {
  for (ptrdiff_t row : {I...}) ((to[ptrdiff_t(I) * to_stride + row] = from[row * from_stride + ptrdiff_t(I)]), ...);
}
#endif

// `from` is [rows, columns] and `to` is [columns, rows]. Strides are those of their rows, in words.
template <class Word>
void transpose(const Word* from, ptrdiff_t from_stride, ptrdiff_t rows, ptrdiff_t columns, Word* to,
               ptrdiff_t to_stride) {
  constexpr ptrdiff_t kSide = 16 / sizeof(Word);
  const ptrdiff_t tiled_rows = rows / kSide * kSide, tiled_columns = columns / kSide * kSide;
  // What follows in memory is most often copied next, so it is fetched during this work.
  const Word* next = from + rows * from_stride;
  for (ptrdiff_t column = 0; column < tiled_columns; column += kSide) {
    for (ptrdiff_t row = 0; row < tiled_rows; row += kSide) {
      for (ptrdiff_t line = 0; from_stride == columns && line < kSide / 4; ++line, next += 4 * kSide) __builtin_prefetch(next);
      transpose_tile(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride,
                     std::make_index_sequence<kSide>());
    }
  }
  for (ptrdiff_t row = 0; row < rows; ++row)
    for (ptrdiff_t column = row < tiled_rows ? tiled_columns : 0; column < columns; ++column)
      to[column * to_stride + row] = from[row * from_stride + column];
}

}  // namespace kvc
