// The two kinds of kernel: XLA's machine code called directly, and an ordinary execution.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/folder.h"
#include "python/bindings.h"
#include "xla/direct_kernel.h"

namespace ringfold {
namespace {

// Calls execute(target, sources, contributors) with views of the operands. That takes the GIL and
// enters XLA's runtime, so it asks for a whole slice at a time.
class ExecutedKernel final : public Kernel {
 public:
  ExecutedKernel(Shape shape, nb::callable execute)
      : Kernel(std::move(shape), /*least_tiles=*/UINT32_MAX), execute_(std::move(execute)) {}

  void run(std::byte* target, Sources sources, uint64_t tiles,
           int32_t contributors) const override {
    nb::gil_scoped_acquire gil;
    auto view = [&](const std::byte* data, const Format& format, int access) {
      auto* chars = reinterpret_cast<char*>(const_cast<std::byte*>(data));
      const uint64_t bytes = format.bytes(tiles * shape.tile_elements);
      return nb::steal(PyMemoryView_FromMemory(chars, bytes, access));
    };
    nb::list views;
    for (size_t i = 0; i < shape.sources.size(); ++i) {
      views.append(view(sources[i], shape.sources[i], PyBUF_READ));
    }
    execute_(view(target, shape.target, PyBUF_WRITE), views, contributors);
  }

 private:
  nb::callable execute_;
};

// Runs a kernel on arrays just as the pump would, so that it can be checked.
void apply(const Kernel& kernel, nb::handle target, const nb::list& sources, uint64_t elements,
           int32_t contributors) {
  const Kernel::Shape& shape = kernel.shape;
  if (sources.size() != shape.sources.size() || !is_writable(target)) {
    throw nb::value_error("the arrays do not fit the kernel");
  }
  std::array<Spans, 3> spans;
  std::array<SpanCursor, 3> cursors;
  for (size_t i = 0; i <= sources.size(); ++i) {
    spans[i] = {memory_of(i ? nb::object(sources[i - 1]) : target)};
    if (spans[i].front().size() != (i ? shape.sources[i - 1] : shape.target).bytes(elements)) {
      throw nb::value_error("an array has another length than the kernel is to work on");
    }
    cursors[i] = SpanCursor(spans[i]);
  }
  Folder().fold(kernel, std::span(cursors).subspan(1, sources.size()), std::span(cursors).first(1),
                elements, contributors);
}

}  // namespace

void bind_kernels(nb::module_& m) {
  nb::class_<Format>(m, "Format").def(nb::init<uint32_t, uint32_t>());
  nb::class_<Kernel::Shape>(m, "KernelShape")
      .def(nb::init<std::vector<Format>, Format, uint32_t>());
  nb::class_<Kernel>(m, "Kernel").def("apply", &apply);
  nb::class_<ExecutedKernel, Kernel>(m, "ExecutedKernel")
      .def(nb::init<Kernel::Shape, nb::callable>());

  using Buffer = DirectKernel::Buffer;
  nb::enum_<Buffer>(m, "Buffer")
      .value("TARGET", Buffer::kTarget)
      .value("SCALARS", Buffer::kScalars)
      .value("FIRST_SOURCE", Buffer::kFirstSource)
      .value("SECOND_SOURCE", Buffer::kSecondSource)
      .value("TEMPORARIES", Buffer::kTemporaries)
      .value("CONSTANTS", Buffer::kConstants);
  nb::class_<DirectKernel::Argument>(m, "Argument").def(nb::init<Buffer, uint64_t, uint64_t>());
  nb::class_<DirectKernel::Launch>(m, "Launch")
      .def(nb::init<std::string, std::vector<DirectKernel::Argument>>());
  nb::class_<DirectKernel, Kernel>(m, "DirectKernel")
      .def("__init__", [](DirectKernel* self, Kernel::Shape shape,
                          const std::vector<nb::bytes>& objects,
                          const std::vector<DirectKernel::Launch>& launches,
                          const nb::bytes& constants, uint64_t temporary_bytes) {
        std::vector<std::string_view> views;
        for (const nb::bytes& object : objects) views.push_back(view_of(object));
        new (self)
            DirectKernel(std::move(shape), views, launches, view_of(constants), temporary_bytes);
      });
}

}  // namespace ringfold
