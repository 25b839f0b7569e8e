# Meson's own CUDA support cannot see ptxas's notes, so compile.py drives nvcc.
cpp = meson.get_compiler('cpp')

# nvcc knows where its toolkit is, whatever links lead to it.
nvcc_settings = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true).stderr()
cuda_include = nvcc_settings.split('INCLUDES="-I')[1].split('"')[0]
cuda_folders = [cuda_include / '../lib', cuda_include / '../lib64']
cudart = cpp.find_library('cudart_static', dirs: cuda_folders)
cudart_arguments = ['-L', cuda_folders[0], '-L', cuda_folders[1], '-lcudart_static']
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])

gencodes = []
foreach name : architectures
  gencodes += '-gencode=arch=compute_@0@,code=@1@'.format(name.split('_')[1], name)
endforeach

compile_cuda = generator(
  find_program('python3'),
  output: '@BASENAME@.cu.o',
  depfile: '@BASENAME@.cu.d',
  arguments: [
    meson.current_source_dir() / 'compile.py',
    nvcc.full_path(),
    '-std=c++20',
    '-O3',
    get_option('strip') ? [] : '-lineinfo', # for profilers
    '@EXTRA_ARGS@',
    '-Xfatbin=-compress-all',
    '--expt-relaxed-constexpr',
    '-Werror=all-warnings',
    '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra,-Werror,-Wno-missing-field-initializers',
    '-Xcompiler=-fstack-clash-protection',
    '-I' + meson.project_source_root(),
    '-I' + meson.project_source_root() / 'include',
    '-MD',
    '-MF',
    '@DEPFILE@',
    '-c',
    '@INPUT@',
    '-o',
    '@OUTPUT@',
  ],
)

# The slowest come first.
cuda_objects = [
  compile_cuda.process(
    ['experts/sm80/portable_decode.cu', 'experts/decode/blocks_decode.cu'],
    'experts/sm80/blocks_pass.cu',
    ['experts/sm80/dequant_pass.cu', 'experts/sm80/pass.cu', 'linear/linear.cu'],
    ['sort/large_sort.cu', 'sort/small_sort.cu', 'sort/batched_align.cu', 'sort/list_tiles.cu'],
    ['route/route.cu', 'combine/combine.cu', 'combine/norm.cu', 'formats/convert.cu'],
    ['formats/pack.cu', 'formats/lossless_pack.cu', 'formats/quantize.cu', 'formats/repack.cu'],
    ['exchange/send.cu', 'exchange/unpack.cu', 'exchange/reply.cu'],
    ['exchange/counters.cu', 'exchange/notices.cu', 'exchange/nccl_watch.cu'],
    extra_args: gencodes,
  ),
]
kernel_sets = files('experts/sm80/gemm.cpp', 'experts/sm80/kernel_set.cpp')
with_sm90 = 'sm_90a' in architectures
if with_sm90
  kernel_sets += files('experts/sm90/kernel_set.cpp', 'experts/sm90/tensor_maps.cpp')
  cuda_objects += compile_cuda.process(
    ['experts/sm90/hopper_decode.cu', 'experts/sm90/expanding_decode.cu'],
    ['experts/sm90/gemm/gemm_dequant.cu', 'experts/sm90/gemm/gemm.cu'],
    ['experts/sm90/gemm/gemm_expand.cu', 'experts/sm90/decode_fused/decode_fused.cu'],
    'experts/sm90/decode_dequant/decode_dequant.cu',
    'experts/sm90/linear/dense_gemm.cu',
    extra_args: '-gencode=arch=compute_90a,code=sm_90a',
  )
endif

# These call no CUDA, so tests/plans/ runs them anywhere.
cuda_plan_sources = files(
  'experts/decode/plan.cpp',
  'experts/passes.cpp',
  'experts/sm80/plan.cpp',
  'experts/sm90/decode_dequant/plan.cpp',
  'experts/sm90/decode_fused/plan.cpp',
  'experts/sm90/linear/plan.cpp',
  'experts/sm90/plan.cpp',
  'layer/plan.cpp',
  'layer/scratch.cpp',
  'linear/plan.cpp',
  'route/plan.cpp',
)
cuda_backend = static_library(
  'cuda_backend',
  cuda_plan_sources,
  kernel_sets,
  files('backend.cpp', 'experts/decode/decode.cpp', 'layer/chunk.cpp', 'layer/layer.cpp'),
  files('runtime/device.cpp', 'runtime/driver.cpp', 'runtime/launch.cpp', 'runtime/memory.cpp'),
  files('exchange/carrier.cpp', 'exchange/exchange.cpp', 'exchange/layer_step.cpp'),
  files('exchange/exports.cpp', 'exchange/messages.cpp', 'exchange/peers.cpp'),
  files('exchange/nccl.cpp', 'exchange/nccl_communicator.cpp', 'exchange/nccl_order.cpp'),
  files('exchange/nccl_library.cpp', 'exchange/nccl_watchdog.cpp'),
  cuda_objects,
  include_directories: project_includes,
  cpp_args: [
    '-Wno-missing-field-initializers', # designated initialisers leave out what is zero
    '-DMOEKERN_ARCHITECTURES="@0@"'.format(' '.join(architectures)),
    '-DMOEKERN_WITH_SM90=@0@'.format(with_sm90),
  ],
  dependencies: cuda_headers,
  gnu_symbol_visibility: 'inlineshidden',
)
cuda_backend_dep = declare_dependency(
  link_with: cuda_backend,
  dependencies: [cudart, dependency('dl'), cpp.find_library('rt')],
)
