cmake_minimum_required(VERSION 3.18)
project(kvcompress LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# No -march flag: the vector kernels name their own target and are chosen at run time.
nanobind_add_module(_native NOMINSIZE module.cpp rans.cpp rans_scalar.cpp rans_avx2.cpp integers.cpp floats.cpp
                    prediction.cpp)
install(TARGETS _native LIBRARY DESTINATION kvcompress/codecs)
