cmake_minimum_required(VERSION 3.25)
project(triangle LANGUAGES CXX)

find_package(sidelong 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(triangle triangle.cpp)
target_link_libraries(triangle PRIVATE sidelong::sidelong Threads::Threads)
