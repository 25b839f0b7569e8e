catch2_dep = dependency('catch2-with-main', version: '>=3.3', include_type: 'system')

c89_client = static_library(
  'c89_client',
  'abi/c89_client.c',
  c_args: ['-pedantic-errors'],
  dependencies: moekern_dep,
  override_options: ['c_std=c89'],
)

suite = executable(
  'moekern_tests',
  'abi/abi_test.cpp',
  'abi/concurrency_test.cpp',
  'abi/driver_test.cpp',
  'abi/guest_test.cpp',
  'abi/refusal_test.cpp',
  'abi/stage_refusal_test.cpp',
  'balance/arguments_test.cpp',
  'balance/rebalance_test.cpp',
  'exchange/graph_test.cpp',
  'exchange/layer_test.cpp',
  'exchange/layout_test.cpp',
  'exchange/mesh.cpp',
  'exchange/nccl.cpp',
  'exchange/nccl_test.cpp',
  'exchange/peer_test.cpp',
  'exchange/process_pool.cpp',
  'exchange/refusal_test.cpp',
  'exchange/replayer.cpp',
  'exchange/scenario.cpp',
  'exchange/steps_test.cpp',
  'exchange/team.cpp',
  'exchange/trip.cpp',
  'formats/expanded_test.cpp',
  'formats/gemm_test.cpp',
  'formats/layer_test.cpp',
  'formats/lossless_test.cpp',
  'formats/packed_blocks_test.cpp',
  'formats/range_test.cpp',
  'formats/refusal_test.cpp',
  'layer/chosen_test.cpp',
  'layer/decode_test.cpp',
  'layer/f32_test.cpp',
  'layer/fault_test.cpp',
  'layer/invariance_test.cpp',
  'layer/kernel_test.cpp',
  'layer/large_test.cpp',
  'layer/layer_test.cpp',
  'layer/mixture_test.cpp',
  'layer/plan_test.cpp',
  'layer/property_test.cpp',
  'layer/recipe_test.cpp',
  'layer/refusal_test.cpp',
  'route/example_test.cpp',
  'route/refusal_test.cpp',
  'route/route_test.cpp',
  'route/state_test.cpp',
  'sanitized/limits_test.cpp',
  'stages/align_test.cpp',
  'stages/epilogue_test.cpp',
  'stages/gemm_test.cpp',
  'stages/linear_test.cpp',
  'stages/repack_test.cpp',
  'stages/rowwise_test.cpp',
  'support/align_call.cpp',
  'support/allocation.cpp',
  'support/contract.cpp',
  'support/device.cpp',
  'support/gguf.cpp',
  'support/inputs.cpp',
  'support/launches.cpp',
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
  'support/support_test.cpp',
  'support/table.cpp',
  'support/verdict.cpp',
  'support/weights.cpp',
  dependencies: [catch2_dep, moekern_dep, dependency('dl'), dependency('threads')],
  include_directories: project_includes,
  cpp_pch: 'pch/precompiled.h',
  link_with: c89_client,
  override_options: ['optimization=2'],
)

# ./dev test counts the cases in the report that a test's arguments name.
catch2 = find_program('catch2.sh')
reports = meson.project_build_root() / 'reports'
foreach tag : ['host', 'cpu', 'portable', 'cuda', 'cuda-portable', 'exchange']
  test(
    tag,
    catch2,
    args: [reports / f'@tag@.xml', suite, f'[@tag@]'],
    # The tests poison memory themselves, and one relies on gigabytes of it staying untouched.
    env: {'MALLOC_PERTURB_': '0'},
    suite: tag,
    timeout: 1800,
  )
endforeach

# The CPU's best kernels hide these, which are skipped unless the processor has better ones.
foreach name, kernels : {'avx2': '2', 'avx512': '3'}
  test(
    name,
    catch2,
    args: [reports / f'@name@.xml', suite, '[cpu][gemm],[cpu][linear],[cpu][formats]'],
    env: {'MALLOC_PERTURB_': '0', 'MOEKERN_TEST_CPU_KERNELS': kernels},
    suite: 'cpu',
    timeout: 1800,
  )
endforeach

host_tests = executable(
  'moekern_host_tests',
  ['abi/homes_test.cpp', 'abi/host_test.cpp'],
  dependencies: [catch2_dep, cpu_backend_dep],
  include_directories: project_includes,
)
test('host-parts', catch2, args: [reports / 'host-parts.xml', host_tests])

subdir('install')
subdir('kept')
subdir('sanitized')
if with_cuda
  subdir('plans')
endif
