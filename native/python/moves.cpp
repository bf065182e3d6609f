// Copies between layouts.
#include "moves.h"

#include "bindings.h"

namespace kvc {

namespace {

template <size_t Axes>
using Source = nb::ndarray<nb::ro, nb::ndim<Axes>, nb::device::cpu>;
template <size_t Axes>
using Target = nb::ndarray<nb::ndim<Axes>, nb::device::cpu>;

// Of the last three axes.
template <class Words>
View view_of(const Words& words, int64_t block = 0) {
  const size_t size = words.itemsize(), first = words.ndim() - 3;
  require(size && reinterpret_cast<uintptr_t>(words.data()) % size == 0, "the floats must be aligned");
  require(!first || size_t(block) < words.shape(0), "a block does not exist");
  View view{const_cast<char*>(static_cast<const char*>(words.data())) + block * words.stride(0) * int64_t(size), unsigned(size)};
  for (size_t axis = 0; axis < 3; ++axis) {
    view.shape[axis] = ptrdiff_t(words.shape(first + axis));
    view.stride[axis] = words.stride(first + axis);
  }
  return view;
}

}  // namespace

void bind_moves(nb::module_& m) {
  m.def(
      "copy_values",
      [](const std::string& kernel, Source<3> source, Target<3> target) {
        nb::gil_scoped_release released;
        copy_values(kernel_named(kernel), view_of(source), view_of(target));
      },
      in("kernel"), in("source"), out("target"));

  m.def(
      "copy_blocks",
      [](const std::string& kernel, Source<4> source, Integers source_blocks, Target<4> target, Integers target_blocks) {
        require(source_blocks.size() == target_blocks.size(), "each block needs a source and a target");
        nb::gil_scoped_release released;
        const Kernel& chosen = kernel_named(kernel);
        for (size_t i = 0; i < source_blocks.size(); ++i) {
          if (i + 1 < source_blocks.size()) {
            prefetch(view_of(source, source_blocks(i + 1)));
            prefetch(view_of(target, target_blocks(i + 1)));
          }
          copy_values(chosen, view_of(source, source_blocks(i)), view_of(target, target_blocks(i)));
        }
      },
      in("kernel"), in("source"), in("source_blocks"), out("target"), in("target_blocks"));

  m.def(
      "rotate_values",
      [](const std::string& kernel, Source<3> source, Target<3> target, Array<const float, 2> cos,
         Array<const float, 2> sin, size_t offset, bool interleaved, bool backwards) {
        require(cos.shape(0) == source.shape(1) && sin.size() == cos.size(), "each token needs its cosines and sines");
        nb::gil_scoped_release released;
        rotate_values(kernel_named(kernel), view_of(source), view_of(target),
                      {cos.data(), sin.data(), cos.shape(1), offset, interleaved, backwards});
      },
      in("kernel"), in("source"), out("target"), in("cos"), in("sin"), in("offset"), in("interleaved"), in("backwards"));
}

}  // namespace kvc
