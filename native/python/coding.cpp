// The entropy coder and float splitting.
#include "bindings.h"
#include "floats.h"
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

ByteView view(const Array<const uint8_t>& bytes) { return {bytes.data(), bytes.size()}; }

template <class Words>
std::vector<Floats> describe(const std::vector<Words>& tensors, const std::vector<unsigned>& mantissa_bits, size_t symbols,
                             size_t pivots, size_t modes) {
  require(tensors.size() == mantissa_bits.size(), "each tensor needs its mantissa's bits");
  std::vector<Floats> found;
  size_t values = 0, channels = 0;
  for (const Words& words : tensors) {
    const size_t heads = words.shape(0), tokens = words.shape(1), width = words.shape(2);
    require((width <= 1 || words.stride(2) == 1) && (tokens <= 1 || words.stride(1) == int64_t(width)),
            "each head must be contiguous");
    require(words.itemsize() && reinterpret_cast<uintptr_t>(words.data()) % words.itemsize() == 0, "the floats must be aligned");
    void* data = const_cast<void*>(static_cast<const void*>(words.data()));
    found.push_back({data, heads, tokens, width, words.stride(0), unsigned(words.itemsize()), mantissa_bits[found.size()]});
    values += words.size();
    channels += heads * width;
  }
  require(symbols == values && pivots == channels && modes == channels, "the symbols, pivots and modes must fit the floats");
  return found;
}

}  // namespace

void bind_coding(nb::module_& m) {
  m.attr("FLOAT_CLASSES") = kFloatClasses;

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

  m.def(
      "split_floats",
      [](const std::string& kernel, const std::vector<nb::ndarray<nb::ro, nb::ndim<3>, nb::device::cpu>>& tensors,
         const std::vector<unsigned>& mantissa_bits, Array<uint8_t> symbols, Array<uint8_t> pivots, Array<uint8_t> modes,
         Array<uint32_t, 2> counts) {
        const auto floats = describe(tensors, mantissa_bits, symbols.size(), pivots.size(), modes.size());
        require(counts.shape(0) == kFloatClasses && counts.shape(1) == kMaxSymbols, "counts must be [FLOAT_CLASSES, 32]");
        auto rest = scratch<uint8_t>(most_rest_bytes(floats));
        size_t size;
        {
          nb::gil_scoped_release released;
          size = split_floats(kernel_named(kernel), floats, {symbols.data(), pivots.data(), modes.data()}, counts.data(), rest.get());
        }
        const nb::capsule owner(rest.get(), [](void* data) noexcept { delete[] static_cast<uint8_t*>(data); });
        return nb::ndarray<nb::numpy, uint8_t>(rest.release(), {size}, owner);
      },
      in("kernel"), in("tensors"), in("mantissa_bits"), out("symbols"), out("pivots"), out("modes"), out("counts"));

  m.def(
      "join_floats",
      [](const std::string& kernel, Array<const uint8_t> symbols, Array<const uint8_t> pivots, Array<const uint8_t> modes,
         Array<const uint8_t> rest, const std::vector<unsigned>& mantissa_bits,
         const std::vector<nb::ndarray<nb::ndim<3>, nb::device::cpu>>& tensors) {
        const auto floats = describe(tensors, mantissa_bits, symbols.size(), pivots.size(), modes.size());
        nb::gil_scoped_release released;
        join_floats(kernel_named(kernel), {symbols.data(), pivots.data(), modes.data()}, view(rest), floats);
      },
      in("kernel"), in("symbols"), in("pivots"), in("modes"), in("rest"), in("mantissa_bits"), out("tensors"));
}

}  // namespace kvc
