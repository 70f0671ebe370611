set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# `cimport` finds a .pxd by its installed name, so lay them out as the package will be.
set(package attnladder/optimized/cpu)
file(GLOB_RECURSE declarations RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.pxd)
foreach(name ${declarations})
  configure_file(${name} ${package}/${name} COPYONLY)
endforeach()
foreach(folder attnladder attnladder/optimized ${package} ${package}/tasks ${package}/backward)
  file(TOUCH ${CMAKE_CURRENT_BINARY_DIR}/${folder}/__init__.py)
endforeach()

function(add_cython_module path)
  get_filename_component(name ${path} NAME)
  string(REPLACE / _ target ${path})  # two folders may each have a module of one name
  get_filename_component(folder ${package}/${path} DIRECTORY)
  configure_file(${path}.pyx ${package}/${path}.pyx COPYONLY)
  add_custom_command(
    OUTPUT ${target}.cpp
    COMMAND ${Python_EXECUTABLE} -m cython --cplus -3
            -X boundscheck=False,wraparound=False,initializedcheck=False,cdivision=True
            ${package}/${path}.pyx -o ${target}.cpp
    DEPENDS ${path}.pyx ${declarations}
    VERBATIM)
  python_add_library(${target} MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  install(TARGETS ${target} DESTINATION ${folder})
endfunction()

add_cython_module(call)
add_cython_module(scalar)
add_cython_module(tiled)
add_cython_module(isa)
add_cython_module(tasks/pool)
add_cython_module(tasks/plan)
add_cython_module(tasks/workspace)
add_cython_module(tasks/reading)
add_cython_module(simd)
add_cython_module(backward/gradients)
add_cython_module(backward/tiled)
add_cython_module(backward/job)
add_cython_module(backward/simd)

add_subdirectory(kernels)
find_package(Threads REQUIRED)
target_link_libraries(isa PRIVATE kernels)
target_link_libraries(tasks_pool PRIVATE Threads::Threads)
