#include "moves.h"

#include <algorithm>

#include "streaming.h"
#include "transpose.h"

namespace kvc {

namespace {

// Floats travel as their bits, so that NaNs keep theirs.
template <class To, class From>
To cast(From bits) {
  if constexpr (sizeof(To) >= sizeof(From)) {
    return To(To(bits) << 8 * (sizeof(To) - sizeof(From)));
  } else {
    const int32_t magnitude = int32_t(bits & 0x7FFFFFFF);
    const uint32_t nearest = bits + 0x7FFF + (bits >> 16 & 1), cut = bits | (magnitude > 0x7F800000 ? 0x400000 : 0);
    return To((magnitude >= 0x7F7F8000 ? cut : nearest) >> 16);
  }
}

template <class From, class To>
void cast_row(const From* __restrict from, size_t count, To* __restrict to) {
  for (size_t i = 0; i < count; ++i) to[i] = cast<To>(from[i]);
}

// [rows, columns], with strides in floats.
template <class Word>
struct Plane {
  Word* data;
  ptrdiff_t row, column;

  Plane flipped() const { return {data, column, row}; }
};

template <class Word>
Plane<Word> head_of(const View& view, ptrdiff_t head) {
  return {static_cast<Word*>(view.data) + head * view.stride[0], view.stride[1], view.stride[2]};
}

template <class From, class To>
void cast_rows(Plane<From> from, Plane<To> to, ptrdiff_t rows, ptrdiff_t columns) {
  if (from.row == columns && to.row == columns) return cast_row(from.data, rows * columns, to.data);
  // A library call for each short row would cost more than the copy.
  constexpr ptrdiff_t kPiece = 64 / sizeof(To);
  if (columns % kPiece == 0) {
    for (ptrdiff_t row = 0; row < rows; ++row) {
      fetch_later_row(from.data + row * from.row, from.row, columns);
      fetch_later_row(to.data + row * to.row, to.row, columns);
      for (ptrdiff_t at = 0; at < columns; at += kPiece) cast_row(from.data + row * from.row + at, kPiece, to.data + row * to.row + at);
    }
    return;
  }
  for (ptrdiff_t row = 0; row < rows; ++row) cast_row(from.data + row * from.row, columns, to.data + row * to.row);
}

// `from` has contiguous rows, and `to` contiguous columns. The narrower type is the one that is transposed.
template <class From, class To>
void cast_across(Plane<From> from, Plane<To> to, ptrdiff_t rows, ptrdiff_t columns) {
  if constexpr (std::is_same_v<From, To>) {
    transpose(from.data, from.row, rows, columns, to.data, to.column);
  } else {
    constexpr ptrdiff_t kSide = 64;
    uint16_t tile[kSide * kSide];
    for (ptrdiff_t row = 0; row < rows; row += kSide) {
      for (ptrdiff_t column = 0; column < columns; column += kSide) {
        const ptrdiff_t height = std::min(kSide, rows - row), width = std::min(kSide, columns - column);
        From* source = from.data + row * from.row + column;
        To* target = to.data + column * to.column + row;
        if constexpr (sizeof(From) < sizeof(To)) {
          transpose(source, from.row, height, width, tile, height);
          cast_rows(Plane<From>{tile, height, 1}, Plane<To>{target, to.column, 1}, width, height);
        } else {
          cast_rows(Plane<From>{source, from.row, 1}, Plane<To>{tile, width, 1}, height, width);
          transpose(tile, width, height, width, target, to.column);
        }
      }
    }
  }
}

template <class From, class To>
void copy_plane(Plane<From> from, Plane<To> to, ptrdiff_t rows, ptrdiff_t columns) {
  if (from.column != 1) from = from.flipped(), to = to.flipped(), std::swap(rows, columns);
  if (from.column == 1 && to.column == 1) return cast_rows(from, to, rows, columns);
  if (from.column == 1 && to.row == 1) return cast_across(from, to, rows, columns);
  for (ptrdiff_t row = 0; row < rows; ++row)
    for (ptrdiff_t column = 0; column < columns; ++column)
      to.data[row * to.row + column * to.column] = cast<To>(from.data[row * from.row + column * from.column]);
}

template <class Word>
void stream_rows(Plane<Word> from, Plane<Word> to, ptrdiff_t rows, ptrdiff_t columns) {
  if (from.row == columns && to.row == columns) return stream_bytes(to.data, from.data, rows * columns * sizeof(Word));
  for (ptrdiff_t row = 0; row < rows; ++row) {
    // A key's gap is often the value that is copied next.
    fetch_later_row(from.data + row * from.row, from.row, std::min(from.row, 2 * columns));
    stream_bytes(to.data + row * to.row, from.data + row * from.row, columns * sizeof(Word));
  }
}

// Any cast or transposition goes through a tile that stays in the cache.
template <class From, class To>
void stream_plane(Plane<From> from, Plane<To> to, ptrdiff_t rows, ptrdiff_t columns) {
  constexpr ptrdiff_t kTile = 16384 / sizeof(To);
  if (to.column != 1) from = from.flipped(), to = to.flipped(), std::swap(rows, columns);
  if (to.column != 1 || columns > kTile || !columns) return copy_plane(from, to, rows, columns);
  if constexpr (std::is_same_v<From, To>)
    if (from.column == 1) return stream_rows(from, to, rows, columns);
  alignas(kLineBytes) To words[kTile];
  const Plane<To> tile{words, columns, 1};
  for (ptrdiff_t row = 0; row < rows; row += kTile / columns) {
    const ptrdiff_t height = std::min(kTile / columns, rows - row);
    copy_plane(Plane<From>{from.data + row * from.row, from.row, from.column}, tile, height, columns);
    stream_rows(tile, Plane<To>{to.data + row * to.row, to.row, 1}, height, columns);
  }
}

// Pair i is the channels `Step * i` and `Step * i + apart`.
template <size_t Step, class From, class To>
void turn_pairs(const From* __restrict from, const float* __restrict cos, const float* __restrict sin, float sign,
                size_t pairs, size_t apart, To* __restrict to) {
#pragma GCC ivdep
  for (size_t i = 0; i < pairs; ++i) {
    const float a = std::bit_cast<float>(cast<uint32_t>(from[Step * i]));
    const float b = std::bit_cast<float>(cast<uint32_t>(from[Step * i + apart]));
    to[Step * i] = cast<To>(std::bit_cast<uint32_t>(a * cos[i] - b * (sign * sin[i])));
    to[Step * i + apart] = cast<To>(std::bit_cast<uint32_t>(b * cos[i] + a * (sign * sin[i])));
  }
}

template <class From, class To>
void rotate_plane(Plane<From> from, Plane<To> to, size_t tokens, size_t width, const Rotation& rotation) {
  const size_t pairs = rotation.pairs, offset = rotation.offset, end = offset + 2 * pairs;
  const float sign = rotation.backwards ? -1 : 1;
  for (size_t token = 0; token < tokens; ++token) {
    const From* source = from.data + ptrdiff_t(token) * from.row;
    To* target = to.data + ptrdiff_t(token) * to.row;
    const float *cos = rotation.cos + token * pairs, *sin = rotation.sin + token * pairs;
    fetch_later_row(source, from.row, width);
    fetch_later_row(target, to.row, width);
    cast_row(source, offset, target);
    if (rotation.interleaved) turn_pairs<2>(source + offset, cos, sin, sign, pairs, 1, target + offset);
    else turn_pairs<1>(source + offset, cos, sin, sign, pairs, pairs, target + offset);
    cast_row(source + end, width - end, target + end);
  }
}

// Calls `work` with each head's two planes.
template <class From, class To, class Work>
void for_heads(const Kernel& kernel, const View& from, const View& to, Work work) {
  vectorised(kernel, [&] {
    for (ptrdiff_t head = 0; head < from.shape[0]; ++head) work(head_of<From>(from, head), head_of<To>(to, head));
  });
}

template <class Work>
void for_float_heads(const Kernel& kernel, const View& from, const View& to, Work work) {
  if (!std::ranges::equal(from.shape, to.shape)) throw std::invalid_argument("the two views must have one shape");
  switch (10 * from.bytes_each + to.bytes_each) {
    case 22: return for_heads<uint16_t, uint16_t>(kernel, from, to, work);
    case 24: return for_heads<uint16_t, uint32_t>(kernel, from, to, work);
    case 42: return for_heads<uint32_t, uint16_t>(kernel, from, to, work);
    case 44: return for_heads<uint32_t, uint32_t>(kernel, from, to, work);
    default: throw std::invalid_argument("only bfloat16 and float32 can be cast or rotated");
  }
}

template <class Work>
void for_any_heads(const Kernel& kernel, const View& from, const View& to, Work work) {
  if (from.bytes_each == 1 && to.bytes_each == 1 && std::ranges::equal(from.shape, to.shape))
    for_heads<uint8_t, uint8_t>(kernel, from, to, work);
  else
    for_float_heads(kernel, from, to, work);
}

}  // namespace

void copy_values(const Kernel& kernel, const View& from, const View& to) {
  for_any_heads(kernel, from, to, [&](auto source, auto target) { copy_plane(source, target, from.shape[1], from.shape[2]); });
}

void stream_values(const Kernel& kernel, const View& from, const View& to) {
  for_any_heads(kernel, from, to, [&](auto source, auto target) { stream_plane(source, target, from.shape[1], from.shape[2]); });
}

void rotate_values(const Kernel& kernel, const View& from, const View& to, const Rotation& rotation) {
  const size_t tokens = from.shape[1], width = from.shape[2];
  if (rotation.offset > width || 2 * rotation.pairs > width - rotation.offset)
    throw std::invalid_argument("the rotation is wider than the values");
  if (tokens && width > 1 && (from.stride[2] != 1 || to.stride[2] != 1))
    throw std::invalid_argument("channels must be contiguous to be rotated");
  for_float_heads(kernel, from, to, [&](auto source, auto target) { rotate_plane(source, target, tokens, width, rotation); });
}

}  // namespace kvc
