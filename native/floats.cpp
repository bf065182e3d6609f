// The loops are plain so that the compiler vectorises them for any processor.
#include "floats.h"

#include <algorithm>

#include "transpose.h"

namespace kvc {

namespace {

// A symbol is 2 * depth + sign, the depth being how far the exponent lies under its channel's largest.
// At this depth or more, the exponent itself is stored.
constexpr uint8_t kEscapeDepth = kMaxSymbols / 2 - 1;

// Values are packed as 8 stripes, each a whole number of 64-bit words.
size_t stripe_size(size_t count) { return (count + 63) / 64 * 8; }

size_t mantissa_size(size_t count, unsigned bits) { return bits / 8 * count + bits % 8 * stripe_size(count); }

// For each byte, moves `bits` bits from place `from_bit` to place `to_bit`. They replace the byte, or are added to it.
template <bool Add>
void move_bits(const uint8_t* __restrict from, unsigned from_bit, unsigned bits, size_t size, unsigned to_bit,
               uint8_t* __restrict to) {
  const uint64_t mask = 0x0101010101010101 * ((1u << bits) - 1);
  for (size_t i = 0; i < size; i += 8)
    store(to + i, (Add ? load<uint64_t>(to + i) : 0) | (load<uint64_t>(from + i) >> from_bit & mask) << to_bit);
}

// The low `bits` of one byte from each stripe are joined into `bits` bytes, one for each packed stripe.
void pack_bits(const uint8_t* bytes, size_t count, unsigned bits, uint8_t* packed) {
  const size_t size = stripe_size(count);
  for (unsigned at = 0; at < 8 * bits; at += bits, bytes += size) {
    const unsigned first = std::min(bits, 8 - at % 8);
    if (at % 8) move_bits<true>(bytes, 0, first, size, at % 8, packed + at / 8 * size);
    else move_bits<false>(bytes, 0, first, size, 0, packed + at / 8 * size);
    if (first < bits) move_bits<false>(bytes, first, bits - first, size, 0, packed + (at / 8 + 1) * size);
  }
}

void unpack_bits(const uint8_t* packed, size_t count, unsigned bits, uint8_t* bytes) {
  const size_t size = stripe_size(count);
  for (unsigned at = 0; at < 8 * bits; at += bits, bytes += size) {
    const unsigned first = std::min(bits, 8 - at % 8);
    move_bits<false>(packed + at / 8 * size, at % 8, first, size, 0, bytes);
    if (first < bits) move_bits<true>(packed + (at / 8 + 1) * size, 0, bits - first, size, first, bytes);
  }
}

// Chooses a channel's class by its mean depth and its share of the rarer sign, and makes that sign 1.
uint8_t classify(uint8_t* symbols, size_t tokens, uint32_t* counts) {
  size_t depth = 0, negative = 0;
  for (size_t first = 0; first < tokens; first += 2048) {  // so few fit 16-bit sums
    uint16_t total = 0, odd = 0;
    for (size_t i = first; i < std::min(first + 2048, tokens); ++i) total += symbols[i], odd += symbols[i] & 1;
    depth += (total - odd) / 2;
    negative += odd;
  }
  const uint8_t flip = 2 * negative > tokens;
  const size_t rarer = flip ? tokens - negative : negative;
  size_t sign_level = rarer > 0;
  for (const size_t percent : {4, 12, 24, 38}) sign_level += 100 * rarer >= percent * tokens;
  size_t depth_level = std::min<size_t>(3 * depth / tokens, 20);
  if (tokens < 64) {  // too few symbols to pay for many tables
    sign_level = sign_level / 3;
    depth_level = depth_level / 3;
  }
  const size_t chosen = depth_level * 6 + sign_level;
  if (flip)
    for (size_t i = 0; i < tokens; ++i) symbols[i] ^= 1;
  // Counting is the slowest step here, and a sample gives tables as good.
  for (size_t i = 0; i < tokens; i += tokens < 128 ? 1 : 5) ++counts[chosen * kMaxSymbols + symbols[i] % kMaxSymbols];
  return uint8_t(2 * chosen + flip);
}

// One tensor's floats as unsigned integers, worked on a head at a time so that the scratch stays in cache.
// Shifts are constants wherever they can be: for others the compiler widens the words first.
template <class Word, unsigned MantissaBits>
class Splitter {
 public:
  explicit Splitter(const Floats& floats)
      : floats_(floats), count_(floats.tokens * floats.width),
        chunk_(std::min(count_, (kChunk + floats.width - 1) / floats.width * floats.width)),
        plane_(8 * stripe_size(count_)), symbols_(count_), pivots_(chunk_), flips_(chunk_), depths_(chunk_), zeros_(chunk_) {}

  // Returns the end of what it has written to `rest`.
  uint8_t* split(uint8_t* symbols, uint8_t* pivots, uint8_t* modes, uint32_t* counts, uint8_t* rest) {
    const unsigned unused = unused_low_bits();
    const size_t head_bytes = mantissa_size(count_, MantissaBits - unused);
    *rest++ = uint8_t(unused);
    uint8_t* escapes = rest + floats_.heads * head_bytes;
    for (size_t h = 0; h < floats_.heads; ++h, pivots += floats_.width) {
      write_mantissas(head(h), unused, rest + h * head_bytes);
      write_symbols(head(h), pivots, escapes);
      transpose(symbols_.data(), floats_.width, floats_.tokens, floats_.width, symbols, floats_.tokens);
      for (size_t c = 0; c < floats_.width; ++c, symbols += floats_.tokens)
        *modes++ = classify(symbols, floats_.tokens, counts);
    }
    return escapes;
  }

  void join(const uint8_t* symbols, const uint8_t* pivots, const uint8_t* modes, ByteView rest) {
    const unsigned unused = rest.empty() ? ~0u : rest[0];
    if (unused > MantissaBits) throw DamagedStream("the mantissas have no valid width");
    const size_t head_bytes = mantissa_size(count_, MantissaBits - unused);
    if (rest.size() < 1 + floats_.heads * head_bytes) throw DamagedStream("the mantissas are cut short");
    ByteView escapes = rest.subspan(1 + floats_.heads * head_bytes);
    for (size_t h = 0; h < floats_.heads; ++h) {
      transpose(symbols + h * count_, floats_.tokens, floats_.width, floats_.tokens, symbols_.data(), floats_.width);
      const uint8_t* mantissas = rest.data() + 1 + h * head_bytes;
      // The lowest bits go in with the symbols, which spares bfloat16 and fp8 a second pass.
      const uint8_t* lowest = unused ? nullptr : next_plane(mantissas, 0);
      read_symbols(pivots + h * floats_.width, modes + h * floats_.width, lowest, escapes, head(h));
      read_mantissas(mantissas, unused ? unused : 8, head(h));
    }
    if (!escapes.empty()) throw DamagedStream("there are more escaped exponents than escapes");
  }

 private:
  // Whole rows of about this many values go through one loop, so that narrow heads fill the vectors too.
  static constexpr size_t kChunk = 512;
  static constexpr unsigned kSignBit = 8 * sizeof(Word) - 1;
  static constexpr Word kMagnitude = (Word{1} << kSignBit) - 1;

  Word* head(size_t h) const { return static_cast<Word*>(floats_.data) + ptrdiff_t(h) * floats_.head_stride; }

  // Values that were widened from a narrower type end in zeros.
  unsigned unused_low_bits() const {
    Word any = 0;
    for (size_t h = 0; h < floats_.heads; ++h)
      for (size_t at = 0; at < count_ && !(any & 1); at += chunk_)
        for (const Word value : std::span(head(h) + at, std::min(chunk_, count_ - at))) any |= value;
    return std::min<unsigned>(std::countr_zero(any), MantissaBits);
  }

  void write_mantissas(const Word* __restrict values, unsigned low, uint8_t* out) {
    const size_t count = count_;
    for (; low < MantissaBits; low += 8, out += count) {
      const unsigned bits = std::min(8u, MantissaBits - low);
      uint8_t* __restrict plane = bits == 8 ? out : plane_.data();
      if (low == 0) std::copy_n(values, count, plane);
      else for (size_t i = 0; i < count; ++i) plane[i] = uint8_t(values[i] >> (low & kSignBit));
      if (bits < 8) pack_bits(plane, count, bits, out);
    }
  }

  // A byte for each value, with its mantissa's bits from `low` on. Moves `in` past them.
  const uint8_t* next_plane(const uint8_t*& in, unsigned low) {
    if (MantissaBits - low >= 8) return std::exchange(in, in + count_);
    unpack_bits(in, count_, MantissaBits - low, plane_.data());
    return plane_.data();
  }

  void read_mantissas(const uint8_t* in, unsigned low, Word* __restrict values) {
    for (const size_t count = count_; low < MantissaBits; low += 8) {
      const uint8_t* __restrict plane = next_plane(in, low);
      for (size_t i = 0; i < count; ++i) values[i] |= Word(Word(plane[i]) << (low & kSignBit));
    }
  }

  // From one byte for each channel to one for each value of a chunk.
  void repeat_rows(Bytes& chunk) const {
    for (size_t at = floats_.width; at < chunk_; at += floats_.width) std::memcpy(&chunk[at], chunk.data(), floats_.width);
  }

  // Leaves the symbols in `symbols_`, as [tokens, width].
  void write_symbols(const Word* __restrict values, uint8_t* channel_pivots, uint8_t*& escapes) {
    const size_t count = count_, width = floats_.width;
    uint8_t *__restrict exponents = plane_.data(), *__restrict symbols = symbols_.data();
    uint8_t* pivots = pivots_.data();
    std::fill_n(pivots, chunk_, 0);
    for (size_t at = 0; at < count; at += chunk_) {
#pragma GCC ivdep
      for (size_t i = 0, size = std::min(chunk_, count - at); i < size; ++i) {
        exponents[at + i] = uint8_t(Word(values[at + i] & kMagnitude) >> MantissaBits);
        symbols[at + i] = uint8_t(values[at + i] >> kSignBit);
        pivots[i] = std::max(pivots[i], exponents[at + i]);
      }
    }
    for (size_t at = width; at < chunk_; at += width)
      for (size_t c = 0; c < width; ++c) pivots[c] = std::max(pivots[c], pivots[at + c]);
    std::copy_n(pivots, width, channel_pivots);
    repeat_rows(pivots_);
    for (size_t at = 0; at < count; at += chunk_) {
      const size_t size = std::min(chunk_, count - at);
      uint8_t deepest = 0;
#pragma GCC ivdep
      for (size_t i = 0; i < size; ++i) {
        const uint8_t depth = std::min(uint8_t(pivots[i] - exponents[at + i]), kEscapeDepth);
        symbols[at + i] += uint8_t(2 * depth);
        deepest = std::max(deepest, depth);
      }
      if (deepest == kEscapeDepth) for_each_escape(at, size, [&](size_t i) { *escapes++ = exponents[at + i]; });
    }
  }

  // Takes the symbols from `symbols_`.
  void read_symbols(const uint8_t* channel_pivots, const uint8_t* modes, const uint8_t* lowest, ByteView& escapes, Word* values) {
    std::copy_n(channel_pivots, floats_.width, pivots_.begin());
    std::copy_n(modes, floats_.width, flips_.begin());
    repeat_rows(pivots_);
    repeat_rows(flips_);
    const auto word = [](uint8_t sign, uint8_t exponent, uint8_t low) {
      if constexpr (MantissaBits == 7)  // in bytes, twice as many fit a vector
        return Word(uint8_t(sign << 7 | exponent >> 1) << 8 | uint8_t(exponent << 7 | low));
      else return Word(Word(Word(sign) << kSignBit) | (Word(Word(exponent) << MantissaBits) & kMagnitude) | low);
    };
    for (size_t at = 0; at < count_; at += chunk_, values += chunk_) {
      const size_t size = std::min(chunk_, count_ - at);
      const uint8_t *symbols = &symbols_[at], *pivots = pivots_.data(), *flips = flips_.data();
      const uint8_t* low = lowest ? lowest + at : zeros_.data();
      uint8_t largest = 0;
#pragma GCC ivdep
      for (size_t i = 0; i < size; ++i) {
        values[i] = word(symbols[i] ^ flips[i], uint8_t(pivots[i] - (symbols[i] >> 1)), low[i]);
        largest = std::max(largest, symbols[i]);
      }
      if (largest >> 1 < kEscapeDepth) continue;
      for_each_escape(at, size, [&](size_t i) {
        if (escapes.empty()) throw DamagedStream("an escaped exponent is missing");
        values[i] = word(symbols[i] ^ flips[i], escapes.front(), low[i]);
        escapes = escapes.subspan(1);
      });
    }
  }

  // Visits each one's place in the chunk that begins at `at`.
  template <class Visit>
  void for_each_escape(size_t at, size_t size, Visit visit) {
    const uint8_t* __restrict symbols = &symbols_[at];
    uint8_t* __restrict depths = depths_.data();
    for (size_t i = 0; i < size; ++i) depths[i] = symbols[i] >> 1;
    for_each_match(depths, size, kEscapeDepth, visit);
  }

  const Floats floats_;
  const size_t count_, chunk_;  // floats in a head, and in a chunk
  Bytes plane_, symbols_, pivots_, flips_, depths_, zeros_;
};

template <class Work>
auto with_splitter(const Kernel& kernel, const Floats& floats, Work work) {
  if (!floats.tokens || !floats.width) throw std::invalid_argument("there are no floats to code");
  const auto with = [&](auto&& splitter) { return vectorised(kernel, [&] { return work(splitter); }); };
  const auto is = [&](unsigned bytes, unsigned bits) { return floats.bytes_each == bytes && floats.mantissa_bits == bits; };
  if (is(1, 2)) return with(Splitter<uint8_t, 2>(floats));
  if (is(1, 3)) return with(Splitter<uint8_t, 3>(floats));
  if (is(2, 7)) return with(Splitter<uint16_t, 7>(floats));
  if (is(2, 10)) return with(Splitter<uint16_t, 10>(floats));
  if (is(4, 23)) return with(Splitter<uint32_t, 23>(floats));
  throw std::invalid_argument("no known float has that size and mantissa");
}

}  // namespace

size_t most_rest_bytes(std::span<const Floats> tensors) {
  size_t total = 0;
  for (const Floats& floats : tensors) {
    const size_t count = floats.tokens * floats.width;
    total += sizeof(uint32_t) + 1 + floats.heads * (mantissa_size(count, floats.mantissa_bits) + count + 64);
  }
  return total;
}

size_t split_floats(const Kernel& kernel, std::span<const Floats> tensors, Channels<uint8_t> channels, uint32_t* counts,
                    uint8_t* rest) {
  uint8_t* at = rest;
  for (const Floats& floats : tensors) {
    uint8_t* start = at + sizeof(uint32_t);
    at = with_splitter(kernel, floats, [&](auto&& splitter) {
      return splitter.split(channels.symbols, channels.pivots, channels.modes, counts, start);
    });
    if (size_t(at - start) > UINT32_MAX) throw std::invalid_argument("too many floats for one section");
    store(start - sizeof(uint32_t), uint32_t(at - start));
    channels.skip(floats);
  }
  return at - rest;
}

void join_floats(const Kernel& kernel, Channels<const uint8_t> channels, ByteView rest, std::span<const Floats> tensors) {
  for (const Floats& floats : tensors) {
    if (rest.size() < sizeof(uint32_t) || load<uint32_t>(rest.data()) > rest.size() - sizeof(uint32_t))
      throw DamagedStream("the mantissas are cut short");
    const ByteView section = rest.subspan(sizeof(uint32_t), load<uint32_t>(rest.data()));
    with_splitter(kernel, floats, [&](auto&& splitter) {
      splitter.join(channels.symbols, channels.pivots, channels.modes, section);
    });
    rest = rest.subspan(sizeof(uint32_t) + section.size());
    channels.skip(floats);
  }
  if (!rest.empty()) throw DamagedStream("other bytes follow the mantissas");
}

}  // namespace kvc
