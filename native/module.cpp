// The Python bindings. They check every size, then release the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "floats.h"
#include "integers.h"
#include "prediction.h"

namespace nb = nanobind;
using namespace kvc;

namespace {

template <class T, size_t Axes = 1>
using Array = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using Integers = Array<const int64_t>;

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

ByteView view(const Array<const uint8_t>& bytes) { return {bytes.data(), bytes.size()}; }

template <class Words>
Floats describe(const Words& words, unsigned mantissa_bits, size_t symbols, size_t pivots, size_t modes) {
  const size_t heads = words.shape(0), tokens = words.shape(1), width = words.shape(2);
  if ((width > 1 && words.stride(2) != 1) || (tokens > 1 && words.stride(1) != int64_t(width)))
    throw std::invalid_argument("each head must be contiguous");
  if (!words.itemsize() || reinterpret_cast<uintptr_t>(words.data()) % words.itemsize())
    throw std::invalid_argument("the floats must be aligned");
  if (symbols != words.size() || pivots != heads * width || modes != heads * width)
    throw std::invalid_argument("the symbols, pivots and modes must fit the floats' shape");
  void* data = const_cast<void*>(static_cast<const void*>(words.data()));
  return {data, heads, tokens, width, words.stride(0), unsigned(words.itemsize()), mantissa_bits};
}

}  // namespace

NB_MODULE(_native, m) {
  // Outputs are never converted: the result would land in a temporary copy.
  const auto in = [](const char* name) { return nb::arg(name); };
  const auto out = [](const char* name) { return nb::arg(name).noconvert(); };

  nb::exception<DamagedStream>(m, "DamagedStream");
  m.attr("FLOAT_CLASSES") = kFloatClasses;

  m.def("kernels", [] {
    std::vector<std::string> names;
    for (const Kernel* kernel : available_kernels()) names.emplace_back(kernel->name);
    return names;
  });

  nb::class_<Tables>(m, "Tables").def(nb::init<Array<const uint16_t, 2>, Array<const uint8_t>>());

  m.def("encode_symbols", [](const Tables& tables, Integers choices, Integers lengths, const std::string& kernel,
                             Array<const uint8_t> symbols) {
    const auto runs = tables.runs(choices, lengths, symbols.size());
    return bytes_without_gil([&] {
      Bytes stream;
      encode_symbols(symbols.data(), runs, kernel_named(kernel), stream);
      return stream;
    });
  });

  m.def(
      "decode_symbols",
      [](const Tables& tables, Integers choices, Integers lengths, const std::string& kernel,
         Array<const uint8_t> stream, Array<uint8_t> symbols) {
        const auto runs = tables.runs(choices, lengths, symbols.size());
        nb::gil_scoped_release released;
        decode_symbols(view(stream), runs, kernel_named(kernel), symbols.data());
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

  m.def(
      "round_predicted",
      [](Array<float, 2> values, Array<const float> steps, Array<const int64_t, 2> sources,
         Array<const float, 2> weights, Array<int32_t, 2> symbols) {
        const size_t tokens = values.shape(0), links = sources.shape(1);
        if (steps.size() != tokens || sources.shape(0) != tokens || weights.size() != sources.size() ||
            symbols.size() != values.size())
          throw std::invalid_argument("the steps, links and symbols must fit the values' shape");
        for (size_t link = 0; link < sources.size(); ++link)
          if (weights.data()[link] != 0 && size_t(sources.data()[link]) >= link / links)
            throw std::invalid_argument("a token can be predicted only from earlier ones");
        nb::gil_scoped_release released;
        round_predicted(values.data(), tokens, values.shape(1), steps.data(), sources.data(), weights.data(), links,
                        symbols.data());
      },
      out("values"), in("steps"), in("sources"), in("weights"), out("symbols"));

  m.def(
      "split_floats",
      [](nb::ndarray<nb::ro, nb::ndim<3>, nb::device::cpu> words, unsigned mantissa_bits, Array<uint8_t> symbols,
         Array<uint8_t> pivots, Array<uint8_t> modes, Array<uint32_t, 2> counts) {
        const Floats floats = describe(words, mantissa_bits, symbols.size(), pivots.size(), modes.size());
        if (counts.shape(0) != kFloatClasses || counts.shape(1) != kMaxSymbols)
          throw std::invalid_argument("counts must be [FLOAT_CLASSES, 32]");
        return bytes_without_gil(
            [&] { return split_floats(floats, symbols.data(), pivots.data(), modes.data(), counts.data()); });
      },
      in("words"), in("mantissa_bits"), out("symbols"), out("pivots"), out("modes"), out("counts"));

  m.def(
      "join_floats",
      [](Array<const uint8_t> symbols, Array<const uint8_t> pivots, Array<const uint8_t> modes,
         Array<const uint8_t> rest, unsigned mantissa_bits, nb::ndarray<nb::ndim<3>, nb::device::cpu> words) {
        const Floats floats = describe(words, mantissa_bits, symbols.size(), pivots.size(), modes.size());
        nb::gil_scoped_release released;
        join_floats(symbols.data(), pivots.data(), modes.data(), view(rest), floats);
      },
      in("symbols"), in("pivots"), in("modes"), in("rest"), in("mantissa_bits"), out("words"));
}
