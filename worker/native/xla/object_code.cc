#include "xla/object_code.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <cerrno>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace ringfold {
namespace {

#ifdef __x86_64__
constexpr bool kIsX86 = true;
#else
constexpr bool kIsX86 = false;
#endif
constexpr uint64_t kPageBytes = 4096;

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error("XLA's object code " + problem);
}

std::string_view part_of(std::string_view bytes, uint64_t offset, uint64_t length) {
  require(offset <= bytes.size() && length <= bytes.size() - offset, "is cut short");
  return bytes.substr(offset, length);
}

template <typename Entry>
std::vector<Entry> table_of(std::string_view bytes) {
  std::vector<Entry> entries(bytes.size() / sizeof(Entry));
  std::copy_n(bytes.data(), entries.size() * sizeof(Entry),
              reinterpret_cast<char*>(entries.data()));
  return entries;
}

template <typename Field>
void patch(Span section, uint64_t offset, int64_t value) {
  require(offset < section.size() && sizeof(Field) <= section.size() - offset &&
              std::in_range<Field>(value),
          "has a relocation that is out of range");
  const Field field = value;
  std::memcpy(&section[offset], &field, sizeof field);
}

void relocate(Span section, const Elf64_Rela& relocation, const void* symbol) {
  const int64_t target = reinterpret_cast<int64_t>(symbol) + relocation.r_addend;
  const int64_t here = reinterpret_cast<int64_t>(section.data()) + relocation.r_offset;
  switch (const auto type = ELF64_R_TYPE(relocation.r_info)) {
    case R_X86_64_64:
      return patch<int64_t>(section, relocation.r_offset, target);
    case R_X86_64_PC64:
      return patch<int64_t>(section, relocation.r_offset, target - here);
    case R_X86_64_PC32:
    case R_X86_64_PLT32:
      return patch<int32_t>(section, relocation.r_offset, target - here);
    default:
      require(false, "has a relocation of type " + std::to_string(type));
  }
}

}  // namespace

ObjectCode::ObjectCode(std::string_view elf) {
  const Elf64_Ehdr header = table_of<Elf64_Ehdr>(part_of(elf, 0, sizeof(Elf64_Ehdr))).front();
  require(kIsX86 && elf.starts_with(ELFMAG) && header.e_ident[EI_CLASS] == ELFCLASS64 &&
              header.e_type == ET_REL && header.e_machine == EM_X86_64,
          "is no relocatable ELF object for x86-64");
  const auto sections =
      table_of<Elf64_Shdr>(part_of(elf, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)));
  auto contents = [&](size_t index) {
    require(index < sections.size(), "names a section that it lacks");
    return part_of(elf, sections[index].sh_offset, sections[index].sh_size);
  };

  // Code and constants share one mapping. Unwind tables are left out, since kernels never throw.
  std::vector<std::optional<uint64_t>> starts(sections.size());
  uint64_t bytes = 1;
  for (size_t index = 0; index < sections.size(); ++index) {
    const Elf64_Shdr& section = sections[index];
    if (!(section.sh_flags & SHF_ALLOC) || section.sh_type == SHT_X86_64_UNWIND) continue;
    const uint64_t alignment = std::max<uint64_t>(section.sh_addralign, kCacheLine);
    require(section.sh_type == SHT_PROGBITS && !(section.sh_flags & SHF_WRITE) &&
                kPageBytes % alignment == 0,
            "has a section that is neither code nor constants");
    starts[index] = (bytes + alignment - 1) / alignment * alignment;
    bytes = *starts[index] + contents(index).size();
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  image_ = {static_cast<std::byte*>(memory), Unmap{bytes}};
  std::vector<Span> loaded(sections.size());
  for (size_t index = 0; index < sections.size(); ++index) {
    if (!starts[index]) continue;
    loaded[index] = {image_.get() + *starts[index], contents(index).size()};
    std::memcpy(loaded[index].data(), contents(index).data(), loaded[index].size());
  }

  const auto symbol_table = std::ranges::find(sections, SHT_SYMTAB, &Elf64_Shdr::sh_type);
  require(symbol_table != sections.end(), "has no symbols");
  const std::string names(contents(symbol_table->sh_link));
  std::vector<void*> addresses;
  for (const Elf64_Sym& symbol : table_of<Elf64_Sym>(contents(symbol_table - sections.begin()))) {
    const std::string name = names.c_str() + std::min<size_t>(symbol.st_name, names.size());
    void* address = nullptr;
    if (symbol.st_shndx == SHN_UNDEF && !name.empty()) {
      address = dlsym(RTLD_DEFAULT, name.c_str());  // A function of libm or libc, such as sinf.
      require(address, "calls " + name + ", which this process lacks");
    } else if (symbol.st_shndx < loaded.size() &&
               symbol.st_value < loaded[symbol.st_shndx].size()) {
      address = &loaded[symbol.st_shndx][symbol.st_value];
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) functions_[name] = address;
    }
    addresses.push_back(address);
  }

  for (size_t index = 0; index < sections.size(); ++index) {
    const Elf64_Shdr& section = sections[index];
    require(section.sh_type != SHT_REL, "has relocations without addends");
    if (section.sh_type != SHT_RELA || section.sh_info >= starts.size()) continue;
    if (!starts[section.sh_info]) continue;
    for (const Elf64_Rela& relocation : table_of<Elf64_Rela>(contents(index))) {
      const size_t symbol = ELF64_R_SYM(relocation.r_info);
      require(symbol < addresses.size() && addresses[symbol], "refers to a symbol that it lacks");
      relocate(loaded[section.sh_info], relocation, addresses[symbol]);
    }
  }
  if (mprotect(memory, bytes, PROT_READ | PROT_EXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "mprotect");
  }
}

void* ObjectCode::find(const std::string& name) const {
  const auto found = functions_.find(name);
  return found == functions_.end() ? nullptr : found->second;
}

void ObjectCode::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

}  // namespace ringfold
