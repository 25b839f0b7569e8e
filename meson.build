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

with_cuda = false
if get_option('cuda').allowed() and get_option('wheel_library') == ''
  cuda_home = run_command('sh', '-c', 'echo "${CUDA_HOME:-/usr/local/cuda}"', check: true)
  nvcc = find_program('nvcc', cuda_home.stdout().strip() / 'bin/nvcc', required: false)
  choice = run_command(
    find_program('python3', native: true),
    files('package/choose_cuda.py'),
    nvcc.found() ? ['--nvcc', nvcc.full_path()] : [],
    get_option('cuda').enabled() ? '--required' : [],
    meson.is_cross_build() ? '--cross' : [],
    meson.current_build_dir() / 'nvcc',
    get_option('gpu_architectures'),
    check: false,
  )
  assert(choice.returncode() == 0, choice.stderr().strip())
  chosen = choice.stdout().split('\n')
  with_cuda = chosen[0] != ''
  if with_cuda
    nvcc = find_program(chosen[0])
    architectures = chosen[1].split()
    summary({'nvcc': chosen[0], 'GPU targets': '@0@ (@1@)'.format(chosen[1], chosen[2])})
  else
    warning(chosen[2] + ', so this build is for the CPU alone')
  endif
endif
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
    get_option('private_runtime') ? '-static-libstdc++' : [],
  ],
  link_depends: exports,
  # The ABI check reads signatures and struct layouts from the debug information of src/.
  override_options: ['debug=true'],
  version: meson.project_version(),
  install: true,
)
if get_option('static')
  libmoekern_static = custom_target(
    input: [
      libmoekern.extract_all_objects(recursive: false),
      [balance_library, cpu_backend, cpu_instruction_sets, with_cuda ? cuda_backend : []],
    ],
    output: 'libmoekern.a',
    command: [
      [find_program('package/archive.sh'), '@OUTPUT@', find_program('objcopy'), find_program('ar')],
      [meson.get_compiler('cpp').cmd_array(), '@INPUT@', with_cuda ? cudart_arguments : []],
      get_option('private_runtime') ? '-lstdc++' : [],
    ],
    install: true,
    install_dir: get_option('libdir'),
    install_tag: 'devel',
  )
endif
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

if not (get_option('examples') or get_option('tests'))
  subdir_done()
endif

subdir('examples')
if get_option('tests')
  subdir('tests')
  subdir('bindings/go')
  subdir('bindings/rust')
endif
subdir('bindings/python')
