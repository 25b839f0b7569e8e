test(
  'formats',
  find_program('python3'),
  args: ['-m', 'scripts.formats'],
  depends: libmoekern,
  env: {'MOEKERN_LIBRARY': libmoekern.full_path()},
  suite: 'formats',
  timeout: 1200,
  workdir: meson.project_source_root(),
)
