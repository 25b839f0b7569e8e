foreach name, arguments : {
  'rust': ['test', '--no-fail-fast', '--tests', '--features=half', with_cuda ? ['--cuda'] : []],
  'rust-doc': ['test', '--doc'],
  'rust-example-loading': ['run', '--example=layer'],
  'rust-example-linked': ['run', '--example=layer', '--features=link'],
}
  test(
    name,
    find_program('python3'),
    args: ['-m', 'scripts.rust', libmoekern, arguments, '--locked'],
    suite: 'bindings',
    timeout: 600,
    workdir: meson.project_source_root(),
  )
endforeach

foreach name, arguments : {'oldest': [], 'granite': [libmoekern]}
  test(
    f'rust-@name@',
    find_program('python3'),
    args: ['-m', 'bindings.rust.tests.checks', name, arguments],
    suite: 'bindings',
    timeout: 900,
    workdir: meson.project_source_root(),
  )
endforeach
