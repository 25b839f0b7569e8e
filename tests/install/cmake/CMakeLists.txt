cmake_minimum_required(VERSION 3.19)
project(client C)

# Too new, of another major version, and ranges that end too early.
foreach(request IN ITEMS 0.999 1 0...<${VERSION} 0...0.0.1)
  find_package(moekern ${request} QUIET)
  if(moekern_FOUND)
    message(FATAL_ERROR "moekern ${VERSION} was taken for ${request}")
  endif()
endforeach()

find_package(moekern REQUIRED)
find_package(moekern 0.0.1 REQUIRED)
find_package(moekern 0...${VERSION} REQUIRED)
find_package(moekern ${VERSION} EXACT REQUIRED)

add_executable(client minimal.c)
target_link_libraries(client PRIVATE moekern::moekern)

if(TARGET moekern::static)
  add_executable(static_client minimal.c)
  target_link_libraries(static_client PRIVATE moekern::static)
endif()
