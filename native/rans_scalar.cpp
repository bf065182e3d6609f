// The portable kernel. It defines the stream: every vector kernel must give the same bytes.
#include <algorithm>

#include "rans.h"

namespace kvc {

namespace {

uint16_t* encode(const uint8_t* symbols, Runs runs, std::span<uint32_t> states, uint16_t* words) {
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    const Table& table = *run->table;
    symbols -= run->length;
    for (size_t i = run->length; i-- > 0;) {
      // The bound holds already, unless another thread is writing to the symbols.
      const unsigned symbol = std::min<unsigned>(symbols[i], table.size - 1);
      const uint32_t start = table.start[symbol], frequency = table.start[symbol + 1] - start;
      uint32_t state = states[i & (states.size() - 1)];
      if (state >> 16 >= frequency) {
        *--words = uint16_t(state);
        state >>= 16;
      }
      states[i & (states.size() - 1)] = (state / frequency << 16) + state % frequency + start;
    }
  }
  return words;
}

const uint16_t* decode(const uint16_t* words, const uint16_t* words_end, Runs runs, std::span<uint32_t> states,
                       uint8_t* symbols) {
  for (const Run& run : runs) {
    const Table& table = *run.table;
    for (size_t done = 0; done < run.length; done += kLanes) {
      const size_t lanes = std::min(kLanes, run.length - done);
      const size_t first = done & (states.size() - 1);
      for (size_t lane = first; lane < first + lanes; ++lane) {
        const uint32_t slot = states[lane] & 0xFFFF;
        unsigned symbol = table.first_guess[slot >> 8];
        while (table.start[symbol + 1] <= slot) ++symbol;
        const uint32_t start = table.start[symbol], frequency = table.start[symbol + 1] - start;
        const uint32_t state = frequency * (states[lane] >> 16) + slot - start;
        // Arithmetic, since a branch here would often be mispredicted.
        const uint32_t refill = state < kTotal;
        states[lane] = state << (16 * refill) | (*words & -refill);
        words += refill;
        *symbols++ = uint8_t(symbol);
      }
      if (words > words_end) return words;
    }
  }
  return words;
}

}  // namespace

const RansLoops kScalarRans = {encode, decode};

}  // namespace kvc
