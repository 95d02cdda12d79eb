#include "python/call_cache.h"

#include <ranges>

namespace ringfold {
namespace {

constexpr int kRecentEntries = 2;
constexpr size_t kMostWithOneHash = 16;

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
  if (!hash) return nb::none();
  // Comparing may run Python code, and so let another thread change the table.
  for (size_t tried = 0; tried < by_hash_.count(*hash); ++tried) {
    const Entries::iterator found = std::next(by_hash_.equal_range(*hash).first, tried)->second;
    entries_.splice(entries_.begin(), entries_, found);
    const std::shared_ptr<Entry> entry = entries_.front();
    if (std::ranges::equal(entry->shape, description.shape) &&
        has_same_items(entry->fields, fields, is_same) &&
        is_same(entry->description.ptr(), description.object.ptr())) {
      return entry->prepared;
    }
  }
  return nb::none();
}

void CallCache::add(const nb::tuple& fields, nb::handle value, nb::object prepared) {
  const Description description = describe(value);
  const std::optional<size_t> hash = hash_of(fields, description);
  if (!hash) return;
  Entries dropped;  // Freeing it may run Python code too, so that comes last.
  const bool is_crowded = by_hash_.count(*hash) >= kMostWithOneHash;
  if (is_crowded || entries_.size() >= capacity_) {
    const auto oldest = std::ranges::find_if(
        entries_ | std::views::reverse,
        [&](const auto& entry) { return !is_crowded || entry->hash == *hash; });
    dropped.splice(dropped.end(), entries_, std::prev(oldest.base()));
    const auto [first, last] = by_hash_.equal_range(dropped.front()->hash);
    by_hash_.erase(std::find_if(first, last,
                                [&](const auto& each) { return each.second == dropped.begin(); }));
  }
  entries_.push_front(
      std::make_shared<Entry>(Entry{*hash,
                                    fields,
                                    nb::borrow(description.object),
                                    {description.shape.begin(), description.shape.end()},
                                    std::move(prepared)}));
  by_hash_.emplace(*hash, entries_.begin());
}

}  // namespace ringfold
