#include "lossless.h"

#include <algorithm>
#include <numeric>

namespace kvc {

namespace {

struct Sizes {
  size_t values = 0, channels = 0;

  explicit Sizes(std::span<const Floats> tensors) {
    for (const Floats& floats : tensors) {
      channels += floats.heads * floats.width;
      values += floats.heads * floats.width * floats.tokens;
    }
  }
};

// The counts are of a sample, so every symbol gets the least frequency at least.
void append_frequencies(const uint32_t* counts, uint64_t total, std::vector<uint16_t>& frequencies) {
  int64_t row[kMaxSymbols], left = kTotal;
  for (size_t symbol = 0; symbol < kMaxSymbols; ++symbol)
    left -= row[symbol] = int64_t(std::max<uint64_t>((counts[symbol] * uint64_t{kTotal} + total / 2) / total, 1));
  *std::ranges::max_element(row) += left;
  frequencies.insert(frequencies.end(), std::begin(row), std::end(row));
}

std::vector<Table> tables_of(std::span<const uint16_t> frequencies) {
  std::vector<Table> tables;
  tables.reserve(frequencies.size() / kMaxSymbols);
  try {
    for (size_t at = 0; at + kMaxSymbols <= frequencies.size(); at += kMaxSymbols) tables.emplace_back(&frequencies[at], 0);
  } catch (const std::invalid_argument& error) {
    throw DamagedStream(error.what());
  }
  return tables;
}

// A run for each channel, joined with its neighbours that have the same table.
std::vector<Run> runs_of(const std::vector<Table>& tables, const uint8_t* modes, std::span<const Floats> tensors) {
  std::vector<Run> runs;
  runs.reserve(Sizes(tensors).channels);
  for (const Floats& floats : tensors) {
    for (size_t channel = 0; channel < floats.heads * floats.width; ++channel) {
      const size_t choice = *modes++ >> 1;
      if (choice >= tables.size()) throw DamagedStream("a channel names a table that does not exist");
      if (!runs.empty() && runs.back().table == &tables[choice]) runs.back().length += floats.tokens;
      else runs.push_back({&tables[choice], floats.tokens});
    }
  }
  return runs;
}

}  // namespace

CodedFloats encode_floats(const Kernel& kernel, std::span<const Floats> tensors, uint8_t* rest) {
  const Sizes sizes(tensors);
  const auto symbols = scratch<uint8_t>(sizes.values);
  std::vector<uint32_t> counts(kFloatClasses * kMaxSymbols);
  CodedFloats coded;
  coded.side.resize(2 * sizes.channels);
  uint8_t* modes = coded.side.data() + sizes.channels;
  coded.rest_size = split_floats(kernel, tensors, {symbols.get(), coded.side.data(), modes}, counts.data(), rest);

  // Only the classes in use get tables, so they are numbered anew.
  uint8_t table_of[kFloatClasses];
  for (size_t number = 0; number < kFloatClasses; ++number) {
    const uint32_t* ours = &counts[number * kMaxSymbols];
    table_of[number] = uint8_t(coded.frequencies.size() / kMaxSymbols);
    if (const uint64_t total = std::accumulate(ours, ours + kMaxSymbols, uint64_t{0}))
      append_frequencies(ours, total, coded.frequencies);
  }
  for (uint8_t& mode : std::span(modes, sizes.channels)) mode = uint8_t(2 * table_of[mode >> 1] + (mode & 1));
  const auto tables = tables_of(coded.frequencies);
  encode_symbols(symbols.get(), runs_of(tables, modes, tensors), kMostSets, kernel, coded.stream);
  return coded;
}

void decode_floats(const Kernel& kernel, ByteView side, std::span<const uint16_t> frequencies, ByteView stream,
                   ByteView rest, std::span<const Floats> tensors) {
  const Sizes sizes(tensors);
  if (side.size() != 2 * sizes.channels) throw DamagedStream("its side data does not fit its channels");
  const uint8_t* modes = side.data() + sizes.channels;
  const auto tables = tables_of(frequencies);
  const auto symbols = scratch<uint8_t>(sizes.values);
  decode_symbols(stream, runs_of(tables, modes, tensors), kMostSets, kernel, symbols.get());
  join_floats(kernel, {symbols.get(), side.data(), modes}, rest, tensors);
}

}  // namespace kvc
