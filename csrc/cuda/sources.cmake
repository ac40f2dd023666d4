# Both the CUDA module and its emulated twin are built from these.
file(GLOB cuda_kernels CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cu")
list(REMOVE_ITEM cuda_kernels "${CMAKE_CURRENT_LIST_DIR}/device.cu")
file(GLOB cuda_host CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/*.cpp")
