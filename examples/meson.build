c = meson.get_compiler('c')

model_sources = files('c/model.c', 'c/views.c')
demo = executable(
  'demo',
  'c/demo.c',
  model_sources,
  c_args: ['-pedantic-errors', '-D_POSIX_C_SOURCE=199309L'], # C89 has no fine wall clock
  dependencies: [moekern_dep, c.find_library('m')],
  override_options: ['c_std=c89'],
)

minimal = executable(
  'minimal',
  'c/minimal.c',
  dependencies: moekern_dep,
  override_options: ['c_std=c99'],
)

small_model_dep = declare_dependency(
  sources: model_sources,
  compile_args: '-DSMALL_MODEL',
  dependencies: [moekern_dep.partial_dependency(includes: true), c.find_library('m')],
)
load = executable(
  'load',
  'c/load.c',
  dependencies: [small_model_dep, dependency('dl')],
  override_options: ['c_std=c99'],
)
if with_cuda
  graph = executable(
    'graph',
    'c/graph.c',
    dependencies: [small_model_dep, moekern_dep, cuda_headers, cudart],
    link_args: ['-pthread', '-ldl', '-lrt'], # for the static CUDA runtime
    override_options: ['c_std=c99'],
  )
endif

if get_option('tests')
  test('c-load', load, args: libmoekern, suite: 'bindings')
  needs_gpu = find_program('../tests/needs_gpu.sh')
  graph_command = with_cuda ? [graph] : ['sh', '-c', 'echo CUDA is not built; exit 77']
  test('c-graph', needs_gpu, args: graph_command, suite: 'bindings', timeout: 120)
endif

mpi_dep = dependency('mpi', language: 'c', include_type: 'system', required: false)
mpirun = find_program('mpirun', required: false)
if mpi_dep.found()
  mpi_example = executable(
    'mpi',
    'c/mpi.c',
    dependencies: [moekern_dep, mpi_dep],
    override_options: ['c_std=c11'],
  )
endif

if get_option('tests') and mpi_dep.found() and mpirun.found()
  test(
    'mpi',
    mpirun,
    args: ['-n', '4', mpi_example],
    # For Open MPI: four ranks on any number of cores, as any user, and within this machine.
    env: {
      'OMPI_ALLOW_RUN_AS_ROOT': '1',
      'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
      'OMPI_MCA_rmaps_base_oversubscribe': '1',
      'PRTE_MCA_rmaps_default_mapping_policy': ':oversubscribe', # the same, from version 5 on
      'OMPI_MCA_pml': 'ob1',
      'OMPI_MCA_btl': 'self,vader',
      'OMPI_MCA_plm': 'isolated',
      'OMPI_MCA_oob_tcp_if_include': 'lo',
    },
    suite: 'exchange',
    timeout: 120,
  )
elif get_option('tests')
  test('mpi', find_program('sh'), args: ['-c', 'echo MPI is not installed; exit 77'], suite: 'exchange')
endif
