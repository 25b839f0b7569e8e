cpu_library_options = {
  'include_directories': project_includes,
  'gnu_symbol_visibility': 'hidden',
  'pic': true,
  # In every build type: the kernels count on inlining, unrolling and the vectoriser.
  'override_options': ['optimization=3'],
}
# A fused multiply-add of the compiler's choosing would let bits depend on the batch. Traps are
# masked while kernels run, and knowing so lets it vectorise loops that select.
cpu_arguments = ['-fno-fast-math', '-ffp-contract=off', '-fno-trapping-math']

cpu_instruction_sets = []
if host_machine.cpu_family() == 'x86_64'
  cpu_instruction_sets += static_library(
    'moekern_cpu_avx2',
    'isa/avx2.cpp',
    cpp_args: cpu_arguments + ['-mavx2', '-mfma', '-mf16c'],
    kwargs: cpu_library_options,
  )
  cpu_instruction_sets += static_library(
    'moekern_cpu_avx512',
    'isa/avx512.cpp',
    cpp_args: [
      cpu_arguments,
      ['-mfma', '-mf16c', '-mavx512bw', '-mavx512dq', '-mavx512vl', '-mavx512vnni'],
      '-Wno-uninitialized', # GCC 12's own intrinsics set these off
      meson.get_compiler('cpp').get_supported_arguments('-Wno-maybe-uninitialized'),
    ],
    kwargs: cpu_library_options,
  )
elif host_machine.cpu_family() == 'aarch64'
  cpu_instruction_sets += static_library(
    'moekern_cpu_neon',
    'isa/neon.cpp',
    cpp_args: cpu_arguments + ['-march=armv8.2-a+dotprod'],
    kwargs: cpu_library_options,
  )
endif

cpu_backend = static_library(
  'moekern_cpu',
  'align.cpp',
  'backend.cpp',
  'exchange/exchange.cpp',
  'exchange/mailboxes.cpp',
  'gemm/gemm.cpp',
  'layer.cpp',
  'linear.cpp',
  'norm.cpp',
  'pack.cpp',
  'pool.cpp',
  'isa/choice.cpp',
  'isa/portable.cpp',
  'repack.cpp',
  'route.cpp',
  '../host/nodes.cpp',
  '../host/processors.cpp',
  cpp_args: cpu_arguments,
  link_with: cpu_instruction_sets,
  kwargs: cpu_library_options,
)
cpu_backend_dep = declare_dependency(link_with: cpu_backend, dependencies: dependency('threads'))
