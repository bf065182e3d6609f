// Predicts each token's coefficients from earlier tokens: finding the links, and rounding what they leave.
#pragma once

#include "bytes.h"
#include "kernel.h"

namespace kvc {

constexpr size_t kMaxLinks = 3;
// Weights are in eighths. Their magnitudes add up to at most 1, so that decoders' rounding errors cannot grow.
constexpr int kWeightUnit = 8, kLowestWeight = -7;

// Both are [tokens, kMaxLinks]. A source is an earlier token, unless its weight is 0.
struct Links {
  const int64_t *sources, *weights;

  // Adds to the token's row of [tokens, width].
  void add_prediction(size_t token, float* rows, size_t width) const {
    float* __restrict ours = rows + token * width;
    for (size_t link = token * kMaxLinks; link < (token + 1) * kMaxLinks; ++link) {
      if (!weights[link]) continue;
      const float weight = float(weights[link]) / kWeightUnit;
      const float* __restrict source = rows + size_t(sources[link]) * width;
      for (size_t i = 0; i < width; ++i) ours[i] += weight * source[i];
    }
  }
};

// `matches[t, s]` is token t's product with source s, `gram` has the sources' products with each other, and `energies`
// the tokens' with themselves. A link must explain the share `worthwhile` of what is left. Unused links come last.
void find_links(const Kernel& kernel, const float* matches, const float* gram, const float* energies, size_t tokens,
                float worthwhile, int64_t* sources, int64_t* weights);

struct Rounded {
  int32_t* symbols;        // [tokens, width]
  float* token_sizes;      // [tokens]: the magnitudes that were rounded, summed with `size_weights`
  float* component_sizes;  // [width]: the same magnitudes, summed over the tokens
};

// Rounds [tokens, width] values to each token's step, after predicting them from the tokens that a decoder will have.
// What is left to round must stay under 2^22 steps.
void round_predicted(const Kernel& kernel, const float* values, size_t tokens, size_t width, const float* steps,
                     const Links& links, const float* size_weights, const Rounded& rounded);

}  // namespace kvc
