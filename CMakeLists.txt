cmake_minimum_required(VERSION 3.20)
project(attnladder LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
add_subdirectory(optimized/cpu)
