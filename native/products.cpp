#include "products.h"

#include <algorithm>
#include <cmath>

namespace kvc {

namespace {

constexpr float kLargestEntry = 32767;
// The product of two vectors of this length fits 31 bits, with room for their rounding up to kMostInputs.
constexpr float kLongestVector = 46000;
constexpr size_t kMostInputs = 1 << 18;
constexpr size_t kFirstPairs = 96;  // 24 KiB of a sparse tile

size_t rounded_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

const ProductLoops& loops_of(const Kernel& kernel) {
  if (!kernel.products) throw std::invalid_argument("this kernel has no integer products");
  return *kernel.products;
}

// Returns the size of the integers' unit. With an odd count, the last pair ends in a zero.
float quantise(const float* __restrict values, size_t count, bool bound_length, Pair* pairs) {
  int32_t largest_bits = 0;
  for (size_t i = 0; i < count; ++i) largest_bits = std::max(largest_bits, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  const float largest = std::max(std::bit_cast<float>(largest_bits), 1e-30f);
  float scale = kLargestEntry / largest;
  if (bound_length) {
    const float length = std::sqrt(sum_of(count, [&](size_t i) { return (values[i] * scale) * (values[i] * scale); }));
    scale *= std::min(kLongestVector / length, 1.f);
  }
  auto* __restrict integers = reinterpret_cast<int16_t*>(pairs);
  for (size_t i = 0; i < count; ++i) integers[i] = int16_t(nearest_integer(values[i] * scale));
  if (count % 2) integers[count] = 0;
  return std::isfinite(largest) ? 1 / scale : NAN;
}

// Each token's terms.
class SparseRows {
 public:
  SparseRows(size_t tokens, size_t pairs) : room_(pairs | 1), terms_(scratch<Term>(tokens * room_)), counts_(tokens) {}

  std::span<const Term> of(size_t token) const { return {terms_.get() + token * room_, counts_[token]}; }

  // False if a token's magnitudes add up to more than 16 bits, or one of them passes 15.
  bool fill(const Symbols& symbols, size_t components) {
    const int32_t* values = symbols.values;
    const int64_t* tokens = symbols.tokens.data();
    for (const size_t size : symbols.class_sizes) {
      if (!add_class(values, components, {tokens, size})) return false;
      values += components * size;
      tokens += size;
    }
    return true;
  }

 private:
  bool add_class(const int32_t* values, size_t components, std::span<const int64_t> tokens) {
    const size_t size = tokens.size();
    std::vector<uint32_t> totals(size), packed(size + 8);
    std::vector<uint8_t> is_used(size + 64);
    const std::vector<int32_t> zeros(size);
    uint32_t all = 0;
    for (size_t component = 0; component < components; component += 2) {
      const int32_t* first = values + component * size;
      const int32_t* second = component + 1 < components ? first + size : zeros.data();
      const uint32_t magnitudes = pack(first, second, size, totals.data(), packed.data(), is_used.data());
      all |= magnitudes;
      for (size_t at = 0; magnitudes && at < size; at += 64) {
        for (uint64_t used = as_bits(&is_used[at]); used; used &= used - 1) {
          const size_t place = at + std::countr_zero(used), token = tokens[place];
          terms_[token * room_ + counts_[token]++] = {uint32_t(component / 2), std::bit_cast<Pair>(packed[place])};
        }
      }
    }
    return all < 1 << 15 && std::ranges::all_of(totals, [](uint32_t total) { return total < 1 << 16; });
  }

  static uint32_t pack(const int32_t* __restrict first, const int32_t* __restrict second, size_t size,
                       uint32_t* __restrict totals, uint32_t* __restrict packed, uint8_t* __restrict is_used) {
    const auto magnitude = [](int32_t value) { return value < 0 ? -uint32_t(value) : uint32_t(value); };
    uint32_t all = 0;
    for (size_t i = 0; i < size; ++i) all |= magnitude(first[i]) | magnitude(second[i]);
    for (size_t i = 0; all && i < size; ++i) {
      totals[i] = std::min(totals[i] + magnitude(first[i]) + magnitude(second[i]), 1u << 16);
      packed[i] = uint16_t(first[i]) | uint32_t(second[i]) << 16;
      is_used[i] = packed[i] != 0;
    }
    return all;
  }

  // 64 bytes of 0 or 1, as the bits of a word.
  static uint64_t as_bits(const uint8_t* flags) {
    uint64_t bits = 0;
    for (size_t i = 0; i < 64; i += 8) bits |= load<uint64_t>(flags + i) * 0x0102040810204080 >> 56 << i;
    return bits;
  }

  size_t room_;  // odd, so that the tokens' lists do not meet in one cache set
  std::unique_ptr<Term[]> terms_;
  std::vector<size_t> counts_;
};

}  // namespace

Weights::Weights(const Kernel& kernel, const float* weights, size_t outputs, size_t inputs, size_t tile,
                 bool bound_length)
    : pairs_((inputs + 1) / 2), scales_(rounded_up(outputs, tile)), outputs(outputs), inputs(inputs) {
  if (!inputs || inputs > kMostInputs) throw std::invalid_argument("a product must have 1 to 262144 inputs");
  lines_ = scratch<Line>(scales_.size() * pairs_ / 16);
  std::vector<Pair> rows(tile * pairs_);
  vectorised(kernel, [&] {
    for (size_t first = 0; first < outputs; first += tile) {
      if (first + tile > outputs) std::ranges::fill(rows, Pair{});
      for (size_t output = first; output < std::min(first + tile, outputs); ++output)
        scales_[output] = quantise(weights + output * inputs, inputs, bound_length, &rows[(output - first) * pairs_]);
      Pair* packed = const_cast<Pair*>(tile_at(first));
      for (size_t pair = 0; pair < pairs_; ++pair)
        for (size_t i = 0; i < tile; ++i) *packed++ = rows[i * pairs_ + pair];
    }
  });
}

void DenseWeights::multiply(const Kernel& kernel, const float* rows, size_t count, float* results) const {
  const ProductLoops& loops = loops_of(kernel);
  std::vector<Pair> integers(rounded_up(count, kDenseRows) * pairs_);
  std::vector<float> units(count);
  vectorised(kernel, [&] {
    for (size_t row = 0; row < count; ++row) units[row] = quantise(rows + row * inputs, inputs, true, &integers[row * pairs_]);
    for (size_t output = 0; output < outputs; output += kDenseTile) {
      const size_t width = std::min(kDenseTile, outputs - output);
      for (size_t first = 0; first < count; first += kDenseRows) {
        alignas(64) int32_t sums[kDenseRows][kDenseTile];
        loops.dense(&integers[first * pairs_], pairs_, tile_at(output), sums[0]);
        for (size_t row = first; row < std::min(first + kDenseRows, count); ++row)
          for (size_t i = 0; i < width; ++i)
            results[row * outputs + output + i] = float(sums[row - first][i]) * scales_[output + i] * units[row];
      }
    }
  });
}

bool SparseWeights::synthesise(const Kernel& kernel, const Symbols& symbols, const float* steps, const Links& links,
                               const float* mean, float* rows) const {
  const ProductLoops& loops = loops_of(kernel);
  const size_t tokens = symbols.tokens.size();
  SparseRows sparse(tokens, pairs_);
  const auto restored = scratch<float>(tokens * kSparseTile);
  const auto first_sums = scratch<int32_t>(tokens * kSparseTile);
  return vectorised(kernel, [&] {
    if (!sparse.fill(symbols, inputs)) return false;
    std::vector<size_t> first_terms(tokens);
    for (size_t token = 0; token < tokens; ++token)
      first_terms[token] = std::ranges::count_if(sparse.of(token), [](Term term) { return term.number < kFirstPairs; });
    // All tokens use one tile while it is in the cache. Prediction is linear, so it can follow the product.
    for (size_t output = 0; output < outputs; output += kSparseTile) {
      const size_t width = std::min(kSparseTile, outputs - output);
      // The first components are dense, and few enough to stay in the nearest cache if all tokens take them first.
      for (size_t token = 0; token < tokens; ++token)
        loops.sparse(sparse.of(token).data(), first_terms[token], tile_at(output), &first_sums[token * kSparseTile]);
      for (size_t token = 0; token < tokens; ++token) {
        const auto rest = sparse.of(token).subspan(first_terms[token]);
        alignas(64) int32_t sums[kSparseTile];
        loops.sparse(rest.data(), rest.size(), tile_at(output), sums);
        float* __restrict ours = restored.get() + token * kSparseTile;
        for (size_t i = 0; i < kSparseTile; ++i) ours[i] = float(sums[i] + first_sums[token * kSparseTile + i]) * steps[token];
        links.add_prediction(token, restored.get(), kSparseTile);
        float* __restrict row = rows + token * outputs + output;
        for (size_t i = 0; i < width; ++i) row[i] = ours[i] * scales_[output + i] + mean[output + i];
      }
    }
    return true;
  });
}

}  // namespace kvc
