cmake_minimum_required(VERSION 3.20)
project(ringfold LANGUAGES CXX)

option(RINGFOLD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(_native NOMINSIZE NB_DOMAIN ringfold
  fold_ffi.cc jit_ffi.cc module.cc pool.cc program.cc pump.cc pump_steps.cc
  shared_link.cc slot_writer.cc splicer.cc tcp_link.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")

if(RINGFOLD_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${SANITIZERS} -g -fno-omit-frame-pointer)
  target_link_options(_native PRIVATE ${SANITIZERS})
endif()

install(TARGETS _native LIBRARY DESTINATION ringfold)
