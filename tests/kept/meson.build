# A program built against each release's header, and run with today's library.
foreach release : ['0.1']
  client = executable(
    'client-' + release,
    ['exchange.c', 'layer.c', 'main.c', 'stages.c', 'support.c'],
    c_args: ['-pedantic-errors'],
    include_directories: '../../abi' / release, # and not include/
    link_with: libmoekern,
    override_options: ['c_std=c89', 'optimization=0'],
  )
  foreach backend : ['cpu', 'cuda']
    name = f'kept-@release@-@backend@'
    test(name, needs_gpu, args: [client, backend], suite: 'kept', timeout: 120)
  endforeach
endforeach
