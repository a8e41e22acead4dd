# Built from source, so that it gets the same sanitizer and target as the code under test.
set(GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's source, from Debian's googletest")
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
add_subdirectory(${GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL)

add_executable(native_tests
  allocations.cpp
  bulk_test.cpp
  call_recorder_test.cpp
  channel_test.cpp
  codec_test.cpp
  communicator_test.cpp
  connector_test.cpp
  failover_test.cpp
  gpu_test.cpp
  link_contract_test.cpp
  probe_test.cpp
  rate_estimator_test.cpp
  schedule_test.cpp
  tcp_link_test.cpp
  verbs_model_test.cpp)
target_link_libraries(native_tests PRIVATE allrail_core cuda_emulator gtest_main)

add_executable(reduce_server reduce_server.cpp)
target_link_libraries(reduce_server PRIVATE allrail_core)

add_executable(verbs_cost EXCLUDE_FROM_ALL ../../benchmarks/verbs_cost.cpp)
target_link_libraries(verbs_cost PRIVATE allrail_core)
