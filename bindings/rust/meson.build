test(
  'rust',
  find_program('python3'),
  args: ['-m', 'scripts.rust', libmoekern, with_cuda ? ['--cuda'] : []],
  suite: ['bindings', 'junit'],
  timeout: 600,
  workdir: meson.project_source_root(),
)
