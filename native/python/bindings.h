// What the Python bindings share. They check every size, then release the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bytes.h"
#include "kernel.h"

namespace nb = nanobind;

namespace kvc {

template <class T, size_t Axes = 1>
using Array = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using Integers = Array<const int64_t>;

inline ByteView view(const Array<const uint8_t>& bytes) { return {bytes.data(), bytes.size()}; }

inline auto in(const char* name) { return nb::arg(name); }
// Outputs are never converted: the result would land in a temporary copy.
inline auto out(const char* name) { return nb::arg(name).noconvert(); }

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void bind_coding(nb::module_& m);
void bind_exact(nb::module_& m);
void bind_moves(nb::module_& m);
void bind_output(nb::module_& m);
void bind_transform(nb::module_& m);

}  // namespace kvc
