// The loops are plain so that the compiler vectorises them for any processor.
#include "floats.h"

#include <algorithm>

namespace kvc {

namespace {

// A symbol is 2 * depth + sign, the depth being how far the exponent lies under its channel's largest.
// At this depth or more, the exponent itself is stored.
constexpr uint8_t kEscapeDepth = kMaxSymbols / 2 - 1;

size_t packed_size(size_t count, unsigned bits) { return (count + 7) / 8 * bits; }

size_t mantissa_size(size_t count, unsigned bits) { return bits / 8 * count + packed_size(count, bits % 8); }

uint64_t repeated_mask(unsigned bits, unsigned every) {
  uint64_t mask = 0;
  for (unsigned at = 0; at < 64; at += every) mask |= ((uint64_t{1} << bits) - 1) << at;
  return mask;
}

// Packs the low `bits` of each byte, 8 bytes at a time, by closing gaps between pairs, then fours, then eights.
// It reads up to 7 bytes past `count`, and writes up to 7 past the packed size.
void pack_bits(const uint8_t* bytes, size_t count, unsigned bits, uint8_t* packed) {
  const uint64_t ones = repeated_mask(bits, 16), twos = repeated_mask(2 * bits, 32), fours = repeated_mask(4 * bits, 64);
  for (size_t i = 0; i < count; i += 8, packed += bits) {
    uint64_t x = load<uint64_t>(bytes + i);
    x = (x & ones) | (x >> 8 & ones) << bits;
    x = (x & twos) | (x >> 16 & twos) << 2 * bits;
    store(packed, (x & fours) | (x >> 32 & fours) << 4 * bits);
  }
}

// Writes up to 7 bytes past `count`.
void unpack_bits(const uint8_t* packed, size_t count, unsigned bits, uint8_t* bytes) {
  const uint64_t ones = repeated_mask(bits, 16), twos = repeated_mask(2 * bits, 32), fours = repeated_mask(4 * bits, 64);
  const uint8_t* end = packed + packed_size(count, bits);
  for (size_t i = 0; i < count; i += 8, packed += bits) {
    uint64_t x = 0;
    if (end - packed >= 8) x = load<uint64_t>(packed);
    else std::memcpy(&x, packed, bits);
    x = (x & fours) | (x >> 4 * bits & fours) << 32;
    x = (x & twos) | (x >> 2 * bits & twos) << 16;
    store(bytes + i, (x & ones) | (x >> bits & ones) << 8);
  }
}

// Swaps the off-diagonal blocks of every square of 2 * Side bytes in an 8 by 8 tile.
template <int Side>
void swap_blocks(uint64_t* tile, uint64_t mask) {
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    if (row & Side) continue;
    const uint64_t difference = (tile[row] >> 8 * Side ^ tile[row + Side]) & mask;
    tile[row] ^= difference << 8 * Side;
    tile[row + Side] ^= difference;
  }
}

void transpose(const uint8_t* from, size_t rows, size_t columns, uint8_t* to) {
  const size_t tiled_rows = rows / 8 * 8, tiled_columns = columns / 8 * 8;
  for (size_t row = 0; row < tiled_rows; row += 8) {
    for (size_t column = 0; column < tiled_columns; column += 8) {
      uint64_t tile[8];
      for (size_t i = 0; i < 8; ++i) tile[i] = load<uint64_t>(from + (row + i) * columns + column);
      swap_blocks<4>(tile, 0x00000000FFFFFFFF);
      swap_blocks<2>(tile, 0x0000FFFF0000FFFF);
      swap_blocks<1>(tile, 0x00FF00FF00FF00FF);
      for (size_t i = 0; i < 8; ++i) store(to + (column + i) * rows + row, tile[i]);
    }
  }
  for (size_t row = 0; row < rows; ++row)
    for (size_t column = row < tiled_rows ? tiled_columns : 0; column < columns; ++column)
      to[column * rows + row] = from[row * columns + column];
}

// Chooses a channel's class by its mean depth and its share of the rarer sign, and makes that sign 1.
uint8_t classify(uint8_t* symbols, size_t tokens, uint32_t* counts) {
  size_t depth = 0, negative = 0;
  for (size_t i = 0; i < tokens; ++i) {
    depth += symbols[i] >> 1;
    negative += symbols[i] & 1;
  }
  const uint8_t flip = 2 * negative > tokens;
  const size_t rarer = flip ? tokens - negative : negative, percent = 100 * rarer / tokens;
  size_t sign_level = (rarer > 0) + (percent >= 4) + (percent >= 12) + (percent >= 24) + (percent >= 38);
  size_t depth_level = std::min<size_t>(3 * depth / tokens, 20);
  if (tokens < 64) {  // too few symbols to pay for many tables
    sign_level = sign_level / 3;
    depth_level = depth_level / 3;
  }
  const size_t chosen = depth_level * 6 + sign_level;
  for (size_t i = 0; i < tokens; ++i) symbols[i] ^= flip;
  for (size_t i = 0; i < tokens; ++i) ++counts[chosen * kMaxSymbols + symbols[i] % kMaxSymbols];
  return uint8_t(2 * chosen + flip);
}

// One tensor's floats as unsigned integers, worked on a head at a time so that the scratch stays in cache.
template <class Word>
class Splitter {
 public:
  explicit Splitter(const Floats& floats)
      : floats_(floats), count_(floats.tokens * floats.width), first_(count_ + 8), second_(count_ + 8) {}

  Bytes split(uint8_t* symbols, uint8_t* pivots, uint8_t* modes, uint32_t* counts) {
    const unsigned unused = unused_low_bits();
    const size_t head_bytes = mantissa_size(count_, floats_.mantissa_bits - unused);
    Bytes rest(1 + floats_.heads * head_bytes + 8), escapes;
    rest[0] = uint8_t(unused);
    for (size_t h = 0; h < floats_.heads; ++h, pivots += floats_.width) {
      write_mantissas(head(h), unused, &rest[1 + h * head_bytes]);
      write_symbols(head(h), pivots, escapes);
      transpose(second_.data(), floats_.tokens, floats_.width, symbols);
      for (size_t c = 0; c < floats_.width; ++c, symbols += floats_.tokens)
        *modes++ = classify(symbols, floats_.tokens, counts);
    }
    rest.resize(rest.size() - 8);
    rest.insert(rest.end(), escapes.begin(), escapes.end());
    return rest;
  }

  void join(const uint8_t* symbols, const uint8_t* pivots, const uint8_t* modes, ByteView rest) {
    const unsigned unused = rest.empty() ? ~0u : rest[0];
    if (unused > floats_.mantissa_bits) throw DamagedStream("the mantissas have no valid width");
    const size_t head_bytes = mantissa_size(count_, floats_.mantissa_bits - unused);
    if (rest.size() < 1 + floats_.heads * head_bytes) throw DamagedStream("the mantissas are cut short");
    ByteView escapes = rest.subspan(1 + floats_.heads * head_bytes);
    for (size_t h = 0; h < floats_.heads; ++h) {
      transpose(symbols + h * count_, floats_.width, floats_.tokens, second_.data());
      read_symbols(pivots + h * floats_.width, modes + h * floats_.width, escapes, head(h));
      read_mantissas(rest.data() + 1 + h * head_bytes, unused, head(h));
    }
    if (!escapes.empty()) throw DamagedStream("there are more escaped exponents than escapes");
  }

 private:
  static constexpr unsigned kSignBit = 8 * sizeof(Word) - 1;
  static constexpr Word kMagnitude = (Word{1} << kSignBit) - 1;

  Word* head(size_t h) const { return static_cast<Word*>(floats_.data) + ptrdiff_t(h) * floats_.head_stride; }

  // Values that were widened from a narrower type end in zeros.
  unsigned unused_low_bits() const {
    Word any = 0;
    for (size_t h = 0; h < floats_.heads; ++h)
      for (const Word value : std::span(head(h), count_)) any |= value;
    return std::min<unsigned>(std::countr_zero(any), floats_.mantissa_bits);
  }

  void write_mantissas(const Word* __restrict values, unsigned low, uint8_t* out) {
    const size_t count = count_;
    for (; low < floats_.mantissa_bits; low += 8, out += count) {
      const unsigned bits = std::min(8u, floats_.mantissa_bits - low);
      uint8_t* __restrict plane = bits == 8 ? out : first_.data();
      for (size_t i = 0; i < count; ++i) plane[i] = uint8_t(values[i] >> (low & kSignBit));
      if (bits < 8) pack_bits(plane, count, bits, out);
    }
  }

  void read_mantissas(const uint8_t* in, unsigned low, Word* __restrict values) {
    const size_t count = count_;
    for (; low < floats_.mantissa_bits; low += 8) {
      const unsigned bits = std::min(8u, floats_.mantissa_bits - low);
      if (bits < 8) unpack_bits(in, count, bits, first_.data());
      const uint8_t* __restrict plane = bits == 8 ? in : first_.data();
      for (size_t i = 0; i < count; ++i) values[i] |= Word(Word(plane[i]) << (low & kSignBit));
      if (bits == 8) in += count;
    }
  }

  // Leaves the symbols in `second_`, as [tokens, width].
  void write_symbols(const Word* __restrict values, uint8_t* __restrict pivots, Bytes& escapes) {
    const size_t count = count_, width = floats_.width;
    const unsigned shift = floats_.mantissa_bits & kSignBit;
    uint8_t *__restrict exponents = first_.data(), *__restrict symbols = second_.data();
    for (size_t i = 0; i < count; ++i) {
      exponents[i] = uint8_t(Word(values[i] & kMagnitude) >> shift);
      symbols[i] = uint8_t(values[i] >> kSignBit);
    }
    std::fill_n(pivots, width, 0);
    for (size_t row = 0; row < count; row += width)
      for (size_t c = 0; c < width; ++c) pivots[c] = std::max(pivots[c], exponents[row + c]);
    for (size_t row = 0; row < count; row += width) {
      uint8_t deepest = 0;
      for (size_t c = 0; c < width; ++c) {
        const uint8_t depth = std::min(uint8_t(pivots[c] - exponents[row + c]), kEscapeDepth);
        symbols[row + c] += uint8_t(2 * depth);
        deepest = std::max(deepest, depth);
      }
      if (deepest < kEscapeDepth) continue;
      for (size_t i = row; i < row + width; ++i)
        if (symbols[i] >> 1 == kEscapeDepth) escapes.push_back(exponents[i]);
    }
  }

  // Takes the symbols from `second_`.
  void read_symbols(const uint8_t* __restrict pivots, const uint8_t* __restrict modes, ByteView& escapes,
                    Word* __restrict values) {
    const size_t count = count_, width = floats_.width;
    const unsigned shift = floats_.mantissa_bits & kSignBit;
    uint8_t *__restrict exponents = first_.data(), *__restrict symbols = second_.data();
    for (size_t row = 0; row < count; row += width) {
      uint8_t largest = 0;
      for (size_t c = 0; c < width; ++c) {
        exponents[row + c] = uint8_t(pivots[c] - (symbols[row + c] >> 1));
        largest = std::max(largest, symbols[row + c]);
        symbols[row + c] ^= modes[c] & 1;
      }
      if (largest >> 1 < kEscapeDepth) continue;
      for (size_t i = row; i < row + width; ++i) {
        if (symbols[i] >> 1 != kEscapeDepth) continue;
        if (escapes.empty()) throw DamagedStream("an escaped exponent is missing");
        exponents[i] = escapes.front();
        escapes = escapes.subspan(1);
      }
    }
    for (size_t i = 0; i < count; ++i)
      values[i] = Word(Word(symbols[i]) << kSignBit) | (Word(Word(exponents[i]) << shift) & kMagnitude);
  }

  const Floats floats_;
  const size_t count_;  // floats in a head
  Bytes first_, second_;
};

template <class Work>
auto with_splitter(const Floats& floats, Work work) {
  const int exponent_bits = int(8 * floats.bytes_each) - 1 - int(std::min(floats.mantissa_bits, 64u));
  if (exponent_bits < 1 || exponent_bits > 8) throw std::invalid_argument("an exponent must have 1 to 8 bits");
  if (!floats.tokens || !floats.width) throw std::invalid_argument("there are no floats to code");
  switch (floats.bytes_each) {
    case 1: return work(Splitter<uint8_t>(floats));
    case 2: return work(Splitter<uint16_t>(floats));
    case 4: return work(Splitter<uint32_t>(floats));
    default: throw std::invalid_argument("a float must have 1, 2 or 4 bytes");
  }
}

}  // namespace

Bytes split_floats(const Floats& floats, uint8_t* symbols, uint8_t* pivots, uint8_t* modes, uint32_t* counts) {
  return with_splitter(floats, [&](auto&& splitter) { return splitter.split(symbols, pivots, modes, counts); });
}

void join_floats(const uint8_t* symbols, const uint8_t* pivots, const uint8_t* modes, ByteView rest,
                 const Floats& floats) {
  with_splitter(floats, [&](auto&& splitter) { splitter.join(symbols, pivots, modes, rest); });
}

}  // namespace kvc
