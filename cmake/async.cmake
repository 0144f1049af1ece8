# headrace_add_async_executable(NAME [GPU] SOURCES ... [LINKS ...]) makes a program that uses headrace/async.h.
# Its tasks run on the CPU, or with GPU on Hopper. nvcc has no coroutines, so clang then compiles the sources as
# CUDA, with the target's include folders and definitions, and the project's own compiler links them.
function(headrace_add_async_executable name)
  cmake_parse_arguments(ARG "GPU" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name})
  target_link_libraries(${name} PRIVATE headrace::internal ${ARG_LINKS})
  target_compile_features(${name} PRIVATE cxx_std_20)
  if(NOT ARG_GPU)
    target_sources(${name} PRIVATE ${ARG_SOURCES})
    return()
  endif()

  find_package(CUDAToolkit REQUIRED)
  find_program(HEADRACE_CLANG clang++-22 DOC "clang++ 22 or later, for coroutines in device code" REQUIRED)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
  set(folders "$<FILTER:$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include$>")
  set(definitions "$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>")
  foreach(source ${ARG_SOURCES})
    string(MAKE_C_IDENTIFIER "${name} ${source}" stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
    cmake_path(ABSOLUTE_PATH source)
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM COMMAND_EXPAND_LISTS
      COMMAND ${HEADRACE_CLANG} -xcuda -std=c++20 -O3 -fPIC --cuda-gpu-arch=sm_90a --cuda-path=${toolkit}
        -Wno-unknown-cuda-version -isystem ${toolkit}/include/cccl
        "-I$<JOIN:${folders},;-I>" "$<$<BOOL:${definitions}>:-D$<JOIN:${definitions},;-D>>"
        -MD -MF ${object}.d -c ${source} -o ${object})
    target_sources(${name} PRIVATE ${object})
  endforeach()
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
