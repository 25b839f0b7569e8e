# The plans and index arithmetic of the CUDA back end are plain C++, so these tests need no GPU.
plan_tests = executable(
  'moekern_plan_tests',
  cuda_plan_sources,
  'decode_dequant_plan_test.cpp',
  'decode_plan_test.cpp',
  'e4m3_test.cpp',
  'launch_plan_test.cpp',
  'layer_plan_test.cpp',
  'linear_plan_test.cpp',
  'packing_test.cpp',
  'portable_plan_test.cpp',
  'scratch_test.cpp',
  'tiles_test.cpp',
  include_directories: project_includes,
  cpp_args: '-Wno-missing-field-initializers',
  dependencies: catch2_dep,
  override_options: ['optimization=1'],
)
test('plans', catch2, args: [reports / 'plans.xml', plan_tests], timeout: 300)
