balance_library = static_library(
  'moekern_balance',
  'arrangement.cpp',
  'greedy.cpp',
  'ids.cpp',
  'refine.cpp',
  'search.cpp',
  'stay.cpp',
  # A placement must not depend on which multiplications the compiler fuses.
  cpp_args: ['-fno-fast-math', '-ffp-contract=off'],
  include_directories: project_includes,
  gnu_symbol_visibility: 'hidden',
  pic: true,
  override_options: ['optimization=2'],
)
balance_dep = declare_dependency(link_with: balance_library)
