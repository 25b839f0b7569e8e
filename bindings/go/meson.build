test(
  'go',
  find_program('python3'),
  args: ['-m', 'scripts.go', libmoekern, 'test', '-v', '-count=1', '-vet=off', './...'],
  suite: 'bindings',
  timeout: 1200,
  workdir: meson.project_source_root(),
)
