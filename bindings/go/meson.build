test(
  'go',
  find_program('python3'),
  args: ['-m', 'scripts.go', libmoekern],
  suite: ['bindings', 'junit'],
  timeout: 1200,
  workdir: meson.project_source_root(),
)
