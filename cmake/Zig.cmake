# A toolchain file: PyPI's ziglang builds for the system that EPIFUSE_TARGET names, such as x86_64-windows-gnu or
# aarch64-linux-gnu.2.28. It links its own C++ library in, so the result needs only that system's C library.
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "$ENV{EPIFUSE_TARGET}")
if("$ENV{EPIFUSE_TARGET}" MATCHES windows)
  set(CMAKE_SYSTEM_NAME Windows)
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()

find_program(zig python-zig REQUIRED)
set(CMAKE_C_COMPILER "${zig}" cc -target $ENV{EPIFUSE_TARGET})
set(CMAKE_CXX_COMPILER "${zig}" c++ -target $ENV{EPIFUSE_TARGET})
set(CMAKE_CXX_FLAGS_INIT "-g0 -Wno-nullability-completeness")
set(CMAKE_MODULE_LINKER_FLAGS_INIT -s)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_AR "${zig}")
set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_FILE}")
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")
