# What other builds find an installed moekern by.
static_needs = (get_option('private_runtime') ? [] : ['stdc++']) + ['m', 'dl', 'pthread', 'rt']
static_flags = []
foreach name : static_needs
  static_flags += '-l' + name
endforeach
import('pkgconfig').generate(
  libmoekern,
  description: 'The mixture-of-experts layer of LLM inference',
  libraries_private: static_flags,
)

# Meson's own CMake module would make CMake a requirement of this build.
cmake_folder = get_option('libdir') / 'cmake/moekern'
foreach name : ['moekern-config.cmake', 'moekern-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'version': meson.project_version(),
      'major': meson.project_version().split('.')[0],
      'static_needs': ';'.join(static_needs),
      'cmake_folder': get_option('prefix') / cmake_folder,
      'include_folder': get_option('prefix') / get_option('includedir'),
    },
    install_dir: cmake_folder,
    install_tag: 'devel',
  )
endforeach
