#include "prediction.h"

#include <algorithm>
#include <cmath>

namespace kvc {

namespace {

// Orthogonal least squares: a token takes, in turn, the source that explains most of what is left of it.
class Pursuit {
 public:
  Pursuit(const float* gram, size_t tokens)
      : gram_(gram), tokens_(tokens), energies_(tokens), rest_(tokens), lengths_(tokens), gains_(tokens),
        directions_(kMaxLinks * tokens) {
    for (size_t source = 0; source < tokens; ++source) energies_[source] = gram[source * tokens + source];
  }

  // Returns how many `sources` and `shares` it has filled.
  size_t run(size_t token, const float* matches, float energy, float worthwhile, int64_t* sources, double* shares) {
    std::copy_n(matches, token, rest_.begin());
    std::copy_n(energies_.begin(), token, lengths_.begin());
    size_t count = 0;
    for (; count < std::min(kMaxLinks, token); ++count) {
      const size_t best = best_source(token);
      if (!(gains_[best] > worthwhile * std::max(energy, 1e-6f))) break;
      energy -= gains_[best];
      sources[count] = int64_t(best);
      shares[count] = take(best, count, token);
    }
    // The directions are a Cholesky factor of the chosen sources' products.
    for (size_t link = count; link-- > 0;) {
      const float* direction = &directions_[link * tokens_];
      for (size_t later = link + 1; later < count; ++later) shares[link] -= direction[sources[later]] * shares[later];
      shares[link] /= direction[sources[link]];
    }
    return count;
  }

 private:
  size_t best_source(size_t candidates) {
    for (size_t i = 0; i < candidates; ++i) {
      const float floor = 1e-3f * energies_[i] + 1e-6f;
      gains_[i] = rest_[i] * rest_[i] / std::max(lengths_[i], floor) * float(lengths_[i] > floor);
    }
    return std::max_element(gains_.begin(), gains_.begin() + candidates) - gains_.begin();
  }

  // Removes the source's direction from the token and from the other sources. Returns how much of it the token had.
  float take(size_t source, size_t link, size_t candidates) {
    const float scale = 1 / std::sqrt(lengths_[source]), share = rest_[source] * scale;
    float* direction = &directions_[link * tokens_];
    std::copy_n(gram_ + source * tokens_, candidates, direction);
    for (const float* earlier = directions_.data(); earlier < direction; earlier += tokens_) {
      const float overlap = earlier[source];
      for (size_t i = 0; i < candidates; ++i) direction[i] -= earlier[i] * overlap;
    }
    for (size_t i = 0; i < candidates; ++i) {
      direction[i] *= scale;
      rest_[i] -= direction[i] * share;
      lengths_[i] -= direction[i] * direction[i];
    }
    return share;
  }

  const float* gram_;
  size_t tokens_;
  std::vector<float> energies_, rest_, lengths_, gains_, directions_;
};

// Rounding the running total keeps the sum within its bound.
void write_in_eighths(const int64_t* found, const double* shares, size_t count, int64_t* sources, int64_t* weights) {
  double total = 0, so_far = 0;
  for (size_t link = 0; link < count; ++link) total += std::abs(shares[link]);
  if (!std::isfinite(total)) return;
  int64_t spent = 0;
  for (size_t link = 0; link < count; ++link) {
    so_far += std::abs(shares[link]);
    const int64_t size = std::lrint(kWeightUnit * so_far / std::max(total, 1.0)) - spent;
    if (!size) continue;
    spent += size;
    *sources++ = found[link];
    *weights++ = shares[link] < 0 ? std::max<int64_t>(-size, kLowestWeight) : size;
  }
}

}  // namespace

void find_links(const Kernel& kernel, const float* matches, const float* gram, const float* energies, size_t tokens,
                float worthwhile, int64_t* sources, int64_t* weights) {
  std::fill_n(sources, tokens * kMaxLinks, 0);
  std::fill_n(weights, tokens * kMaxLinks, 0);
  Pursuit pursuit(gram, tokens);
  vectorised(kernel, [&] {
    for (size_t token = 0; token < tokens; ++token) {
      int64_t found[kMaxLinks];
      double shares[kMaxLinks];
      const size_t count = pursuit.run(token, matches + token * tokens, energies[token], worthwhile, found, shares);
      write_in_eighths(found, shares, count, sources + token * kMaxLinks, weights + token * kMaxLinks);
    }
  });
}

void round_predicted(const Kernel& kernel, const float* values, size_t tokens, size_t width, const float* steps,
                     const Links& links, const float* size_weights, const Rounded& rounded) {
  const auto restored = scratch<float>(tokens * width), magnitudes = scratch<float>(width);
  std::fill_n(rounded.component_sizes, width, 0.f);
  vectorised(kernel, [&] {
    for (size_t token = 0; token < tokens; ++token) {
      float* ours = restored.get() + token * width;
      std::fill_n(ours, width, 0.f);
      links.add_prediction(token, restored.get(), width);
      const float *wanted = values + token * width, step = steps[token], inverse = 1 / step;
      int32_t* symbols = rounded.symbols + token * width;
#pragma GCC ivdep
      for (size_t i = 0; i < width; ++i) {
        const float left = (wanted[i] - ours[i]) * inverse;
        const int32_t symbol = symbols[i] = nearest_integer(left);
        ours[i] += step * float(symbol);
        rounded.component_sizes[i] += magnitudes[i] = std::abs(left);
      }
      rounded.token_sizes[token] = sum_of(width, [&](size_t i) { return magnitudes[i] * size_weights[i]; });
    }
  });
}

}  // namespace kvc
