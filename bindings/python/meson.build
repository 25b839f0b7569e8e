# The pytest suites, which scripts/python.py describes. The first six need only the library.
pytest_suites = {'python': 'bindings', 'bench': [], 'formats': [], 'newest': []}
pytest_suites += {'vllm': [], 'sglang': []}
if get_option('tests')
  pytest_suites += {'header': 'bindings', 'wheel': 'bindings', 'dev': []}
endif

foreach name, group : pytest_suites
  test(
    name,
    find_program('python3'),
    args: [
      ['-m', 'scripts.python', name, libmoekern],
      ['--junitxml', meson.project_build_root() / f'reports/@name@.xml'],
    ],
    depends: name == 'dev' ? [suite, client] : [],
    suite: [name, group],
    timeout: 1200,
    workdir: meson.project_source_root(),
  )
endforeach
