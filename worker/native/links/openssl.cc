#include "links/openssl.h"

#include <dlfcn.h>

#include <stdexcept>

namespace ringfold::openssl {
namespace {

void* loaded(void* address) {
  if (!address) throw std::runtime_error(dlerror());
  return address;
}

Library load() {
  // The handle also finds the functions of libcrypto, on which libssl depends.
  void* handle = loaded(dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL));
  Library found;
#define RINGFOLD_LOAD(name, type) \
  found.name = reinterpret_cast<decltype(found.name)>(loaded(dlsym(handle, #name)));
  RINGFOLD_OPENSSL_FUNCTIONS(RINGFOLD_LOAD)
#undef RINGFOLD_LOAD
  return found;
}

}  // namespace

const Library& library() {
  static const Library instance = load();
  return instance;
}

}  // namespace ringfold::openssl
