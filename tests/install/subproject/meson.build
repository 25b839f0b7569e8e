# An older C++ standard and strict warnings, which must not break the library's build.
project('client', 'c', 'cpp', default_options: ['cpp_std=c++14', 'werror=true'])

executable('client', 'minimal.c', dependencies: dependency('moekern', fallback: 'moekern'))
