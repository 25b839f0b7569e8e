# Meson's own CUDA support cannot see ptxas's notes, so compile.py drives nvcc.
cpp = meson.get_compiler('cpp')

# nvcc knows where its toolkit is, whatever links lead to it.
nvcc_settings = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true).stderr()
cuda_include = nvcc_settings.split('INCLUDES="-I')[1].split('"')[0]
cudart = cpp.find_library(
  'cudart_static',
  dirs: [cuda_include / '../lib', cuda_include / '../lib64'],
)
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])

compile_cuda = generator(
  find_program('python3'),
  output: '@BASENAME@.cu.o',
  depfile: '@BASENAME@.cu.d',
  arguments: [
    meson.current_source_dir() / 'compile.py',
    nvcc.full_path(),
    '-std=c++20',
    '-O3',
    '-lineinfo',
    '-gencode=arch=compute_90a,code=sm_90a',
    '--expt-relaxed-constexpr',
    '-Werror=all-warnings',
    '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra,-Werror,-Wno-missing-field-initializers',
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

cuda_plan_sources = files('linear/plan.cpp', 'plan.cpp', 'router_plan.cpp', 'sm90/decode_plan.cpp')
cuda_backend = static_library(
  'cuda_backend',
  cuda_plan_sources,
  files('backend.cpp', 'device.cpp', 'driver.cpp', 'launch.cpp', 'sm90/passes.cpp'),
  files('decode_path.cpp', 'general_path.cpp', 'layer.cpp'),
  compile_cuda.process('align.cu', 'combine.cu', 'list_tiles.cu', 'quantize.cu', 'route.cu'),
  compile_cuda.process('linear/linear.cu', 'repack.cu'),
  compile_cuda.process('batched_align.cu', 'small_sort.cu', 'sm90/decode.cu', 'sm90/gemm.cu'),
  include_directories: project_includes,
  cpp_args: '-Wno-missing-field-initializers', # designated initialisers leave out what is zero
  dependencies: cuda_headers,
  gnu_symbol_visibility: 'inlineshidden',
)
cuda_backend_dep = declare_dependency(
  link_with: cuda_backend,
  dependencies: [cudart, dependency('dl'), cpp.find_library('rt')],
)
