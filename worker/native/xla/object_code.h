// Loads one of the relocatable ELF objects that XLA's CPU compiler produces.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "core/spans.h"

namespace ringfold {

// Its pages are writable until they are relocated, and only then executable. The constructor
// throws std::runtime_error for anything that it does not understand.
class ObjectCode {
 public:
  explicit ObjectCode(std::string_view elf);

  // The address of a function that it defines, or null.
  void* find(const std::string& name) const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* memory) const;
  };

  std::unique_ptr<std::byte, Unmap> image_;
  std::unordered_map<std::string, void*> functions_;
};

}  // namespace ringfold
