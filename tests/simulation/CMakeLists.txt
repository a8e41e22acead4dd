# Links the extension's own optimized core. Sanitizers cannot follow its fibers. See main.cpp.
add_executable(simulation
  chaos.cpp
  cluster.cpp
  control_network.cpp
  data_network.cpp
  main.cpp
  scenarios.cpp
  scheduler.cpp)
target_link_libraries(simulation PRIVATE allrail_core)
