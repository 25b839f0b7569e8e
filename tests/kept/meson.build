# A program built against each release's header and the next one's, and run with today's library.
headers = {'0.1': '../../abi/0.1', '0.2': '../../abi/0.2', 'next': '../../include'}
foreach release, header : headers
  client = executable(
    'client-' + release,
    ['exchange.c', 'layer.c', 'main.c', 'since_0_2.c', 'stages.c', 'support.c'],
    c_args: ['-pedantic-errors'],
    include_directories: header,
    link_with: libmoekern,
    override_options: ['c_std=c89', 'optimization=0'],
  )
  foreach backend : ['cpu', 'cuda']
    name = f'kept-@release@-@backend@'
    test(name, needs_gpu, args: [client, backend], suite: 'kept', timeout: 120)
  endforeach
endforeach
