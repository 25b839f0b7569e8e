/* Usage: client cpu|cuda */
#include "client.h"

#include <stdio.h>
#include <string.h>

enum { SKIPPED = 77, LONGEST_STRUCT = 4096 };

static void check_library(void) {
  moekern_library_info *info = NEW(moekern_library_info);
  EXPECT(moekern_version() >= MOEKERN_VERSION);
  EXPECT(moekern_version() / 1000000 == MOEKERN_VERSION / 1000000);
  EXPECT(strcmp(moekern_status_name(MOEKERN_STATUS_INVALID_ARGUMENT), "invalid argument") == 0);
  WORKS(moekern_library_describe(info, error));
  EXPECT((info->backends & 1 << MOEKERN_BACKEND_CPU) != 0);
  EXPECT((info->backends >> MOEKERN_BACKEND_CUDA & 1) == (info->gpu_architectures[0] != '\0'));
}

static void check_struct_sizes(void) {
  moekern_context_options *options = sized(LONGEST_STRUCT);
  moekern_context made = {0};
  options->backend = MOEKERN_BACKEND_CPU;
  WORKS(moekern_context_create(options, &made, error));
  WORKS(moekern_context_destroy(made, error));
  ((char *)options)[LONGEST_STRUCT - 1] = 1;
  GIVES(MOEKERN_STATUS_UNSUPPORTED, moekern_context_create(options, &made, error));
  options->struct_size = 0;
  GIVES(MOEKERN_STATUS_INVALID_ARGUMENT, moekern_context_create(options, &made, error));
}

int main(int count, char **arguments) {
  moekern_context_options *options = NEW(moekern_context_options);
  moekern_context_info *info = NEW(moekern_context_info);
  moekern_exchange no_exchange = {0};
  const int on_gpu = count == 2 && strcmp(arguments[1], "cuda") == 0;
  EXPECT(on_gpu || (count == 2 && strcmp(arguments[1], "cpu") == 0));
  error = guarded(sizeof *error);
  options->backend = on_gpu ? MOEKERN_BACKEND_CUDA : MOEKERN_BACKEND_CPU;
  options->threads = 3;
  if (moekern_context_create(options, &context, error) == MOEKERN_STATUS_UNAVAILABLE && on_gpu) {
    puts(error->message);
    return SKIPPED;
  }
  EXPECT(error->status == MOEKERN_STATUS_OK);
  WORKS(moekern_context_describe(context, info, error));
  EXPECT(info->backend == options->backend && info->kernels[0] != '\0');
  EXPECT(on_gpu ? info->sm_version >= 80 : info->workers == 3);

  work_out_answers();
  check_library();
  check_struct_sizes();
  check_layer(no_exchange);
  check_layer_refusals();
  check_stages();
  check_exchange();
#if MOEKERN_VERSION >= 2000
  check_since_0_2();
#endif

  WORKS(moekern_context_destroy(context, error));
  GIVES(MOEKERN_STATUS_INVALID_HANDLE, moekern_context_synchronize(context, NULL, error));
  finish();
  printf("a program of version %d works with library %d on %s\n", MOEKERN_VERSION,
         moekern_version(), info->name);
  return 0;
}
