// Round trips and garbled streams through every kernel, in buffers of exact size, for the sanitizers to watch.
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <random>

#include "floats.h"
#include "integers.h"

using namespace kvc;

namespace {

std::mt19937 random_bits(1);
const Kernel& scalar = kernel_named("scalar");
size_t below(size_t bound) { return random_bits() % bound; }

const Kernel& any_kernel() { return *available_kernels()[below(available_kernels().size())]; }

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

Bytes garbled(Bytes bytes) {
  if (below(3) == 0) bytes.resize(below(bytes.size() + 40));
  for (size_t flips = 1 + below(4); flips > 0 && !bytes.empty(); --flips) bytes[below(bytes.size())] = uint8_t(below(256));
  return Bytes(bytes.begin(), bytes.end());  // with no spare capacity to hide an overrun
}

Table random_table() {
  uint16_t frequencies[kMaxSymbols] = {};
  const size_t largest = below(2) ? 3 : 2000;
  uint32_t left = kTotal;
  for (size_t symbol = 1 + below(kMaxSymbols - 1); symbol > 0; --symbol) left -= frequencies[symbol] = uint16_t(1 + below(largest));
  frequencies[0] = uint16_t(left);
  return Table(frequencies, below(3) ? 0 : unsigned(below(25)));
}

std::optional<std::vector<int32_t>> decoded(const Bytes& stream, Runs runs, const Kernel& kernel) {
  std::vector<int32_t> values(total_length(runs));
  try {
    decode_integers(stream, runs, kernel, values.data());
  } catch (const DamagedStream&) {
    return std::nullopt;
  }
  return values;
}

void try_integers() {
  const Table tables[] = {random_table(), random_table(), random_table()};
  std::vector<Run> runs(below(6));
  for (Run& run : runs) run = {&tables[below(3)], below(below(2) ? 70 : 900)};
  std::vector<int32_t> values(total_length(runs));
  const size_t rarity = 1 + below(200);
  for (int32_t& value : values) value = below(rarity) ? 0 : int32_t(random_bits()) >> below(32);

  const Bytes stream = encode_integers(values.data(), runs, scalar), damaged = garbled(stream);
  for (const Kernel* kernel : available_kernels()) {
    require(encode_integers(values.data(), runs, *kernel) == stream, "kernels write the same bytes");
    require(decoded(stream, runs, *kernel) == values, "integers come back");
    require(decoded(damaged, runs, *kernel) == decoded(damaged, runs, scalar), "kernels treat damage alike");
  }
}

void try_floats() {
  constexpr unsigned kinds[][2] = {{1, 2}, {1, 3}, {2, 7}, {2, 10}, {4, 23}};
  const auto [bytes_each, mantissa_bits] = kinds[below(5)];
  const size_t heads = 1 + below(3), tokens = 1 + below(70), width = 1 + below(20), count = heads * tokens * width;
  Bytes original(count * bytes_each), copy(original.size()), symbols(count), pivots(heads * width), modes(pivots.size());
  const uint8_t mask = uint8_t(below(2) ? 255 : below(256));
  for (uint8_t& byte : original) byte = uint8_t(below(256) & mask);
  std::vector<uint32_t> counts(kFloatClasses * kMaxSymbols);

  Floats floats{original.data(), heads, tokens, width, ptrdiff_t(tokens * width), bytes_each, mantissa_bits};
  const Bytes rest = split_floats(any_kernel(), floats, symbols.data(), pivots.data(), modes.data(), counts.data());
  floats.data = copy.data();
  join_floats(any_kernel(), symbols.data(), pivots.data(), modes.data(), Bytes(rest.begin(), rest.end()), floats);
  require(copy == original, "floats come back");

  symbols[below(count)] = uint8_t(below(256));
  try {
    join_floats(any_kernel(), symbols.data(), pivots.data(), modes.data(), garbled(rest), floats);
  } catch (const DamagedStream&) {
  }
}

}  // namespace

int main() {
  constexpr int kRounds = 20000;
  for (int round = 0; round < kRounds; ++round) {
    try_integers();
    try_floats();
  }
  std::printf("%d rounds on %zu kernels: no fault\n", kRounds, available_kernels().size());
}
