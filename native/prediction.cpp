#include "prediction.h"

#include <algorithm>

#include "bytes.h"

namespace kvc {

void round_predicted(float* values, size_t tokens, size_t width, const float* steps, const int64_t* sources,
                     const float* weights, size_t links, int32_t* symbols) {
  // Adding this leaves a float no bits for a fraction, so it rounds, and the low bits are then the integer.
  constexpr float kRounder = 3 << 22;
  const auto restored = scratch<float>(tokens * width);
  for (size_t token = 0; token < tokens; ++token) {
    float* __restrict ours = restored.get() + token * width;
    std::fill_n(ours, width, 0.f);
    for (size_t link = token * links; link < (token + 1) * links; ++link) {
      const float weight = weights[link];
      if (weight == 0) continue;
      const float* __restrict source = restored.get() + size_t(sources[link]) * width;
      for (size_t i = 0; i < width; ++i) ours[i] += weight * source[i];
    }
    float* __restrict left = values + token * width;
    int32_t* __restrict rounded = symbols + token * width;
    const float step = steps[token], inverse = 1 / step;
    for (size_t i = 0; i < width; ++i) {
      left[i] = (left[i] - ours[i]) * inverse;
      rounded[i] = int32_t(std::bit_cast<uint32_t>(left[i] + kRounder) - std::bit_cast<uint32_t>(kRounder));
      ours[i] += step * float(rounded[i]);
    }
  }
}

}  // namespace kvc
