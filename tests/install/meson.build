foreach name : ['runtimes', 'pkg-config', 'cmake', 'static', 'subproject']
  test(
    'install-' + name,
    find_program('check.sh'),
    args: name,
    depends: [libmoekern, load, get_option('static') ? libmoekern_static : []],
    env: {
      'MESON': find_program('meson').full_path(),
      'SOURCE': meson.project_source_root(),
      'BUILD': meson.project_build_root(),
      'PREFIX': get_option('prefix'),
      'LIBDIR': get_option('prefix') / get_option('libdir'),
      'VERSION': meson.project_version(),
      'CUDA': with_cuda ? 'enabled' : 'disabled',
      'SANITIZERS': get_option('b_sanitize'),
    },
    is_parallel: false, # each install writes the build's install log
    suite: 'install',
    timeout: 300,
  )
endforeach
