# Programs that exercise one instruction set's build without Python, and so can run in an emulator.
foreach(isa IN LISTS HMOPS_ISAS)
  add_executable(check_vectors_${isa} check_vectors.cpp)
  add_executable(kernel_server_${isa} kernel_server.cpp ${kernel_sources})
  target_compile_options(check_vectors_${isa} PRIVATE ${flags_${isa}})
  target_compile_options(kernel_server_${isa} PRIVATE ${flags_${isa}})
endforeach()
