#include "python/call_cache.h"

namespace ringfold {
namespace {

constexpr int kRecentEntries = 2;

// The stable ABI hides a tuple's layout, so only a build for one Python can read it without a call.
PyObject* item_of(const nb::tuple& tuple, size_t index) {
#ifdef Py_LIMITED_API
  return PyTuple_GetItem(tuple.ptr(), index);
#else
  return PyTuple_GET_ITEM(tuple.ptr(), index);
#endif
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
  bool is_hashable = true;
  for (size_t i = 0, size = fields.size(); is_hashable && i < size; ++i) {
    is_hashable = mix_object(item_of(fields, i));
  }
  if (!is_hashable || !mix_object(value.object.ptr())) {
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

template <typename Same>
bool has_same_items(const nb::tuple& a, const nb::tuple& b, Same is_same) {
  const size_t size = a.size();
  if (size != b.size()) return false;
  for (size_t i = 0; i < size; ++i) {
    if (!is_same(item_of(a, i), item_of(b, i))) return false;
  }
  return true;
}

}  // namespace

nb::object CallCache::find(const nb::tuple& fields, nb::handle value) {
  const Description description = describe(value);
  // A loop mostly passes the very objects that it passed a moment ago, which need no hashing.
  auto recent = entries_.begin();
  for (int tried = 0; tried < kRecentEntries && recent != entries_.end(); ++tried, ++recent) {
    const Entry& entry = **recent;
    if (entry.description.is(description.object) &&
        std::ranges::equal(entry.shape, description.shape) &&
        has_same_items(entry.fields, fields, std::equal_to<>())) {
      entries_.splice(entries_.begin(), entries_, recent);
      return entry.prepared;
    }
  }
  const std::optional<size_t> hash = hash_of(fields, description);
  const auto found = hash ? by_hash_.find(*hash) : by_hash_.end();
  if (found == by_hash_.end()) return nb::none();
  entries_.splice(entries_.begin(), entries_, found->second);
  // Comparing may run Python code, and so let another thread drop the entry.
  const std::shared_ptr<Entry> entry = entries_.front();
  const bool matches = std::ranges::equal(entry->shape, description.shape) &&
                       has_same_items(entry->fields, fields, is_same) &&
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
