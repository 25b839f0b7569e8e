project(
  'moekern',
  ['c', 'cpp'],
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=1.1',
  default_options: ['buildtype=release', 'cpp_std=c++20', 'warning_level=2'],
)

project_includes = include_directories('.', 'include')
# A frame that overflows a caller's small stack then meets its guard page, instead of jumping it.
add_project_arguments('-fstack-clash-protection', language: 'cpp')
# A new format, activation or kernel must not pass a switch unnoticed.
add_project_arguments('-Werror=switch', language: 'cpp')

subdir('src/balance')
subdir('kernels/cpu')

cuda = get_option('cuda')
cuda_home = run_command('sh', '-c', 'echo "${CUDA_HOME:-/usr/local/cuda}"', check: true)
nvcc = find_program('nvcc', cuda_home.stdout().strip() / 'bin/nvcc', required: cuda)
if nvcc.found()
  nvcc_banner = run_command(nvcc, '--version', check: true).stdout()
  nvcc_release = nvcc_banner.split('release ')[1].split(',')[0]
  cuda = cuda.require(
    nvcc_release.version_compare('>=12.5'),
    error_message: f'nvcc is release @nvcc_release@, but must be 12.5 or later',
  )
  summary('nvcc', f'@nvcc_release@ (12.5 or later is needed)')
endif
with_cuda = nvcc.found() and cuda.allowed()
summary('CUDA back end', with_cuda, bool_yn: true)
if with_cuda
  subdir('kernels/cuda')
endif

subdir('src')

exports = meson.current_source_dir() / 'abi/exports.map'
libmoekern = shared_library(
  'moekern',
  library_sources,
  include_directories: project_includes,
  cpp_args: with_cuda ? ['-DMOEKERN_WITH_CUDA'] : [],
  dependencies: [
    balance_dep,
    cpu_backend_dep,
    with_cuda ? cuda_backend_dep : [],
    dependency('threads'),
  ],
  gnu_symbol_visibility: 'inlineshidden',
  link_args: [
    '-Wl,--version-script=' + exports,
    # Handles and their threads outlive a dlclose, so their code must too.
    '-Wl,-z,nodelete',
    # Binding a symbol at its first call would take kilobytes of the caller's stack.
    '-Wl,-z,now',
  ],
  link_depends: exports,
  # The ABI check reads signatures and struct layouts from the debug information of src/.
  override_options: ['debug=true'],
  version: meson.project_version(),
  install: true,
)
install_headers('include/moekern.h')
subdir('package')
moekern_dep = declare_dependency(link_with: libmoekern, include_directories: 'include')
meson.override_dependency('moekern', moekern_dep)

if meson.is_subproject()
  subdir_done()
endif

if get_option('wheel')
  subdir('package/wheel')
  subdir_done()
endif

subdir('examples')
if get_option('tests')
  subdir('tests')
  subdir('bindings/go')
  subdir('bindings/rust')
endif
subdir('bindings/python')
