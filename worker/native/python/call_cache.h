// A group's prepared calls, of which it keeps those that were used last. The GIL guards it.
//
// It is native because a look-up through Python's tuples would take as long as a small call does.
#pragma once

#include <list>
#include <unordered_map>

#include "python/bindings.h"

namespace ringfold {

// A key has two parts: a tuple of the request's fields, and the value, which is either a NumPy
// array or anything hashable that stands for one's shapes. Of an array only the shape and the dtype
// count. Fields of different types differ, or root=1.0 would find the entry for root=1 and skip
// validation. A key that cannot be hashed is never found and never kept.
class CallCache {
 public:
  explicit CallCache(size_t capacity) : capacity_(capacity) {}

  // None if there is none.
  nb::object find(const nb::tuple& fields, nb::handle value);
  void add(const nb::tuple& fields, nb::handle value, nb::object prepared);
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    size_t hash;
    nb::tuple fields;
    nb::object description;  // An array's dtype, or else the value itself.
    std::vector<intptr_t> shape;
    nb::object prepared;
  };
  using Entries = std::list<std::shared_ptr<Entry>>;

  const size_t capacity_;
  Entries entries_;  // The most recently used comes first.
  // Trees that differ only in their containers have one hash.
  std::unordered_multimap<size_t, Entries::iterator> by_hash_;
};

}  // namespace ringfold
