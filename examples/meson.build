demo = executable(
  'demo',
  'c/demo.c',
  'c/model.c',
  c_args: ['-pedantic-errors', '-D_POSIX_C_SOURCE=199309L'], # C89 has no fine wall clock
  dependencies: [moekern_dep, meson.get_compiler('c').find_library('m')],
  override_options: ['c_std=c89'],
)
