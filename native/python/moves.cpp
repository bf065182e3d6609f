// Copies between layouts.
#include "moves.h"

#include "bindings.h"
#include "streaming.h"

namespace kvc {

namespace {

template <size_t Axes>
using Source = nb::ndarray<nb::ro, nb::ndim<Axes>, nb::device::cpu>;
template <size_t Axes>
using Target = nb::ndarray<nb::ndim<Axes>, nb::device::cpu>;

// Of the last three axes.
template <class Words>
View view_of(const Words& words) {
  const size_t size = words.itemsize(), first = words.ndim() - 3;
  require(size && reinterpret_cast<uintptr_t>(words.data()) % size == 0, "the floats must be aligned");
  View view{const_cast<void*>(static_cast<const void*>(words.data())), unsigned(size)};
  for (size_t axis = 0; axis < 3; ++axis) {
    view.shape[axis] = ptrdiff_t(words.shape(first + axis));
    view.stride[axis] = words.stride(first + axis);
  }
  return view;
}

// Some tokens of a view that has been moved on by `skipped` floats.
View tokens_of(View view, int64_t first, int64_t count, int64_t skipped = 0) {
  require(first >= 0 && count >= 0 && count <= view.shape[1] - first, "some tokens do not exist");
  view.data = static_cast<char*>(view.data) + (skipped + first * view.stride[1]) * int64_t(view.bytes_each);
  view.shape[1] = count;
  return view;
}

// From token `first` on, each `count` tokens of `values` go with one of the blocks, from its offset on.
// A layer's tensors take turns, since they often lie side by side in a block.
template <bool ToPages, class Pages, class Values>
void copy_blocks(const std::string& kernel, const std::vector<Pages>& pages, Integers blocks, Integers offsets, int64_t count,
                 const std::vector<Values>& values, int64_t first) {
  require(pages.size() == values.size() && blocks.size() == offsets.size(), "each tensor needs its pages, and each block its offset");
  nb::gil_scoped_release released;
  const Kernel& chosen = kernel_named(kernel);
  for (size_t i = 0; i < blocks.size(); ++i, first += count) {
    for (size_t tensor = 0; tensor < pages.size(); ++tensor) {
      require(size_t(blocks(i)) < pages[tensor].shape(0), "a block does not exist");
      const View theirs = tokens_of(view_of(pages[tensor]), offsets(i), count, blocks(i) * pages[tensor].stride(0));
      const View ours = tokens_of(view_of(values[tensor]), first, count);
      stream_values(chosen, ToPages ? ours : theirs, ToPages ? theirs : ours);
    }
  }
  finish_streaming();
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

  m.def("read_blocks", copy_blocks<false, Source<4>, Target<3>>, in("kernel"), in("pages"), in("blocks"), in("offsets"),
        in("count"), out("values"), in("first"));
  m.def("write_blocks", copy_blocks<true, Target<4>, Source<3>>, in("kernel"), out("pages"), in("blocks"), in("offsets"),
        in("count"), in("values"), in("first"));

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
