cmake_minimum_required(VERSION 3.20)
project(ringfold LANGUAGES CXX)

set(RINGFOLD_SANITIZE "" CACHE STRING "The sanitizers to build with, as -fsanitize takes them")

# Only the abi3 wheel asks for the stable ABI. Without that component, nanobind ignores STABLE_ABI.
find_package(Python 3.11 REQUIRED
             COMPONENTS Interpreter Development.Module NumPy ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# core/ knows neither Python nor XLA. links/ and xla/ implement its interfaces, and python/ binds all.
file(GLOB SOURCES CONFIGURE_DEPENDS core/*.cc links/*.cc xla/*.cc python/*.cc)
nanobind_add_module(extension NOMINSIZE STABLE_ABI NB_DOMAIN ringfold ${SOURCES})
target_compile_features(extension PRIVATE cxx_std_20)
# The arithmetic is XLA's, so vectorising only merges scalar fields, which stalls their next load.
target_compile_options(extension PRIVATE -Wall -Wextra -fno-tree-slp-vectorize)
target_include_directories(extension PRIVATE .)
target_include_directories(extension SYSTEM PRIVATE "${JAXLIB_DIR}/include" ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(extension PRIVATE OpenSSL::SSL ${CMAKE_DL_LIBS})

if(RINGFOLD_SANITIZE)
  set(SANITIZERS -fsanitize=${RINGFOLD_SANITIZE} -fno-sanitize-recover=all)
  target_compile_options(extension PRIVATE ${SANITIZERS} -g -fno-omit-frame-pointer)
  target_link_options(extension PRIVATE ${SANITIZERS})
else()
  # Inlining across files takes about a tenth off a small call.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT HAS_IPO)
  set_property(TARGET extension PROPERTY INTERPROCEDURAL_OPTIMIZATION ${HAS_IPO})
endif()

install(TARGETS extension LIBRARY DESTINATION ringfold/_native)
