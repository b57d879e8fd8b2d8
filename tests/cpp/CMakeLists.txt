include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.17.0 GIT_SHALLOW ON
                     FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)
include(GoogleTest)

add_executable(epifuse_tests api_test.cpp formulas_test.cpp numbers_test.cpp plans_test.cpp repeats_test.cpp)
target_link_libraries(epifuse_tests PRIVATE epifuse epifuse_codegen epifuse_internal GTest::gtest_main)
gtest_discover_tests(epifuse_tests)
