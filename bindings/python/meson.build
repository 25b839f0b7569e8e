foreach name, suites : {
  'python': ['bindings', 'python'],
  'header': ['bindings', 'junit'],
  'wheel': ['bindings', 'junit'],
}
  test(
    name,
    find_program('python3'),
    args: ['-m', 'scripts.python', name, libmoekern],
    suite: suites,
    timeout: 1200,
    workdir: meson.project_source_root(),
  )
endforeach
