# A project that finds an installed libfabric the usual way. scripts/suites/install builds it.
cmake_minimum_required(VERSION 3.13)
project(which_library C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBFABRIC REQUIRED IMPORTED_TARGET libfabric>=2.6)

add_executable(which_library which_library.c)
target_link_libraries(which_library PkgConfig::LIBFABRIC ${CMAKE_DL_LIBS})
