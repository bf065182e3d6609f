// Rounds each token's coefficients after predicting them from earlier tokens, as the decoder will have those.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvc {

// All but `steps` and the links are [tokens, width]. Token t is predicted as the sum, over its `links` links, of
// weights[t, k] times the restored token sources[t, k], which is earlier unless the weight is zero.
// `values` is overwritten with what is left to round, in units of the token's step. That must stay below 2^22.
void round_predicted(float* values, size_t tokens, size_t width, const float* steps, const int64_t* sources,
                     const float* weights, size_t links, int32_t* symbols);

}  // namespace kvc
