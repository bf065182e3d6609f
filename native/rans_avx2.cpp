// The AVX2 kernel: 32 lanes a step, each state split into two 16-bit words.
#include "rans.h"

#ifdef KVC_HAS_X86_KERNELS

#include <immintrin.h>

#include <algorithm>
#include <array>

// Marking functions, instead of compiling the file for AVX2, keeps shared inline code portable.
#define KVC_AVX2 __attribute__((target("avx2,popcnt")))
#define KVC_AVX2_INLINE KVC_AVX2 __attribute__((always_inline)) inline

namespace kvc {

namespace {

using Vector = __m256i;

// Register 0 holds lanes 0-7 and 16-23, register 1 lanes 8-15 and 24-31, so that packing the two
// into bytes gives the lanes in order.
struct States {
  Vector low[2], high[2];
};

constexpr size_t lane_at(size_t reg, size_t word) { return word % 8 + reg * 8 + word / 8 * 16; }

using Shuffles = std::array<std::array<uint16_t, 8>, 256>;

// For each mask of 8 lanes: spread consecutive words over its lanes, or pack its lanes' words at the top.
constexpr Shuffles make_shuffles(bool spread) {
  Shuffles shuffles{};
  for (unsigned mask = 0; mask < 256; ++mask) {
    unsigned word = spread ? 0 : 8 - std::popcount(mask);
    for (unsigned lane = 0; lane < 8; ++lane) {
      if (!(mask >> lane & 1)) continue;
      shuffles[mask][spread ? lane : word] = uint16_t(0x0100 + 0x0202 * (spread ? word : lane));
      ++word;
    }
  }
  return shuffles;
}
alignas(16) constexpr Shuffles kSpread = make_shuffles(true);
alignas(16) constexpr Shuffles kPack = make_shuffles(false);

// Above this frequency of symbol 0, nine steps in ten hold nothing else and skip the search.
constexpr uint32_t kSparseFrequency = kTotal - kTotal / 320;

KVC_AVX2_INLINE __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
KVC_AVX2_INLINE Vector load_twice(const void* from) { return _mm256_broadcastsi128_si256(load_half(from)); }
KVC_AVX2_INLINE Vector load_whole(const void* from) { return _mm256_loadu_si256(static_cast<const Vector*>(from)); }
KVC_AVX2_INLINE void store_whole(void* to, Vector value) { _mm256_storeu_si256(static_cast<Vector*>(to), value); }
KVC_AVX2_INLINE Vector words_of(int value) { return _mm256_set1_epi16(short(value)); }
KVC_AVX2_INLINE Vector at_least(Vector a, Vector b) { return _mm256_cmpeq_epi16(_mm256_max_epu16(a, b), a); }
KVC_AVX2_INLINE Vector is_zero(Vector a) { return _mm256_cmpeq_epi16(a, _mm256_setzero_si256()); }
KVC_AVX2_INLINE uint32_t lane_mask(const Vector* flags) {
  return _mm256_movemask_epi8(_mm256_packs_epi16(flags[0], flags[1]));
}

KVC_AVX2_INLINE Vector first_lanes(size_t count, int reg) {
  const Vector lanes = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23);
  return _mm256_cmpgt_epi16(words_of(int(count) - 8 * reg), lanes);
}

KVC_AVX2_INLINE States split_states(const uint32_t* whole) {
  States states;
  for (size_t reg = 0; reg < 2; ++reg) {
    uint16_t low[16], high[16];
    for (size_t word = 0; word < 16; ++word) {
      low[word] = uint16_t(whole[lane_at(reg, word)]);
      high[word] = uint16_t(whole[lane_at(reg, word)] >> 16);
    }
    states.low[reg] = load_whole(low);
    states.high[reg] = load_whole(high);
  }
  return states;
}

KVC_AVX2_INLINE void join_states(const States& states, uint32_t* whole) {
  for (size_t reg = 0; reg < 2; ++reg) {
    uint16_t low[16], high[16];
    store_whole(low, states.low[reg]);
    store_whole(high, states.high[reg]);
    for (size_t word = 0; word < 16; ++word) whole[lane_at(reg, word)] = uint32_t(high[word]) << 16 | low[word];
  }
}

// A run's last step may use only the first `count` lanes; the others keep their old state.
KVC_AVX2_INLINE void restore_idle_lanes(States& states, const States& old, size_t count) {
  for (int reg = 0; reg < 2; ++reg) {
    states.low[reg] = _mm256_blendv_epi8(old.low[reg], states.low[reg], first_lanes(count, reg));
    states.high[reg] = _mm256_blendv_epi8(old.high[reg], states.high[reg], first_lanes(count, reg));
  }
}

// ---- Decoding

// (high, low) = high * frequency + offset
KVC_AVX2_INLINE void multiply_add(Vector& high, Vector& low, Vector frequency, Vector offset) {
  low = _mm256_add_epi16(_mm256_mullo_epi16(high, frequency), offset);
  const Vector with_carry = _mm256_add_epi16(_mm256_mulhi_epu16(high, frequency), words_of(1));
  high = _mm256_add_epi16(with_carry, at_least(low, offset));
}

// A symbol's bits are the branches of its search, the first being the highest. The last is left out here.
template <int Depth>
constexpr auto kSymbolOfPath = [] {
  std::array<uint8_t, 16> symbols{};
  for (unsigned path = 0; path < 16; ++path)
    for (int level = 0; level < Depth - 1; ++level) symbols[path] |= uint8_t((path >> level & 1) << (Depth - 1 - level));
  return symbols;
}();

// Finds 32 symbols and takes them out of their states. Modulo 2^16, the least of (slot - boundary) over the
// boundaries visited is the slot's offset in its symbol, and the greatest is that offset less the frequency.
template <int Depth>
KVC_AVX2_INLINE Vector pop_symbols(const Table& table, States& states) {
  Vector slot[2], least[2], greatest[2], path[2], beyond[2];
  for (int reg = 0; reg < 2; ++reg) {
    slot[reg] = _mm256_xor_si256(states.low[reg], words_of(0x8000));
    least[reg] = greatest[reg] = states.low[reg];
    path[reg] = words_of(0x0100);
  }
#pragma GCC unroll 5
  for (int level = 0; level < Depth; ++level) {
#pragma GCC unroll 2
    for (int reg = 0; reg < 2; ++reg) {
      Vector last = load_twice(table.tree[level]);
      if (level > 0) last = _mm256_shuffle_epi8(last, path[reg]);
      if (level == 4) last = _mm256_blendv_epi8(last, _mm256_shuffle_epi8(load_twice(table.tree[4] + 8), path[reg]), beyond[reg]);
      beyond[reg] = _mm256_cmpgt_epi16(slot[reg], last);
      if (level < Depth - 1) path[reg] = _mm256_add_epi16(path[reg], _mm256_and_si256(beyond[reg], words_of(0x0202 << level)));
      const Vector distance = _mm256_sub_epi16(_mm256_sub_epi16(slot[reg], words_of(1)), last);
      least[reg] = _mm256_min_epu16(least[reg], distance);
      greatest[reg] = _mm256_max_epu16(greatest[reg], distance);
    }
  }
  for (int reg = 0; reg < 2; ++reg)
    multiply_add(states.high[reg], states.low[reg], _mm256_sub_epi16(least[reg], greatest[reg]), least[reg]);
  const Vector paths = _mm256_packus_epi16(_mm256_srli_epi16(path[0], 9), _mm256_srli_epi16(path[1], 9));
  return _mm256_sub_epi8(_mm256_shuffle_epi8(load_twice(&kSymbolOfPath<Depth>), paths), _mm256_packs_epi16(beyond[0], beyond[1]));
}

KVC_AVX2_INLINE void refill(States& states, const uint16_t*& words, size_t count) {
  Vector empty[2] = {is_zero(states.high[0]), is_zero(states.high[1])};
  if (count < kLanes)
    for (int reg = 0; reg < 2; ++reg) empty[reg] = _mm256_and_si256(empty[reg], first_lanes(count, reg));
  const uint32_t mask = lane_mask(empty);
  __m128i fresh[4];
#pragma GCC unroll 4
  for (int part = 0; part < 4; ++part) {
    const uint16_t* first = words + _mm_popcnt_u32(mask & ((1u << 8 * part) - 1));
    fresh[part] = _mm_shuffle_epi8(load_half(first), load_half(&kSpread[mask >> 8 * part & 255]));
  }
  words += _mm_popcnt_u32(mask);
  for (int reg = 0; reg < 2; ++reg) {
    states.high[reg] = _mm256_or_si256(states.high[reg], _mm256_and_si256(states.low[reg], empty[reg]));
    states.low[reg] = _mm256_blendv_epi8(states.low[reg], _mm256_set_m128i(fresh[reg + 2], fresh[reg]), empty[reg]);
  }
}

template <int Depth>
KVC_AVX2_INLINE Vector decode_first_lanes(const Table& table, States& states, const uint16_t*& words, size_t count) {
  const States old = states;
  const Vector symbols = pop_symbols<Depth>(table, states);
  if (count < kLanes) restore_idle_lanes(states, old, count);
  refill(states, words, count);
  return symbols;
}

// Takes a step only if every lane holds symbol 0 and none needs a word.
KVC_AVX2_INLINE bool skip_zeros(Vector frequency, States& states) {
  States next = states;
  for (int reg = 0; reg < 2; ++reg) multiply_add(next.high[reg], next.low[reg], frequency, states.low[reg]);
  const Vector other_symbol = at_least(_mm256_max_epu16(states.low[0], states.low[1]), frequency);
  const Vector empty = is_zero(_mm256_min_epu16(next.high[0], next.high[1]));
  if (_mm256_movemask_epi8(_mm256_or_si256(other_symbol, empty))) return false;
  states = next;
  return true;
}

template <int Depth, size_t Sets>
KVC_AVX2 const uint16_t* decode_run(const Run& run, States* shared, const uint16_t* words, const uint16_t* words_end,
                                    uint8_t* symbols) {
  const Table& table = *run.table;
  const bool sparse = table.start[1] >= kSparseFrequency;
  const Vector zero_frequency = words_of(int(table.start[1]));
  States states[Sets];  // a local copy stays in registers
  for (size_t set = 0; set < Sets; ++set) states[set] = shared[set];
  size_t left = run.length;
  for (; left >= Sets * kLanes; left -= Sets * kLanes, symbols += Sets * kLanes) {
    if (Sets == 1 && sparse && skip_zeros(zero_frequency, states[0])) {
      store_whole(symbols, _mm256_setzero_si256());
      continue;
    }
    // In this order, the processor overlaps the sets' long chains of steps.
#pragma GCC unroll 2
    for (size_t set = 0; set < Sets; ++set) store_whole(symbols + set * kLanes, pop_symbols<Depth>(table, states[set]));
#pragma GCC unroll 2
    for (size_t set = 0; set < Sets; ++set) refill(states[set], words, kLanes);
    if (words > words_end) return words;
  }
  for (size_t set = 0; set < Sets; ++set) shared[set] = states[set];
  for (size_t at = 0; at < left && words <= words_end; at += kLanes) {
    uint8_t last[kLanes];
    const size_t count = std::min(left - at, kLanes);
    store_whole(last, decode_first_lanes<Depth>(table, shared[at / kLanes], words, count));
    std::memcpy(symbols + at, last, count);
  }
  return words;
}

template <size_t Sets>
constexpr std::array kByDepth = {decode_run<1, Sets>, decode_run<2, Sets>, decode_run<3, Sets>, decode_run<4, Sets>,
                                 decode_run<5, Sets>};

KVC_AVX2 const uint16_t* decode(const uint16_t* words, const uint16_t* words_end, Runs runs, std::span<uint32_t> whole,
                                uint8_t* symbols) {
  const size_t sets = whole.size() / kLanes;
  States states[kMostSets];
  for (size_t set = 0; set < sets; ++set) states[set] = split_states(&whole[set * kLanes]);
  for (const Run& run : runs) {
    words = (sets == 1 ? kByDepth<1> : kByDepth<2>)[run.table->depth - 1](run, states, words, words_end, symbols);
    if (words > words_end) break;
    symbols += run.length;
  }
  for (size_t set = 0; set < sets; ++set) join_states(states[set], &whole[set * kLanes]);
  return words;
}

// ---- Encoding

KVC_AVX2_INLINE Vector look_up(const uint8_t* plane, Vector symbols) {
  const Vector upper_half = _mm256_slli_epi16(symbols, 3);
  return _mm256_blendv_epi8(_mm256_shuffle_epi8(load_twice(plane), symbols),
                            _mm256_shuffle_epi8(load_twice(plane + 16), symbols), upper_half);
}

KVC_AVX2_INLINE Vector interleave_bytes(Vector low, Vector high, int upper) {
  return upper ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
}

KVC_AVX2_INLINE Vector interleave_words(Vector low, Vector high, int upper) {
  return upper ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high);
}

// (high, low) becomes (quotient, remainder). The quotient is under 2^16, so a float estimate is within 0.03
// of it: lowered by a quarter, it is exact or one short, and the remainder says which.
KVC_AVX2_INLINE void divide(Vector& high, Vector& low, Vector frequency) {
  const Vector zero = _mm256_setzero_si256();
  Vector quotient[2], remainder[2];
  for (int upper = 0; upper < 2; ++upper) {
    const Vector divisor = interleave_words(frequency, zero, upper);
    const __m256 inverse = _mm256_div_ps(_mm256_set1_ps(1), _mm256_cvtepi32_ps(divisor));
    const __m256 from_high = _mm256_mul_ps(_mm256_cvtepi32_ps(interleave_words(high, zero, upper)),
                                           _mm256_mul_ps(inverse, _mm256_set1_ps(65536)));
    const __m256 from_low = _mm256_mul_ps(_mm256_cvtepi32_ps(interleave_words(low, zero, upper)), inverse);
    const Vector guess = _mm256_cvttps_epi32(_mm256_add_ps(from_high, _mm256_sub_ps(from_low, _mm256_set1_ps(0.25f))));
    const Vector rest = _mm256_sub_epi32(interleave_words(low, high, upper), _mm256_mullo_epi32(guess, divisor));
    remainder[upper] = _mm256_min_epu32(rest, _mm256_sub_epi32(rest, divisor));
    quotient[upper] = _mm256_add_epi32(_mm256_add_epi32(guess, _mm256_set1_epi32(1)), _mm256_cmpgt_epi32(divisor, rest));
  }
  high = _mm256_packus_epi32(quotient[0], quotient[1]);
  low = _mm256_packus_epi32(remainder[0], remainder[1]);
}

KVC_AVX2_INLINE void encode_step(const Table& table, Vector symbols, States& states, uint16_t*& words, size_t count) {
  const States old = states;
  Vector planes[4], frequency[2], full[2];
#pragma GCC unroll 4
  for (int plane = 0; plane < 4; ++plane) planes[plane] = look_up(table.byte_planes[plane], symbols);
  for (int reg = 0; reg < 2; ++reg) {
    frequency[reg] = interleave_bytes(planes[0], planes[1], reg);
    full[reg] = at_least(states.high[reg], frequency[reg]);
    if (count < kLanes) full[reg] = _mm256_and_si256(full[reg], first_lanes(count, reg));
  }
  const uint32_t mask = lane_mask(full);
#pragma GCC unroll 4
  for (int part = 3; part >= 0; --part) {
    const Vector low = states.low[part % 2];
    const __m128i half = part < 2 ? _mm256_castsi256_si128(low) : _mm256_extracti128_si256(low, 1);
    const uint32_t lanes = mask >> 8 * part & 255;
    _mm_storeu_si128(reinterpret_cast<__m128i*>(words - 8), _mm_shuffle_epi8(half, load_half(&kPack[lanes])));
    words -= _mm_popcnt_u32(lanes);
  }
#pragma GCC unroll 2
  for (int reg = 0; reg < 2; ++reg) {
    states.low[reg] = _mm256_blendv_epi8(states.low[reg], states.high[reg], full[reg]);
    states.high[reg] = _mm256_andnot_si256(full[reg], states.high[reg]);
    divide(states.high[reg], states.low[reg], frequency[reg]);
    states.low[reg] = _mm256_add_epi16(states.low[reg], interleave_bytes(planes[2], planes[3], reg));
  }
  if (count < kLanes) restore_idle_lanes(states, old, count);
}

KVC_AVX2 uint16_t* encode(const uint8_t* symbols, Runs runs, std::span<uint32_t> whole, uint16_t* words) {
  const size_t sets = whole.size() / kLanes;
  States states[kMostSets];
  for (size_t set = 0; set < sets; ++set) states[set] = split_states(&whole[set * kLanes]);
  for (size_t i = runs.size(); i-- > 0;) {
    const Table& table = *runs[i].table;
    size_t step = runs[i].length / kLanes;
    if (const size_t left = runs[i].length % kLanes) {
      uint8_t last[kLanes] = {};
      std::memcpy(last, symbols -= left, left);
      encode_step(table, load_whole(last), states[step & (sets - 1)], words, left);
    }
    while (step-- > 0) encode_step(table, load_whole(symbols -= kLanes), states[step & (sets - 1)], words, kLanes);
  }
  for (size_t set = 0; set < sets; ++set) join_states(states[set], &whole[set * kLanes]);
  return words;
}

}  // namespace

const RansLoops kAvx2Rans = {encode, decode};

}  // namespace kvc

#endif
