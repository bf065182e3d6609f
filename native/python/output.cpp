// Builds one large `bytes` object in place, with the GIL released, and in huge pages where the system has them.
#include <algorithm>
#include <utility>

#include "bindings.h"
#include "bytes.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace kvc {

namespace {

// For one thread at a time.
class Output {
 public:
  // Pages that are never written cost nothing, so `expected` may be generous.
  explicit Output(size_t expected) : bytes_(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(std::max<size_t>(expected, 2)))) {
    if (!bytes_) throw nb::python_error();
    advise();
  }
  Output(const Output&) = delete;
  ~Output() { Py_XDECREF(bytes_); }

  size_t write(nb::handle piece) {
    Py_buffer view;
    if (PyObject_GetBuffer(piece.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
    const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&view, PyBuffer_Release);
    const size_t size = size_t(view.len);
    if (used_ + size > capacity()) resize(2 * (used_ + size));
    char* target = PyBytes_AS_STRING(bytes_) + used_;
    used_ += size;
    if (size < kWorthReleasing) {
      std::memcpy(target, view.buf, size);
    } else {
      nb::gil_scoped_release released;
      std::memcpy(target, view.buf, size);
    }
    return size;
  }

  nb::bytes finish() {
    resize(used_);
    return nb::steal<nb::bytes>(std::exchange(bytes_, nullptr));
  }

 private:
  static constexpr size_t kWorthReleasing = 1 << 14, kHugePage = 1 << 21;

  size_t capacity() const {
    require(bytes_, "the output is finished");
    return size_t(PyBytes_GET_SIZE(bytes_));
  }

  void resize(size_t size) {
    if (size != capacity() && _PyBytes_Resize(&bytes_, Py_ssize_t(size))) throw nb::python_error();
  }

  void advise() {
#ifdef MADV_HUGEPAGE
    // From the page's start, since a mapping that is advised only in part is split, and then resized by copying.
    const uintptr_t start = reinterpret_cast<uintptr_t>(bytes_) / 4096 * 4096;
    const uintptr_t end = reinterpret_cast<uintptr_t>(PyBytes_AS_STRING(bytes_)) + capacity();
    if (capacity() >= 2 * kHugePage) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
  }

  PyObject* bytes_;
  size_t used_ = 0;
};

}  // namespace

void bind_output(nb::module_& m) {
  nb::class_<Output>(m, "Output").def(nb::init<size_t>()).def("write", &Output::write).def("finish", &Output::finish);
}

}  // namespace kvc
