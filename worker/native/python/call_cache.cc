#include "python/call_cache.h"

namespace ringfold {
namespace {

std::span<PyObject* const> items_of(const nb::tuple& tuple) {
  return {&PyTuple_GET_ITEM(tuple.ptr(), 0), tuple.size()};
}

std::optional<size_t> hash_of(const nb::tuple& fields, const Description& value) {
  size_t hash = 0;
  auto mix = [&](size_t part) {
    hash = (hash ^ part) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  };
  auto mix_object = [&](PyObject* object) {
    const Py_hash_t part = PyObject_Hash(object);
    mix(part);
    return part != -1;
  };
  if (!std::ranges::all_of(items_of(fields), mix_object) || !mix_object(value.object.ptr())) {
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw nb::python_error();
    PyErr_Clear();
    return std::nullopt;
  }
  std::ranges::for_each(value.shape, mix);
  return hash;
}

bool is_same(PyObject* a, PyObject* b) {
  return a == b || (Py_TYPE(a) == Py_TYPE(b) && nb::handle(a).equal(nb::handle(b)));
}

}  // namespace

nb::object CallCache::find(const nb::tuple& fields, nb::handle value) {
  const Description description = describe(value);
  const std::optional<size_t> hash = hash_of(fields, description);
  const auto found = hash ? by_hash_.find(*hash) : by_hash_.end();
  if (found == by_hash_.end()) return nb::none();
  entries_.splice(entries_.begin(), entries_, found->second);
  // Comparing may run Python code, and so let another thread drop the entry.
  const std::shared_ptr<Entry> entry = entries_.front();
  const bool matches = std::ranges::equal(entry->shape, description.shape) &&
                       std::ranges::equal(items_of(entry->fields), items_of(fields), is_same) &&
                       is_same(entry->description.ptr(), description.object.ptr());
  return matches ? entry->prepared : nb::none();
}

void CallCache::add(const nb::tuple& fields, nb::handle value, nb::object prepared) {
  const Description description = describe(value);
  const std::optional<size_t> hash = hash_of(fields, description);
  if (!hash) return;
  Entries dropped;  // Freeing it may run Python code too, so that comes last.
  const auto clash = by_hash_.find(*hash);
  if (clash != by_hash_.end() || entries_.size() >= capacity_) {
    dropped.splice(dropped.end(), entries_,
                   clash != by_hash_.end() ? clash->second : std::prev(entries_.end()));
    by_hash_.erase(dropped.front()->hash);
  }
  entries_.push_front(
      std::make_shared<Entry>(Entry{*hash,
                                    fields,
                                    nb::borrow(description.object),
                                    {description.shape.begin(), description.shape.end()},
                                    std::move(prepared)}));
  by_hash_[*hash] = entries_.begin();
}

}  // namespace ringfold
