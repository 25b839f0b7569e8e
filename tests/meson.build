catch2_dep = dependency('catch2-with-main', version: '>=3.3', include_type: 'system')

c89_client = static_library(
  'c89_client',
  'c89_client.c',
  c_args: ['-pedantic-errors'],
  dependencies: moekern_dep,
  override_options: ['c_std=c89'],
)

suite = executable(
  'moekern_tests',
  'support/align_call.cpp',
  'support/allocation.cpp',
  'support/contract.cpp',
  'support/device.cpp',
  'support/inputs.cpp',
  'support/linear_call.cpp',
  'support/linear_oracle.cpp',
  'support/mixture.cpp',
  'support/mixture_call.cpp',
  'support/model.cpp',
  'support/oracle.cpp',
  'support/placement.cpp',
  'support/routing_call.cpp',
  'support/routing_oracle.cpp',
  'support/routing_recipe.cpp',
  'support/stack.cpp',
  'support/stages.cpp',
  'support/table.cpp',
  'support/verdict.cpp',
  'support/weights.cpp',
  'exchange/crew.cpp',
  'exchange/graph_test.cpp',
  'exchange/layer_test.cpp',
  'exchange/layout_test.cpp',
  'exchange/mesh.cpp',
  'exchange/peer_test.cpp',
  'exchange/nccl.cpp',
  'exchange/nccl_test.cpp',
  'exchange/refusal_test.cpp',
  'exchange/replayer.cpp',
  'exchange/scenario.cpp',
  'exchange/steps_test.cpp',
  'exchange/team.cpp',
  'exchange/trip.cpp',
  'sanitized/limits_test.cpp',
  'abi_test.cpp',
  'align_test.cpp',
  'concurrency_test.cpp',
  'driver_test.cpp',
  'epilogue_test.cpp',
  'fault_test.cpp',
  'format_refusal_test.cpp',
  'format_gemm_test.cpp',
  'format_layer_test.cpp',
  'gemm_test.cpp',
  'guest_test.cpp',
  'invariance_test.cpp',
  'kernel_test.cpp',
  'large_test.cpp',
  'layer_refusal_test.cpp',
  'layer_test.cpp',
  'mixture_test.cpp',
  'property_test.cpp',
  'range_test.cpp',
  'recipe_test.cpp',
  'linear_test.cpp',
  'rebalance_arguments_test.cpp',
  'rebalance_test.cpp',
  'refusal_test.cpp',
  'repack_test.cpp',
  'route_example_test.cpp',
  'route_state_test.cpp',
  'route_test.cpp',
  'routing_refusal_test.cpp',
  'rowwise_test.cpp',
  'stage_refusal_test.cpp',
  'support_test.cpp',
  dependencies: [catch2_dep, moekern_dep, dependency('dl'), dependency('threads')],
  include_directories: project_includes,
  cpp_pch: 'pch/precompiled.h',
  link_with: c89_client,
  override_options: ['optimization=2'],
)

# TAP is how Meson learns of skipped tests; the console report is for people.
foreach tag : ['host', 'cpu', 'portable', 'cuda', 'cuda-portable', 'exchange']
  test(
    tag,
    suite,
    args: [
      f'[@tag@]',
      ['--order', 'decl'],
      '--allow-running-no-tests',
      ['--reporter', 'tap'],
      ['--reporter', 'console::out=%stderr'],
    ],
    # The tests poison memory themselves, and one relies on gigabytes of it staying untouched.
    env: {'MALLOC_PERTURB_': '0'},
    protocol: 'tap',
    suite: tag,
    timeout: 1800,
  )
endforeach

test(
  'host-parts',
  executable(
    'moekern_host_tests',
    ['host_test.cpp', '../kernels/host/processors.cpp'],
    dependencies: catch2_dep,
    include_directories: project_includes,
  ),
)

subdir('formats')
subdir('install')
subdir('kept')
subdir('sanitized')
if with_cuda
  subdir('cuda')
endif
