# scripts/sanitized.py builds these with clang. This target only tells clang-tidy how to read them.
static_library(
  'sanitized_sources',
  'allocations.cpp',
  'exchange_scenario.cpp',
  'fuzzer.cpp',
  'heap.cpp',
  'layer_scenario.cpp',
  'memory.cpp',
  'mutator.cpp',
  'recipes.cpp',
  'scenarios.cpp',
  'scene.cpp',
  'stage_scenarios.cpp',
  'threads.cpp',
  include_directories: project_includes,
  build_by_default: false,
)

foreach program : ['fuzzer', 'allocations', 'threads']
  test(
    program,
    find_program('python3'),
    args: [
      ['-m', 'scripts.sanitized', meson.project_build_root() / 'sanitized', program],
      program == 'fuzzer' ? ['-runs=50000', '-seed=1'] : [],
    ],
    is_parallel: false, # they share a build folder
    suite: 'sanitized',
    timeout: 1800,
    workdir: meson.project_source_root(),
  )
endforeach
