// The entropy coder.
#include "bindings.h"
#include "integers.h"

namespace kvc {

namespace {

struct Tables {
  Tables(Array<const uint16_t, 2> frequencies, Array<const uint8_t> raw_bits) {
    if (frequencies.shape(1) != kMaxSymbols || frequencies.shape(0) != raw_bits.size())
      throw std::invalid_argument("frequencies must be [tables, 32] and raw_bits [tables]");
    all.reserve(raw_bits.size());
    for (size_t i = 0; i < raw_bits.size(); ++i) all.emplace_back(frequencies.data() + i * kMaxSymbols, raw_bits(i));
  }

  std::vector<Run> runs(const Integers& choices, const Integers& lengths, size_t count) const {
    if (choices.size() != lengths.size()) throw std::invalid_argument("each run needs one table and one length");
    std::vector<Run> found;
    found.reserve(choices.size());
    for (size_t i = 0; i < choices.size(); ++i) {
      const size_t choice = size_t(choices(i)), length = size_t(lengths(i));
      if (choice >= all.size()) throw std::invalid_argument("a run names a table that does not exist");
      if (length > count) throw std::invalid_argument("the runs' lengths must add up to the number of values");
      count -= length;
      found.push_back({&all[choice], length});
    }
    if (count) throw std::invalid_argument("the runs' lengths must add up to the number of values");
    return found;
  }

  std::vector<Table> all;
};

template <class Work>
nb::bytes bytes_without_gil(Work work) {
  Bytes bytes;
  {
    nb::gil_scoped_release released;
    bytes = work();
  }
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace

void bind_coding(nb::module_& m) {
  nb::class_<Tables>(m, "Tables").def(nb::init<Array<const uint16_t, 2>, Array<const uint8_t>>());

  m.def("encode_symbols", [](const Tables& tables, Integers choices, Integers lengths, const std::string& kernel,
                             Array<const uint8_t> symbols) {
    const auto runs = tables.runs(choices, lengths, symbols.size());
    return bytes_without_gil([&] {
      Bytes stream;
      encode_symbols(symbols.data(), runs, kMostSets, kernel_named(kernel), stream);
      return stream;
    });
  });

  m.def(
      "decode_symbols",
      [](const Tables& tables, Integers choices, Integers lengths, const std::string& kernel,
         Array<const uint8_t> stream, Array<uint8_t> symbols) {
        const auto runs = tables.runs(choices, lengths, symbols.size());
        nb::gil_scoped_release released;
        decode_symbols(view(stream), runs, kMostSets, kernel_named(kernel), symbols.data());
      },
      in("tables"), in("choices"), in("lengths"), in("kernel"), in("stream"), out("symbols"));

  m.def("encode_integers", [](const Tables& tables, Integers choices, Integers lengths, const std::string& kernel,
                              Array<const int32_t> values) {
    const auto runs = tables.runs(choices, lengths, values.size());
    return bytes_without_gil([&] { return encode_integers(values.data(), runs, kernel_named(kernel)); });
  });

  m.def(
      "decode_integers",
      [](const Tables& tables, Integers choices, Integers lengths, const std::string& kernel,
         Array<const uint8_t> stream, Array<int32_t> values) {
        const auto runs = tables.runs(choices, lengths, values.size());
        nb::gil_scoped_release released;
        decode_integers(view(stream), runs, kernel_named(kernel), values.data());
      },
      in("tables"), in("choices"), in("lengths"), in("kernel"), in("stream"), out("values"));
}

}  // namespace kvc
