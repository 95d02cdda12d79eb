// NumPy arrays and the result pool. This is the one file that uses NumPy's C API.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "core/pool.h"
#include "python/bindings.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

namespace ringfold {
namespace {

// Never destroyed, since results may outlive all else.
Pool* const result_pool = new Pool();

PyArrayObject* as_array(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

// An array's base. It is far cheaper to make than an object of a bound class.
nb::object owner_of(Span block) {
  const auto give_back = [](PyObject* self) {
    result_pool->give_back({static_cast<std::byte*>(PyCapsule_GetPointer(self, nullptr)),
                            reinterpret_cast<size_t>(PyCapsule_GetContext(self))});
  };
  nb::object owner = nb::steal(PyCapsule_New(block.data(), nullptr, give_back));
  if (!owner) {
    result_pool->give_back(block);
    throw nb::python_error();
  }
  PyCapsule_SetContext(owner.ptr(), reinterpret_cast<void*>(block.size()));
  return owner;
}

// Without `data`, NumPy finds the memory itself.
nb::object new_array(const std::vector<intptr_t>& shape, nb::handle dtype, void* data,
                     nb::object base) {
  dtype.inc_ref();  // NumPy takes over this reference, and the base's below.
  nb::object array = nb::steal(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.ptr()), shape.size(), shape.data(),
      nullptr, data, data ? NPY_ARRAY_CARRAY : 0, nullptr));
  if (!array || (data && PyArray_SetBaseObject(as_array(array), base.release().ptr()) < 0)) {
    throw nb::python_error();
  }
  return array;
}

size_t bytes_of(const std::vector<intptr_t>& shape, nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  ptrdiff_t bytes = PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(dtype.ptr()));
  for (intptr_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) throw std::bad_alloc();
  }
  return bytes;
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
  const size_t bytes = bytes_of(shape, dtype);
  if (bytes < Pool::kSmallestBlockBytes) return new_array(shape, dtype, nullptr, {});
  const Span block = result_pool->take(bytes);
  return new_array(shape, dtype, block.data(), owner_of(block));
}

namespace {

// Equal only for lists of the same shapes and dtypes. None unless all are plain arrays of NumPy's
// own numbers. A tree may have thousands of leaves, for which Python's tuples take too long.
nb::object describe_each(const nb::list& leaves) {
  std::vector<intptr_t> numbers;
  for (nb::handle leaf : leaves) {
    if (!PyArray_CheckExact(leaf.ptr())) return nb::none();
    PyArrayObject* array = as_array(leaf);
    if (!PyArray_ISNUMBER(array) || PyArray_ISBYTESWAPPED(array)) return nb::none();
    numbers.insert(numbers.end(), {PyArray_TYPE(array), PyArray_NDIM(array)});
    numbers.insert(numbers.end(), PyArray_DIMS(array), PyArray_DIMS(array) + PyArray_NDIM(array));
  }
  return nb::bytes(numbers.data(), numbers.size() * sizeof(intptr_t));
}

// The shapes and dtypes of a call's results.
struct Results {
  std::vector<std::pair<std::vector<intptr_t>, nb::object>> specs;

  nb::list allocate_each() const {
    nb::list arrays;
    for (const auto& [shape, dtype] : specs) arrays.append(allocate(shape, dtype));
    return arrays;
  }
};

}  // namespace

void bind_arrays(nb::module_& m) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::class_<Pool>(m, "Pool")
      .def("set_limits", &Pool::set_limits)
      .def("release_idle",
           [](Pool& pool, double seconds) { pool.release_idle(from_seconds(seconds)); })
      .def_prop_ro("live_bytes", &Pool::live_bytes)
      .def_prop_ro("idle_bytes", &Pool::idle_bytes);
  m.attr("result_pool") = nb::cast(result_pool, nb::rv_policy::reference);
  m.def("allocate", &allocate);
  m.def("describe_each", &describe_each);
  nb::class_<Results>(m, "Results")
      .def(nb::init<decltype(Results::specs)>())
      .def("allocate", &Results::allocate_each);
  m.def("array_at",
        [](uintptr_t address, const std::vector<intptr_t>& shape, nb::handle dtype, size_t room,
           nb::object owner) -> nb::object {
          if (!address || bytes_of(shape, dtype) > room) return nb::none();
          return new_array(shape, dtype, reinterpret_cast<void*>(address), std::move(owner));
        });
}

}  // namespace ringfold
