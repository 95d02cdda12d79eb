// NumPy arrays and the result pool. This is the one file that uses NumPy's C API.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "core/pool.h"
#include "python/bindings.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

namespace ringfold {
namespace {

std::shared_ptr<Pool> result_pool;

PyArrayObject* as_array(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

int get_block_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Span memory = nb::inst_ptr<Pool::Block>(self)->memory();
  return PyBuffer_FillInfo(view, self, memory.data(), memory.size(), /*readonly=*/0, flags);
}

}  // namespace

Description describe(nb::handle value) {
  if (!PyArray_CheckExact(value.ptr())) return {value, {}};
  PyArrayObject* array = as_array(value);
  return {reinterpret_cast<PyObject*>(PyArray_DESCR(array)),
          {PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array))}};
}

bool is_plain_and_contiguous(nb::handle value) {
  return PyArray_CheckExact(value.ptr()) && PyArray_IS_C_CONTIGUOUS(as_array(value));
}

bool is_writable(nb::handle array) {
  return PyArray_Check(array.ptr()) && PyArray_ISWRITEABLE(as_array(array));
}

Span memory_of(nb::handle array) {
  if (array.is_none()) return {};
  if (!PyArray_Check(array.ptr()) || !PyArray_IS_C_CONTIGUOUS(as_array(array)))
    throw nb::value_error("the pump takes only contiguous NumPy arrays");
  size_t bytes = PyArray_ITEMSIZE(as_array(array));
  for (int axis = 0; axis < PyArray_NDIM(as_array(array)); ++axis) {
    bytes *= PyArray_DIM(as_array(array), axis);
  }
  return {static_cast<std::byte*>(PyArray_DATA(as_array(array))), bytes};
}

Spans memory_of_each(nb::handle arrays) {
  Spans spans;
  spans.reserve(nb::len(arrays));
  for (nb::handle array : nb::cast<nb::list>(arrays)) spans.push_back(memory_of(array));
  return spans;
}

nb::object allocate(const std::vector<intptr_t>& shape, nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  auto* descriptor = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  ptrdiff_t bytes = PyDataType_ELSIZE(descriptor);
  for (intptr_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) throw std::bad_alloc();
  }
  nb::object block;
  void* data = nullptr;
  if (result_pool && static_cast<size_t>(bytes) >= Pool::kSmallestBlockBytes) {
    block = nb::cast(result_pool->take(bytes));
    data = nb::inst_ptr<Pool::Block>(block)->memory().data();
  }
  dtype.inc_ref();  // NumPy takes over this reference, and the block's below.
  nb::object array =
      nb::steal(PyArray_NewFromDescr(&PyArray_Type, descriptor, shape.size(), shape.data(), nullptr,
                                     data, data ? NPY_ARRAY_CARRAY : 0, nullptr));
  if (!array || (data && PyArray_SetBaseObject(as_array(array), block.release().ptr()) < 0)) {
    throw nb::python_error();
  }
  return array;
}

void bind_arrays(nb::module_& m) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  static PyType_Slot block_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_block_buffer)},
                                      {0, nullptr}};
  nb::class_<Pool::Block>(m, "Block", nb::type_slots(block_slots));
  nb::class_<Pool>(m, "Pool")
      .def(nb::new_(
          [](size_t limit, size_t on_miss) { return std::make_shared<Pool>(limit, on_miss); }))
      .def("take",
           [](Pool& pool, size_t bytes) {
             return pool.take(std::max(bytes, Pool::kSmallestBlockBytes));
           })
      .def("set_limits", &Pool::set_limits)
      .def("release_idle",
           [](Pool& pool, double seconds) { pool.release_idle(from_seconds(seconds)); })
      .def("serve_results", [](Pool& pool) { result_pool = pool.shared_from_this(); })
      .def_prop_ro("live_bytes", &Pool::live_bytes)
      .def_prop_ro("idle_bytes", &Pool::idle_bytes);
  m.def("allocate", &allocate);
}

}  // namespace ringfold
